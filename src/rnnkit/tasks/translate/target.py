"""The target side of an encoder-decoder: its tokenizer, its vocabulary and its length limits."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, Self

import numpy as np
from msgspec import Meta

from rnnkit import limits
from rnnkit.batch import Array, Batch, Rows, cut, lengths_of
from rnnkit.decoding import Beams, beam_search
from rnnkit.errors import DataError
from rnnkit.inputs.text.tokens import Tokenizer
from rnnkit.inputs.text.vocabulary import END, UNKNOWN, Vocabulary, VocabularyFeatures
from rnnkit.io.examples import show
from rnnkit.options import BeamDecoding, Options
from rnnkit.storage.schema import Saved, expect_array
from rnnkit.tasks.backend import Outputs, select_rows
from rnnkit.tasks.translate import TranslateDecoding

if TYPE_CHECKING:
    from rnnkit.backends.onnx_runtime import OnnxBackend

BEAM = 5
_LENGTH_MARGIN = 10  # tokens
_EXPORTED_STEPS = 4096  # input time steps per call, over all hypotheses: each has its own copy of the input


class TargetVocabulary(Saved):
    """The tokens that a decoder can generate, and the statistics that limit the length of its output."""

    symbols: VocabularyFeatures
    counts: Array
    """How often each token occurred in training."""
    longest: Annotated[int, Meta(ge=0, le=limits.TARGET_TOKENS)]
    """The number of tokens in the longest training target."""
    ratio: Annotated[float, Meta(ge=0, le=limits.TARGET_TOKENS)]
    """The largest target-to-source length ratio in training, after taking `_LENGTH_MARGIN` off the target."""

    def __post_init__(self) -> None:
        expect_array(self.counts, np.integer, len(self.symbols.vocabulary))

    @classmethod
    def fit(
        cls, tokenizer: Tokenizer, texts: Sequence[list[str]], steps: Array, options: Options, initial: Self | None
    ) -> Self:
        """Build the vocabulary and length limits from tokenised target `texts`. `steps` has their sources' lengths."""
        if len(tokens := max(texts, key=len)) > limits.TARGET_TOKENS:
            raise DataError(
                f"the text to write {show(tokenizer.join(tokens[:100]))} has {len(tokens):,} tokens, "
                f"and the limit is {limits.TARGET_TOKENS:,}; cut it into sentences or paragraphs"
            )
        known = initial.symbols.vocabulary if initial else Vocabulary()
        symbols = VocabularyFeatures(tokenizer, known.extended(texts, options.vocabulary, tokenizer.inventory))
        counts = np.bincount(symbols.encode(texts).values, minlength=len(symbols.vocabulary))
        lengths = lengths_of(texts)
        longest, ratio = int(lengths.max()), max(float(((lengths - _LENGTH_MARGIN) / np.maximum(steps, 1)).max()), 0.0)
        if initial is not None:
            counts[: len(initial.counts)] += initial.counts
            longest, ratio = max(longest, initial.longest), max(ratio, initial.ratio)
        return cls(symbols, counts, longest, ratio)

    def references(self, texts: Sequence[Sequence[str]]) -> Rows:
        """Encode reference translations as token ids: a row per input, with an end symbol after each reference."""
        rows = self.symbols.encode(self.symbols.tokenizer.split_all([text for own in texts for text in own]))
        return Rows(rows.values, Rows(rows.lengths, lengths_of(texts)).sums())

    @property
    def max_length(self) -> int:
        """The maximum output length in tokens, however long the input is."""
        return 2 * self.longest + _LENGTH_MARGIN

    def length_limits(self, steps: Array) -> Array:
        """The maximum output length in tokens for inputs of these lengths."""
        mean_length = self.counts.sum() / self.counts[END]
        lengths = np.maximum(steps * max(self.ratio, 2.0), mean_length) + _LENGTH_MARGIN
        return np.minimum(lengths, self.max_length).astype(np.int64)

    def search_exported(self, graph: OnnxBackend, batch: Batch, decoding: BeamDecoding) -> Outputs:
        """Run beam search with an exported ONNX decoder, and return the hypotheses' tokens, lengths and scores."""

        def search(part: Batch) -> dict[str, Rows]:
            outputs, state = graph.run(part.inputs, {})

            def step(beams: Beams) -> Array:
                nonlocal outputs, state
                if beams.position:
                    outputs, state = graph.run(None, select_rows(state, beams.parents) | {"previous": beams.tokens})
                return outputs["log_probs"]

            max_lengths = self.length_limits(part.inputs.lengths)
            found = beam_search(step, max_lengths, width, END, UNKNOWN, length_penalty, n_best)
            lengths, log_probs = Rows(found.lengths, found.counts), Rows(found.log_probs, found.counts)
            tokens, counts = Rows(found.tokens, lengths.sums()), Rows.singles(found.counts)
            return {"tokens": tokens, "lengths": lengths, "log_probs": log_probs, "counts": counts}

        width, length_penalty, n_best = search_settings(decoding)
        return graph.in_groups(batch, search, _EXPORTED_STEPS // width)

    def texts(self, outputs: Outputs) -> list[list[tuple[str, float, int]]]:
        """Detokenise each input's hypotheses, best first, as (text, log probability, tokens before the end symbol)."""
        tokens = cut(self.symbols.vocabulary.decode(outputs["tokens"].tolist()), outputs["lengths"])
        texts = (self.symbols.tokenizer.join(each).strip() for each in tokens)
        hypotheses = zip(texts, outputs["log_probs"].tolist(), outputs["lengths"].tolist(), strict=True)
        return cut(list(hypotheses), outputs["counts"])


def search_settings(decoding: BeamDecoding) -> tuple[int, float, int]:
    """Return (beam width, length penalty, n_best) from the decoding options, with defaults for those not set."""
    own = decoding if isinstance(decoding, TranslateDecoding) else TranslateDecoding()
    return max(decoding.beam or BEAM, own.n_best), own.length_penalty, own.n_best
