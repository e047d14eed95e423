import numpy as np
import onnxruntime
import pytest
import torch

from rnnkit.export import crf
from rnnkit.export.blocks import Steps
from rnnkit.export.builder import graph_input, graph_output
from rnnkit.export.files import write_graph
from rnnkit.nn import CRF, Ragged
from rnnkit.runtime.feeds import padded, real_steps


@pytest.mark.parametrize("spread", [1, 60])
def test_decoding_keeps_to_the_masks_however_sure_the_scores_are(spread, tmp_path):
    allowed = (torch.rand(7, 7) < 0.5) | torch.eye(7, dtype=torch.bool)
    layer = CRF(7, start=torch.arange(7) < 4, transitions=allowed, end=torch.arange(7) > 2)
    torch.nn.init.normal_(layer.transitions)

    def build():
        scores = Steps(graph_input("x", "float32", "batch", "time", 7), graph_input("lengths", "int64", "batch"))
        for name, value in zip(("tags", "confidence"), crf.decode(layer, scores), strict=True):
            graph_output(name, value, ("batch", "time"))

    write_graph(tmp_path / "crf.onnx", build, False)
    lengths = np.array([3, 0, 400, 1, 17])
    scores = torch.randn(lengths.sum(), 7) * spread
    inputs = {"x": padded(scores.numpy(), lengths), "lengths": lengths}
    tags, confidence = onnxruntime.InferenceSession(tmp_path / "crf.onnx").run(None, inputs)
    expected = layer.decode(Ragged(scores.double(), torch.tensor(lengths)))
    np.testing.assert_array_equal(tags[real_steps(lengths, 400)], expected.tags)
    np.testing.assert_allclose(confidence[real_steps(lengths, 400)], expected.confidences, atol=1e-4)
