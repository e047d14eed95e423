"""The heads of an auto-encoder: the input as one vector, and from that vector the input again."""

import torch
from torch import Tensor, nn

from rnnkit.cells import CellFactory
from rnnkit.features.batch import Array, Batch
from rnnkit.features.frames import FrameFeatures
from rnnkit.networks.devices import placed
from rnnkit.networks.heads.decoder import DecoderHead, Memory
from rnnkit.networks.heads.summary import Summary, positions
from rnnkit.networks.network import Network
from rnnkit.networks.parts import Head, Loss, Reading
from rnnkit.nn import Linear, Ragged, Recurrent
from rnnkit.options import Decoding, Options
from rnnkit.tasks.base import Outputs

_SLOTS = 8  # positions that the vector of a recording can tell apart
_MOST_FRAMES = 100_000
_VECTORS_AT_ONCE = 256


class TextReconstruction(DecoderHead):
    def search(self, reading: Reading, batch: Batch, decoding: Decoding) -> dict[str, Tensor]:
        memory = self.remember(reading)
        limits = torch.as_tensor(self.target.limits(batch.inputs.lengths))
        return {"vectors": memory.vectors} | (self.write(memory, limits, decoding) if decoding.reconstruct else {})

    def decode(self, vectors: Tensor) -> dict[str, Tensor]:
        return self.write(Memory(vectors), torch.full((len(vectors),), self.target.most), Decoding())


class FrameReconstruction(Head):
    """The loss is the squared error of the scaled frames, and of the logarithm of their number.

    A position is a share of the recording's length, so that the same sound has a like vector at any speed.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(self, features: FrameFeatures, options: Options, size: int, cell: CellFactory) -> None:
        super().__init__()
        self.summary = Summary(size, options.vector_size, options.embedding)
        self.recurrent = Recurrent(cell, options.embedding, options.hidden, options.decoder_layers)
        self.output = Linear(self.recurrent.output_size, len(features.mean))
        self.duration = Linear(options.vector_size, 1)
        self.register_buffer("mean", torch.as_tensor(features.mean), persistent=False)
        self.register_buffer("deviation", torch.as_tensor(features.deviation), persistent=False)

    def _vectors(self, reading: Reading) -> Tensor:
        return self.summary(reading.states, relative_positions(reading.states.lengths))

    def _frames(self, vectors: Tensor, lengths: Tensor) -> Tensor:
        x = self.summary.recall(vectors.index_select(0, torch.repeat_interleave(lengths)), relative_positions(lengths))
        return self.output(self.recurrent(Ragged(x, lengths))[0].data) * self.deviation + self.mean

    def _log_lengths(self, vectors: Tensor) -> Tensor:
        return self.duration(vectors * vectors.shape[1] ** 0.5)[:, 0]

    def loss(self, reading: Reading, batch: Batch) -> Loss:
        frames = batch.targets["frames"]
        vectors, lengths = self._vectors(reading), torch.as_tensor(frames.lengths)
        errors = (self._frames(vectors, lengths) - torch.as_tensor(frames.values)) / self.deviation.mean()
        timing = nn.functional.huber_loss(self._log_lengths(vectors), lengths.log1p(), reduction="sum")
        return Loss(errors.square().mean(1).sum() + timing, len(errors))

    def predict(self, reading: Reading, batch: Batch) -> dict[str, Tensor]:
        return {"vectors": self._vectors(reading)}

    def search(self, reading: Reading, batch: Batch, decoding: Decoding) -> dict[str, Tensor]:
        vectors, lengths = self._vectors(reading), torch.as_tensor(batch.inputs.lengths)
        return {"vectors": vectors} | (self.decode(vectors, lengths) if decoding.reconstruct else {})

    def decode(self, vectors: Tensor, lengths: Tensor | None = None) -> dict[str, Tensor]:
        if lengths is None:
            lengths = self._log_lengths(vectors).expm1().clamp(0, _MOST_FRAMES).round().long()
        return {"frames": self._frames(vectors, lengths), "lengths": lengths}


def relative_positions(lengths: Tensor) -> Tensor:
    return (positions(lengths) + 0.5) * _SLOTS / torch.repeat_interleave(lengths, lengths)


def decode(network: Network, vectors: Array) -> Outputs:
    """What an auto-encoder makes of vectors (items, vector size) of any length."""
    head = network.eval().head
    assert isinstance(head, TextReconstruction | FrameReconstruction)
    with torch.inference_mode(), placed(next(network.parameters()).device):
        chunks = nn.functional.normalize(torch.as_tensor(vectors)).split(_VECTORS_AT_ONCE)
        parts = list(map(head.decode, chunks))
        return {name: torch.cat([part[name] for part in parts]).cpu().numpy() for name in parts[0]}
