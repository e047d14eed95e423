"""The `Task` class of `embed`, and its results."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Self, cast

import numpy as np
from msgspec import Meta

from rnnkit.batch import Array, Batch, Rows, lengths_of
from rnnkit.errors import DataError
from rnnkit.inputs.base import Tokenized
from rnnkit.inputs.fitting import fit_vocabulary
from rnnkit.inputs.media import MediaFeatures
from rnnkit.inputs.text.reversible import ReversibleTokenizer
from rnnkit.inputs.text.tokens import Tokenizer
from rnnkit.io import formats
from rnnkit.io.examples import DEFAULT_OPTIONS, Dataset, Input, ReadOptions, Source, Text
from rnnkit.io.readers import convert, input_of
from rnnkit.options import DecoderOptions, Unit
from rnnkit.storage.schema import Positive
from rnnkit.tasks.backend import Outputs
from rnnkit.tasks.base import Scores, Task
from rnnkit.tasks.defaults import OptionValues, schedule
from rnnkit.tasks.display import Block, Excerpt, TextDiff
from rnnkit.tasks.embed import EmbedDecoding
from rnnkit.tasks.metrics.bootstrap import confidence_interval
from rnnkit.tasks.metrics.texts import common_length
from rnnkit.tasks.translate.target import TargetVocabulary

if TYPE_CHECKING:
    from rnnkit.backends.onnx_runtime import OnnxBackend
    from rnnkit.cells import CellFactory
    from rnnkit.network.base import Encoder, Head
    from rnnkit.network.network import Network

_VALUES_PER_PART = 16  # of a recording's vector
_FRAMES_PER_PART = 5
_LAYOUT = replace(
    formats.UNLABELLED,
    kinds=("text", "audio"),
    expected="Expected plain text, one item per line, or a CSV, TSV or JSONL table with a `text` or `audio` column.",
)


@dataclass(slots=True, eq=False)
class Embedding:
    """The result of `embed` for one input."""

    vector: Array
    """The embedding. It has unit length, so the dot product of two is their cosine similarity."""
    length: int
    """The number of tokens or frames in the input."""
    reconstruction: str | Array | None = None
    """The text or log-mel frames decoded from the vector. None unless predicted with `reconstruct=True`."""
    recovered: float | None = None
    """The quality of the reconstruction, from 0 to 1. None unless predicted with `reconstruct=True`.

    For text, the length of the longest common subsequence of tokens, divided by that of the longer text. For audio,
    the fraction of the frames' variance that is explained.
    """

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Embedding) and all(
            np.array_equal(getattr(self, name), getattr(other, name)) for name in self.__slots__
        )


class Embed(Task[Input, Embedding, DecoderOptions, EmbedDecoding]):
    """A sequence auto-encoder for text or audio, whose bottleneck vector is the embedding."""

    target: TargetVocabulary | None
    """The vocabulary of the text decoder. None for audio."""
    vector_size: Annotated[int, Meta(ge=1, le=8192)]
    parts: Positive = 8
    """The number of equal parts of a recording that its vector tells apart."""

    name = "embed"
    metric = "reconstruction"
    options_class = DecoderOptions
    decoding_class = EmbedDecoding
    scoring: ClassVar = {"reconstruct": True}

    @staticmethod
    def read(source: Source, options: ReadOptions = DEFAULT_OPTIONS) -> Dataset[Input]:
        return convert(formats.read_records(source, _LAYOUT, options), input_of, _LAYOUT)

    @staticmethod
    def input_of(example: Input) -> Input:
        return example

    @classmethod
    def fit_tokenizer(cls, texts: Sequence[Text], unit: Unit | None) -> Tokenizer:
        return ReversibleTokenizer.learn(texts, unit)

    @staticmethod
    def defaults(tokenized: Tokenized, overrides: OptionValues) -> OptionValues:
        text = tokenized.preprocessor.kind == "text"
        parts = min(max(tokenized.size // len(tokenized.sequences) // _FRAMES_PER_PART, 8), 64)
        return {
            **schedule(tokenized, batch_tokens=512 if text else 1400, updates=1500, epochs=(2, 100), batch_items=4),
            "cell": "gru",
            "hidden": 64 if text else 96,
            "embedding": 128,
            "vector_size": 512 if text else _VALUES_PER_PART * parts,
            "decoder_layers": 1,
            "precision": "bfloat16",
            "learning_rate": 0.008 if text else 0.004,
            "weight_decay": 0.05,
            "dropout": 0.05,
            "clip": 1.0,
        }

    @classmethod
    def fit(cls, data: Dataset[Input], tokenized: Tokenized, options: DecoderOptions, initial: Self | None) -> Self:
        features, target = fit_vocabulary(tokenized, options, initial), None
        if data.kind == "text":
            texts, known = tokenized.sequences, initial.target if initial else None
            target = TargetVocabulary.fit(tokenized.tokenizer, texts, lengths_of(texts), options, known)
        return cls(
            features, target, options.vector_size, initial.parts if initial else options.vector_size // _VALUES_PER_PART
        )

    def targets(self, examples: Sequence[Input], tokenized: Tokenized) -> dict[str, Rows]:
        if self.target is not None:
            return {"references": self.target.symbols.encode(tokenized.sequences)}
        assert isinstance(self.features, MediaFeatures)
        return {"frames": self.features.encode(tokenized.sequences)}

    def predict_exported(self, graph: OnnxBackend, batch: Batch, decoding: EmbedDecoding) -> Outputs:
        def reconstruct(part: Batch) -> dict[str, Rows]:
            outputs, _ = graph.run(part.inputs, {"decoded_lengths": (lengths := part.inputs.lengths)})
            return {"frames": Rows.from_padded(outputs["decoded"], lengths), "lengths": Rows.singles(lengths)}

        vectors = graph.outputs(batch, ["vectors"])
        if not decoding.reconstruct:
            return vectors
        if self.target is None:
            return vectors | graph.in_groups(batch, reconstruct)
        return vectors | self.target.search_exported(graph, batch, decoding)

    def results(self, tokenized: Tokenized, outputs: Outputs) -> list[Embedding]:
        results = list(map(Embedding, outputs["vectors"], map(len, tokenized.sequences), strict=True))
        if "lengths" in outputs:
            for result, steps, reconstruction in zip(results, tokenized.sequences, self.decoded(outputs), strict=True):
                result.reconstruction, result.recovered = reconstruction, self._recovered(steps, reconstruction)
        return results

    def _recovered(self, steps: Any, reconstruction: Any) -> float:
        if isinstance(self.features, MediaFeatures):
            total = float(np.square(steps - self.features.mean).sum()) if len(steps) else 0.0
            return max(1 - float(np.square(steps - reconstruction).sum()) / total, 0.0) if total else 1.0
        tokens = self.features.preprocessor.split_all([reconstruction])[0]
        return 1.0 if tokens == steps else common_length(steps, tokens) / max(len(steps), len(tokens))

    def scores(self, examples: Sequence[Input], results: Sequence[Embedding], interval: bool = True) -> Scores:
        steps = np.array([max(result.length, 1) for result in results])
        recovered = steps * np.array([result.recovered for result in results])
        scores: Scores = {"reconstruction": float(recovered.sum() / steps.sum())}
        if interval:
            scores["interval"] = confidence_interval("reconstruction", [recovered, steps], np.divide)
        return scores

    def decode_vectors(self, network: Network, vectors: Any) -> list[Any]:
        from rnnkit.tasks.embed.head import decode

        expected = f"expected one or more vectors of {self.vector_size} finite numbers, as (items, {self.vector_size})"
        try:
            array = np.array([getattr(vector, "vector", vector) for vector in vectors], np.float32)
        except (TypeError, ValueError) as error:
            raise DataError(expected) from error
        if array.shape[1:] != (self.vector_size,):
            raise DataError(f"{expected}; found shape {array.shape}")
        if not (finite := np.isfinite(array).all(1)).all():
            raise DataError(f"{expected}; vector {finite.argmin() + 1} has NaN or infinity")
        return self.decoded(decode(network, array))

    def decoded(self, outputs: Outputs) -> list[Any]:
        """Convert the decoder's outputs to a text, or an array of frames, for each item."""
        if self.target is None:
            return np.split(outputs["frames"], outputs["lengths"].cumsum()[:-1])
        return [next((text for text, _, _ in hypotheses), "") for hypotheses in self.target.texts(outputs)]

    def vectors(self, results: Sequence[Embedding]) -> Array:
        return np.array([result.vector for result in results], np.float32).reshape(-1, self.vector_size)

    def describe(self) -> dict[str, Any]:
        return {"vector size": self.vector_size} | ({} if self.target else {"parts of a recording": self.parts})

    def head(self, size: int, options: DecoderOptions, encoder: Encoder, cell: CellFactory) -> Head[EmbedDecoding]:
        from rnnkit.tasks.embed.head import FrameReconstruction, TextReconstruction

        if self.target is None:
            return FrameReconstruction(cast(MediaFeatures, self.features), options, size, cell, self.parts)
        return TextReconstruction(self.target, options, size, cell)

    def printed(self, result: Embedding) -> list[str]:
        numbers = " ".join(map("{:.6g}".format, result.vector.tolist()))
        return [numbers, result.reconstruction] if isinstance(result.reconstruction, str) else [numbers]

    def cost(self, example: Input, result: Embedding) -> tuple[float, str]:
        return 1 - (result.recovered or 0), "share lost"

    def display(self, example: Any, result: Embedding) -> list[Block]:
        if not isinstance(result.reconstruction, str):
            return [Excerpt(example)]
        text = example if isinstance(example, str) else " ".join(example)
        return [TextDiff([text], result.reconstruction, "text", "decoded")]
