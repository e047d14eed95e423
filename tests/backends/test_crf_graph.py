import numpy as np
import onnxruntime
import pytest
import torch

from rnnkit.backends.onnx.tracer import write_graph
from rnnkit.batch import Rows
from rnnkit.nn import CRF, Ragged


@pytest.mark.parametrize("spread", [1, 60])
def test_decoding_keeps_to_the_masks_however_sure_the_scores_are(spread, tmp_path):
    allowed = (torch.rand(7, 7) < 0.5) | torch.eye(7, dtype=torch.bool)
    layer = CRF(7, start=torch.arange(7) < 4, transitions=allowed, end=torch.arange(7) > 2)
    torch.nn.init.normal_(layer.transitions)

    def build(graph):
        rows = graph.rows("x", "float32", 7)
        for name, value in layer.decode(Ragged(rows.values, rows.lengths))._asdict().items():
            graph.output(name, graph.padded(value, rows.lengths, "time"), "batch", "time")

    write_graph(tmp_path / "crf.onnx", build, False)
    lengths = np.array([3, 0, 400, 1, 17])
    scores = torch.randn(lengths.sum(), 7) * spread
    inputs = {"x": Rows(scores.numpy(), lengths).padded(), "lengths": lengths}
    tags, confidence = onnxruntime.InferenceSession(tmp_path / "crf.onnx").run(None, inputs)
    expected = layer.decode(Ragged(scores.double(), torch.tensor(lengths)))
    np.testing.assert_array_equal(Rows.from_padded(tags, lengths).values, expected.tags)
    np.testing.assert_allclose(Rows.from_padded(confidence, lengths).values, expected.confidences, atol=1e-4)
