"""Text that a decoder writes: its unit, its vocabulary and how long it may get."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from rnnkit import limits
from rnnkit.data.examples import show
from rnnkit.errors import DataError
from rnnkit.features.base import Features, Stored
from rnnkit.features.batch import Array, Rows, State, cut, lengths_of
from rnnkit.features.frames import FrameFeatures, Framer
from rnnkit.features.tokens import Tokenizer
from rnnkit.features.vocabulary import END, SymbolFeatures, Vocabulary
from rnnkit.options import Options
from rnnkit.tasks.base import Outputs, Split

_SLACK = 10  # tokens


class Hypothesis(NamedTuple):
    text: str
    log_prob: float
    length: int
    """In tokens, without the end symbol."""


@dataclass(frozen=True)
class Target(Stored):
    symbols: SymbolFeatures
    counts: Array
    """How often each token occurred in training."""
    longest: int
    """The most tokens of a target in training."""
    ratio: float
    """The most tokens that training had for each step of an input, after the first ten."""

    @classmethod
    def fit(
        cls, tokenizer: Tokenizer, texts: Sequence[list[str]], steps: Array, options: Options, earlier: Self | None
    ) -> Self:
        """`texts` are tokens, and `steps` has the length of each one's input."""
        if len(tokens := max(texts, key=len)) > limits.TARGET_TOKENS:
            raise DataError(
                f"the text to write {show(tokenizer.join(tokens[:100]))} has {len(tokens):,} tokens, "
                f"and the limit is {limits.TARGET_TOKENS:,}; cut it into sentences or paragraphs"
            )
        known = earlier.symbols.vocabulary if earlier else Vocabulary()
        symbols = SymbolFeatures(tokenizer, known.extended(texts, options.vocabulary, tokenizer.inventory))
        counts, lengths = (
            np.bincount(symbols.encode(texts).values, minlength=len(symbols.vocabulary)),
            lengths_of(texts),
        )
        longest, ratio = int(lengths.max()), max(float(((lengths - _SLACK) / np.maximum(steps, 1)).max()), 0.0)
        if earlier is not None:
            counts[: len(earlier.counts)] += earlier.counts
            longest, ratio = max(longest, earlier.longest), max(ratio, earlier.ratio)
        return cls(symbols, counts, longest, ratio)

    def references(self, texts: Sequence[Sequence[str]]) -> Rows:
        """A row for each input: all its references, each followed by the end symbol."""
        rows = self.symbols.encode(self.symbols.tokenizer.split_all([text for own in texts for text in own]))
        return Rows(rows.values, Rows(rows.lengths, lengths_of(texts)).sums())

    @property
    def most(self) -> int:
        """However long an input is, the search ends after this many tokens."""
        return 2 * self.longest + _SLACK

    def limits(self, steps: Array) -> Array:
        """The most tokens to write for inputs of these lengths."""
        usual = self.counts.sum() / self.counts[END]
        return np.minimum(np.maximum(steps * max(self.ratio, 2.0), usual) + _SLACK, self.most).astype(np.int64)

    def texts(self, outputs: Outputs) -> list[list[Hypothesis]]:
        """Each input's hypotheses, best first."""
        tokens = cut(self.symbols.vocabulary.decode(outputs["tokens"].tolist()), outputs["lengths"])
        texts = (self.symbols.tokenizer.join(each).strip() for each in tokens)
        hypotheses = map(Hypothesis, texts, outputs["log_probs"].tolist(), outputs["lengths"].tolist())
        return cut(list(hypotheses), outputs["counts"])

    def state(self) -> State:
        return vars(self) | {"symbols": self.symbols.state()}

    @classmethod
    def from_state(cls, state: State) -> Self:
        return cls(SymbolFeatures.from_state(state["symbols"]), state["counts"], state["longest"], state["ratio"])


def source_features(split: Split, options: Options, earlier: Features | None) -> Features:
    """What an encoder-decoder knows of its inputs."""
    if isinstance(split.splitter, Framer):
        return earlier or FrameFeatures.fit(split.splitter, split.steps)
    known = earlier.vocabulary if isinstance(earlier, SymbolFeatures) else Vocabulary()
    return SymbolFeatures(split.tokenizer, known.extended(split.steps, options.vocabulary, split.tokenizer.inventory))
