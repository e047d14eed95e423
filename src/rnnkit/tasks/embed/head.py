"""The heads of `embed`, which compress an input into one vector and reconstruct it from that vector."""

from dataclasses import replace

import torch
from torch import Tensor, nn

from rnnkit.batch import Array, Batch, Rows
from rnnkit.cells import CellFactory
from rnnkit.inputs.media import MediaFeatures
from rnnkit.inputs.text.vocabulary import END
from rnnkit.network.base import Encode, EncoderOutput, GraphInterface, Head, Loss, NamedState, positions
from rnnkit.network.devices import default_device
from rnnkit.network.network import Network
from rnnkit.nn import Linear, Ragged, Recurrent, embedding_bag
from rnnkit.options import DecoderOptions
from rnnkit.tasks.backend import Outputs
from rnnkit.tasks.embed import EmbedDecoding
from rnnkit.tasks.translate.head import DecoderHead, Memory
from rnnkit.tasks.translate.summary import Summary
from rnnkit.tasks.translate.target import TargetVocabulary

_TOPIC_DIVISOR = 16  # the topic takes 1 in this many dimensions of a text's vector
_MAX_FRAMES = 100_000
_VECTORS_AT_ONCE = 256


class Topic(nn.Module):
    """A small bag-of-words vector for a text: the sum of its token embeddings, normalised to unit length.

    It is trained to predict one random half of a text's tokens from the other. Tokens that co-occur thus get similar
    embeddings, which reconstruction alone does not encourage.
    """

    def __init__(self, counts: Array, size: int) -> None:
        super().__init__()
        self.table = nn.Parameter(torch.randn(len(counts), size) * 0.1)
        self.output = Linear(size, len(counts))
        self.output.bias.data = torch.as_tensor(counts + 1.0).float().log()

    def forward(self, texts: Rows, weights: Tensor | None = None) -> Tensor:
        sums = embedding_bag(self.table, torch.as_tensor(texts.values), torch.as_tensor(texts.lengths), weights)
        return nn.functional.normalize(sums)

    def loss(self, texts: Rows) -> Tensor:
        tokens = torch.as_tensor(texts.values)
        seen = (torch.rand(len(tokens)) < 0.5) | (tokens == END)
        log_probs = self.output(self(texts, seen.float()) * self.table.shape[1] ** 0.5).log_softmax(1)
        return -log_probs[torch.as_tensor(texts.row_ids())[~seen], tokens[~seen]].sum()


class TextReconstruction(DecoderHead[EmbedDecoding]):
    """The head of the text auto-encoder. The embedding joins a bag-of-words vector and a summary of the sequence."""

    def __init__(self, target: TargetVocabulary, options: DecoderOptions, size: int, cell: CellFactory) -> None:
        topic = options.vector_size // _TOPIC_DIVISOR
        # The precision set here is only that of the snapshot for prediction.
        decoder_options = replace(options, vector_size=options.vector_size - topic, precision="float32")
        super().__init__(target, decoder_options, size, cell, attention=False)
        self.topic = Topic(target.counts, topic)

    def _auxiliary_loss(self, memory: Memory, steps: Tensor, references: Rows) -> Tensor:
        return self.topic.loss(references)

    def search(self, encoder_output: EncoderOutput, batch: Batch, decoding: EmbedDecoding) -> dict[str, Tensor]:
        assert isinstance(batch.inputs, Rows)
        memory = self.encode(encoder_output)
        outputs = {"vectors": _concatenate(self.topic(batch.inputs), memory.vectors)}
        limits = torch.as_tensor(self.target.length_limits(batch.inputs.lengths))
        return outputs | self.generate(memory, limits, decoding) if decoding.reconstruct else outputs

    def decode(self, vectors: Tensor) -> dict[str, Tensor]:
        """Generate a text from each vector by beam search."""
        summaries = nn.functional.normalize(vectors[:, self.topic.table.shape[1] :])
        return self.generate(Memory(summaries), torch.full((len(vectors),), self.target.max_length), EmbedDecoding())

    def declare_outputs(self, graph: GraphInterface, encode: Encode) -> None:
        state = self._declare_step(graph, encode)
        graph.output("vectors", _concatenate(state["topic"], state["summary"]), "batch")

    def _memory_shapes(self) -> dict[str, tuple[int | str, ...]]:
        return super()._memory_shapes() | {"topic": self.topic.table.shape[1:]}

    def _padded_memory(self, graph: GraphInterface, encoder_output: EncoderOutput, batch: Batch) -> NamedState:
        return super()._padded_memory(graph, encoder_output, batch) | {"topic": self.topic(batch.inputs)}


