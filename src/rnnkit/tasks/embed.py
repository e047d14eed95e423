"""embed: one vector for a text or a recording, learned by reconstructing the input from it (Dai and Le 2015)."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from rnnkit.data import formats
from rnnkit.data.examples import DEFAULT_OPTIONS, Dataset, Input, ReadOptions, Source, Text
from rnnkit.data.readers import convert, input_of
from rnnkit.errors import DataError, OptionError
from rnnkit.features.batch import Array, Rows, lengths_of
from rnnkit.features.frames import FrameFeatures
from rnnkit.features.reversible import ReversibleTokenizer
from rnnkit.features.tokens import Tokenizer
from rnnkit.options import Options, Unit
from rnnkit.tasks.base import Outputs, Scores, Split, Task
from rnnkit.tasks.decoder_defaults import embedding_defaults
from rnnkit.tasks.generated import Target, source_features
from rnnkit.tasks.metrics.bootstrap import confidence_interval
from rnnkit.tasks.metrics.texts import common_length

_LAYOUT = replace(
    formats.UNLABELLED,
    kinds=("text", "audio"),
    expected="Expected plain text with an item a line, or a CSV, TSV or JSONL table with a `text` or `audio` column.",
)
_SIMILARITIES_AT_ONCE = 1 << 24


@dataclass(slots=True, eq=False)
class Embedding:
    vector: Array
    """Of unit length, so the dot product of two is their cosine."""
    length: int
    """The input's tokens or frames."""
    reconstruction: str | Array | None = None
    """With `reconstruct`: the text, or the log-mel frames, that the vector decodes to."""
    recovered: float | None = None
    """With `reconstruct`: the share of the tokens that came back in order, or of the frames' variance."""

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Embedding) and all(
            np.array_equal(getattr(self, name), getattr(other, name)) for name in self.__slots__
        )


@dataclass(slots=True)
class Neighbour:
    index: int
    """Its place in the corpus, from 0."""
    similarity: float
    """The cosine."""


@dataclass
class Embed(Task[Input, Embedding]):
    target: Target | None
    """None for recordings."""
    vector_size: int

    name = "embed"
    headline = "reconstruction"
    scoring: ClassVar[dict[str, Any]] = {"reconstruct": True}
    defaults = staticmethod(embedding_defaults)

    @staticmethod
    def read(source: Source, options: ReadOptions = DEFAULT_OPTIONS) -> Dataset[Input]:
        return convert(formats.read_records(source, _LAYOUT, options), input_of, _LAYOUT)

    @staticmethod
    def input_of(example: Input) -> Input:
        return example

    @classmethod
    def tokenizer(cls, texts: Sequence[Text], unit: Unit | None) -> Tokenizer:
        return ReversibleTokenizer.learn(texts, unit)

    @classmethod
    def fit(cls, data: Dataset[Input], split: Split, options: Options, earlier: Self | None) -> Self:
        features, target = source_features(split, options, earlier.features if earlier else None), None
        if data.kind == "text":
            known = earlier.target if earlier else None
            target = Target.fit(split.tokenizer, split.steps, lengths_of(split.steps), options, known)
        return cls(features, target, options.vector_size)

    def targets(self, examples: Sequence[Input], split: Split) -> dict[str, Rows]:
        if self.target is not None:
            return {"references": self.target.symbols.encode(split.steps)}
        assert isinstance(self.features, FrameFeatures)
        return {"frames": self.features.encode(split.steps)}

    def results(self, split: Split, outputs: Outputs) -> list[Embedding]:
        results = list(map(Embedding, outputs["vectors"], map(len, split.steps)))
        if "lengths" in outputs:
            for result, steps, back in zip(results, split.steps, self.decoded(outputs), strict=True):
                result.reconstruction, result.recovered = back, self._recovered(steps, back)
        return results

    def _recovered(self, steps: Any, back: Any) -> float:
        if isinstance(self.features, FrameFeatures):
            spread = float(np.square(steps - self.features.mean).sum()) if len(steps) else 0.0
            return max(1 - float(np.square(steps - back).sum()) / spread, 0.0) if spread else 1.0
        tokens = self.features.splitter.split_all([back])[0]
        return 1.0 if tokens == steps else common_length(steps, tokens) / max(len(steps), len(tokens))

    def scores(self, examples: Sequence[Input], results: Sequence[Embedding], interval: bool = True) -> Scores:
        steps = np.array([max(result.length, 1) for result in results])
        recovered = steps * np.array([result.recovered for result in results])
        scores: Scores = {"reconstruction": float(recovered.sum() / steps.sum())}
        if interval:
            scores["interval"] = confidence_interval("reconstruction", [recovered, steps], np.divide)
        return scores

    def check_vectors(self, vectors: Any) -> Array:
        expected = f"expected one or more vectors of {self.vector_size} finite numbers, as (items, {self.vector_size})"
        try:
            array = np.array([getattr(vector, "vector", vector) for vector in vectors], np.float32)
        except (TypeError, ValueError) as error:
            raise DataError(expected) from error
        if array.shape[1:] != (self.vector_size,):
            raise DataError(f"{expected}; found shape {array.shape}")
        if not (finite := np.isfinite(array).all(1)).all():
            raise DataError(f"{expected}; vector {finite.argmin() + 1} has NaN or infinity")
        return array

    def decoded(self, outputs: Outputs) -> list[Any]:
        """Texts, or arrays of frames."""
        if self.target is None:
            return np.split(outputs["frames"], outputs["lengths"].cumsum()[:-1])
        return [hypotheses[0].text if hypotheses else "" for hypotheses in self.target.texts(outputs)]

    def matrix(self, results: Iterable[Embedding]) -> Array:
        return np.array([result.vector for result in results], np.float32).reshape(-1, self.vector_size)

    def nearest(self, queries: Sequence[Embedding] | Embedding, corpus: Sequence[Embedding], n: int) -> Any:
        """A list of neighbours for each query; a lone query gets one list."""
        if isinstance(corpus, Embedding):
            raise OptionError("the corpus must be a list of inputs")
        if isinstance(queries, Embedding):
            return self.nearest([queries], corpus, n)[0]
        return nearest(self.matrix(queries), self.matrix(corpus), n)

    def describe(self) -> dict[str, Any]:
        return {"vector size": self.vector_size}


def nearest(queries: Array, corpus: Array, n: int) -> list[list[Neighbour]]:
    """For each query's vector, the `n` nearest of the corpus's, nearest first."""
    if type(n) is not int or n < 1:
        raise OptionError(f"-n must be a whole number, at least 1, not {n!r}")
    if not len(corpus) or not len(queries):
        return [[] for _ in queries]
    found, n = [], min(n, len(corpus))
    for chunk in np.array_split(queries, min(len(queries) * len(corpus) // _SIMILARITIES_AT_ONCE + 1, len(queries))):
        for similarities in chunk @ corpus.T:
            near = (similarities >= np.partition(similarities, -n)[-n]).nonzero()[0]
            best = near[np.argsort(-similarities[near], kind="stable")[:n]]
            found.append(list(map(Neighbour, best.tolist(), similarities[best].tolist())))
    return found
