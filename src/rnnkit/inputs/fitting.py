"""Fits features to the training inputs: hashed features or a vocabulary for text, and channel scales for media."""

from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import chain
from typing import TYPE_CHECKING

import numpy as np
from msgspec.structs import replace

from rnnkit.errors import OptionError
from rnnkit.inputs.base import Tokenized
from rnnkit.inputs.frames import MediaPreprocessor
from rnnkit.inputs.media import MediaFeatures
from rnnkit.inputs.text.features import LINEAR_COLUMNS, FeatureTable, HashedFeatures
from rnnkit.inputs.text.index import FeatureIndex
from rnnkit.inputs.text.positions import positions_matter
from rnnkit.inputs.text.vectors import read_vectors
from rnnkit.inputs.text.vocabulary import Vocabulary, VocabularyFeatures
from rnnkit.io.media import NOUNS
from rnnkit.options import FeatureOptions, Options

if TYPE_CHECKING:
    from rnnkit.tasks.base import AnyTask

AnyFeatures = HashedFeatures | VocabularyFeatures | MediaFeatures

_MAX_LINEAR_WEIGHTS = 4_000_000
_MAX_LINEAR_ROWS = 200_000
_MAX_SOLVED_OUTPUTS = 256  # with more, a column for each output would leave too few rows
_LINEAR_FACTORS = (1.25, 0.2, 3.75)  # unlike the network, the linear model gains more from spelling than from shape
_NGRAM_BITS = 22
_MAX_NGRAM = 16


def fit_features(
    tokenized: Tokenized,
    options: FeatureOptions,
    initial: AnyTask | None,
    linear_outputs: int = 0,
    neighbours: bool = False,
    groups: Sequence[Hashable] = (),
) -> AnyFeatures:
    """Fit hashed features to text, or channel statistics to media. `initial` is the task being fine-tuned, if any.

    If the options allow it, text also gets a linear model with `linear_outputs` scores per item. With `neighbours`, a
    word's features include the words on either side. `groups` holds each item's class, which is used to test whether
    absolute positions are informative.
    """
    if isinstance(preprocessor := tokenized.preprocessor, MediaPreprocessor):
        if options.vectors or options.unit:
            raise OptionError(f"--vectors and --unit are for text, but this data has {NOUNS[preprocessor.kind]}")
        return initial.features if initial else MediaFeatures.fit(preprocessor, tokenized.sequences)
    if initial and isinstance(initial.features, HashedFeatures):
        features = replace(initial.features, tokenizer=tokenized.tokenizer)
    else:
        embedded, linear = _empty_tables(tokenized, options, neighbours, groups)
        words = set(chain.from_iterable(tokenized.sequences)) if options.vectors else set()
        vectors = read_vectors(options.vectors, options.encoding, keep=words) if options.vectors else None
        has_linear = linear_outputs and options.direct
        width = _MAX_SOLVED_OUTPUTS if has_linear and linear_outputs <= _MAX_SOLVED_OUTPUTS else LINEAR_COLUMNS
        features = HashedFeatures(tokenized.tokenizer, embedded, linear if has_linear else None, vectors, width)
    return features.extended(tokenized.sequences, options.vocabulary, _linear_rows(features, linear_outputs))


def with_features_of(tokenized: Tokenized, features: AnyFeatures, options: Options, linear_outputs: int) -> AnyFeatures:
    """Add the hashed features of further training texts, as far as the tables have room."""
    if not isinstance(features, HashedFeatures):
        return features
    linear_room = _linear_rows(features, linear_outputs) - len(features.linear.index) if features.linear else 0
    room = options.vocabulary - len(features.embedded.index)
    return features.extended(tokenized.sequences, max(room, 0), max(linear_room, 0))


def _linear_rows(features: HashedFeatures, outputs: int) -> int:
    return min(_MAX_LINEAR_WEIGHTS // min(outputs or 1, features.linear_width), _MAX_LINEAR_ROWS)


def _empty_tables(
    tokenized: Tokenized, options: FeatureOptions, neighbours: bool, groups: Sequence[Hashable]
) -> tuple[FeatureTable, FeatureTable]:
    """Choose the n-gram windows, and return empty feature tables for the embedding and for the linear model."""
    positions = options.positions
    if positions is None:
        positions = bool(groups) and positions_matter(tokenized.sequences, groups)
    longest = options.ngram or (3 if positions else _ngram_size(tokenized))  # a position says as much as a long n-gram
    linear = [list(range(1 - size, 1)) for size in sorted({-(-longest // part) for part in (4, 2, 1)} - {1})]
    embedded = [[-1], [1]] if neighbours else []
    if options.unit == "char":
        embedded = [[-1, 0], list(range(2 - max(longest // 3, 2), 2))] if longest > 1 else []
    placed = [[0], [-1, 0], [-2, -1, 0]][:longest] if positions else []
    return (
        FeatureTable(FeatureIndex.empty(), placed[:1] + embedded, len(placed[:1])),
        FeatureTable(FeatureIndex.empty(), placed + linear, len(placed), _LINEAR_FACTORS),
    )


def _ngram_size(tokenized: Tokenized) -> int:
    """Return the n for which n tokens carry about `_NGRAM_BITS`: 2 words, 5 letters of English or 11 bases of DNA."""
    sample = tokenized.sequences[:: len(tokenized.sequences) // 2000 + 1]
    counts = Counter(chain.from_iterable(tokens[:200] for tokens in sample))
    shares = np.array(list(counts.values())) / max(counts.total(), 1)
    entropy = -float(shares @ np.log2(shares))
    return min(max(round(_NGRAM_BITS / max(entropy, 1)), 2), _MAX_NGRAM)


def fit_vocabulary(tokenized: Tokenized, options: Options, initial: AnyTask | None) -> AnyFeatures:
    """Fit a closed vocabulary to text, for a model that also generates it, or channel statistics to media."""
    if isinstance(tokenized.preprocessor, MediaPreprocessor):
        return initial.features if initial else MediaFeatures.fit(tokenized.preprocessor, tokenized.sequences)
    previous = initial.features if initial else None
    known = previous.vocabulary if isinstance(previous, VocabularyFeatures) else Vocabulary()
    vocabulary = known.extended(tokenized.sequences, options.vocabulary, tokenized.tokenizer.inventory)
    return VocabularyFeatures(tokenized.tokenizer, vocabulary)