def _concatenate(topics: Tensor, summaries: Tensor) -> Tensor:
    return torch.cat([topics, summaries], 1) * 0.5**0.5


class FrameReconstruction(Head[EmbedDecoding]):
    """An audio auto-encoder. The loss is the squared error of the scaled frames, plus a Huber loss on log length.

    Positions are relative to the recording's length, so that the same sound has a similar vector at any speed.
    """

    mean: Tensor
    deviation: Tensor

    def __init__(
        self, features: MediaFeatures, options: DecoderOptions, size: int, cell: CellFactory, parts: int
    ) -> None:
        super().__init__()
        self._parts = parts
        self.summary = Summary(size, options.vector_size, options.embedding)
        self.recurrent = Recurrent(cell, options.embedding, options.hidden, options.decoder_layers)
        self.output = Linear(self.recurrent.output_size, len(features.mean))
        self.duration = Linear(options.vector_size, 1)
        self.register_buffer("mean", torch.as_tensor(features.mean), persistent=False)
        self.register_buffer("deviation", torch.as_tensor(features.deviation), persistent=False)

    def _positions(self, lengths: Tensor) -> Tensor:
        """The position of each frame, scaled so that every recording runs from 0 to its number of parts."""
        return (positions(lengths) + 0.5) * self._parts / torch.repeat_interleave(lengths, lengths)

    def _vectors(self, encoder_output: EncoderOutput) -> Tensor:
        return self.summary(encoder_output.states, self._positions(encoder_output.states.lengths))

    def _frames(self, vectors: Tensor, lengths: Tensor) -> Tensor:
        x = self.summary.unbind(vectors.index_select(0, torch.repeat_interleave(lengths)), self._positions(lengths))
        return self.output(self.recurrent(Ragged(x, lengths))[0].data) * self.deviation + self.mean

    def _log_lengths(self, vectors: Tensor) -> Tensor:
        return self.duration(vectors * vectors.shape[1] ** 0.5)[:, 0]

    def loss(self, encoder_output: EncoderOutput, batch: Batch) -> Loss:
        frames = batch.targets["frames"]
        vectors, lengths = self._vectors(encoder_output), torch.as_tensor(frames.lengths)
        errors = (self._frames(vectors, lengths) - torch.as_tensor(frames.values)) / self.deviation.mean()
        length_loss = nn.functional.huber_loss(self._log_lengths(vectors), lengths.log1p(), reduction="sum")
        return Loss(errors.square().mean(1).sum() + length_loss, len(errors))

    def predict(self, encoder_output: EncoderOutput, batch: Batch) -> dict[str, Tensor]:
        return {"vectors": self._vectors(encoder_output)}

    def search(self, encoder_output: EncoderOutput, batch: Batch, decoding: EmbedDecoding) -> dict[str, Tensor]:
        vectors, lengths = self._vectors(encoder_output), torch.as_tensor(batch.inputs.lengths)
        return {"vectors": vectors} | (self.decode(vectors, lengths) if decoding.reconstruct else {})

    def decode(self, vectors: Tensor, lengths: Tensor | None = None) -> dict[str, Tensor]:
        """Generate frames from each vector. Without `lengths`, their number is predicted from the vector too."""
        if lengths is None:
            lengths = self._log_lengths(vectors).expm1().clamp(0, _MAX_FRAMES).round().long()
        return {"frames": self._frames(vectors, lengths), "lengths": lengths}

    def declare_outputs(self, graph: GraphInterface, encode: Encode) -> None:
        """Declare the ONNX outputs: the embeddings, and the reconstructed frames if `decoded_lengths` is fed."""

        def decoded() -> list[Tensor]:
            lengths = graph.input("decoded_lengths", "int64", "batch")
            return [graph.padded(self._frames(vectors, lengths), lengths, "decoded_time")]

        vectors = self._vectors(encode()[0])
        (frames,) = graph.branch("decoded_lengths", decoded, lambda: [torch.zeros(vectors.shape[0], 0, len(self.mean))])
        graph.output("vectors", vectors, "batch")
        graph.output("decoded", frames, "batch", "decoded_time")


def decode(network: Network, vectors: Array) -> Outputs:
    """Reconstruct inputs from vectors (items, vector size), which are normalised first."""
    head = network.eval().head
    assert isinstance(head, TextReconstruction | FrameReconstruction)
    with torch.inference_mode(), default_device(next(network.parameters()).device):
        chunks = nn.functional.normalize(torch.as_tensor(vectors)).split(_VECTORS_AT_ONCE)
        parts = list(map(head.decode, chunks))
        return {name: torch.cat([part[name] for part in parts]).cpu().numpy() for name in parts[0]}
