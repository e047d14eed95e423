"""Fits features to the training inputs: hashed features or a vocabulary for text, and channel scales for media."""

from collections import Counter
from collections.abc import Hashable, Sequence
from itertools import chain
from typing import TYPE_CHECKING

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

_MAX_LINEAR_WEIGHTS = 1_000_000
_MAX_LINEAR_ROWS = 200_000
_LONG_BATCH = 20_000  # tokens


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
        embedded, linear = _empty_tables(tokenized, options.unit == "char", neighbours, groups)
        words = set(chain.from_iterable(tokenized.sequences)) if options.vectors else set()
        vectors = read_vectors(options.vectors, options.encoding, keep=words) if options.vectors else None
        has_linear = linear_outputs and options.direct
        features = HashedFeatures(tokenized.tokenizer, embedded, linear if has_linear else None, vectors)
    linear_rows = min(_MAX_LINEAR_WEIGHTS // min(linear_outputs or 1, LINEAR_COLUMNS), _MAX_LINEAR_ROWS)
    return features.extended(tokenized.sequences, options.vocabulary, linear_rows)


def _empty_tables(
    tokenized: Tokenized, characters: bool, neighbours: bool, groups: Sequence[Hashable]
) -> tuple[FeatureTable, FeatureTable]:
    """Choose the n-gram windows, and return empty feature tables for the embedding and for the linear model."""
    empty = FeatureIndex.empty()
    if not characters:
        return FeatureTable(empty, [[-1], [1]] if neighbours else []), FeatureTable(empty, [[-1, 0]])
    pairs, phrases = [[-1, 0], [0, 1]], [[-1, 0], [-2, -1, 0]]
    if groups and positions_matter(tokenized.sequences, groups):
        linear = FeatureTable(empty, [[0], *phrases, phrases[1]], positional=3)
        return FeatureTable(empty, [[0], *pairs], positional=1), linear
    if _has_small_alphabet(tokenized):  # short n-grams carry little information, so use longer ones
        return FeatureTable(empty, [[-1, 0], [-3, -2, -1, 0]]), FeatureTable(empty, [phrases[1], list(range(-5, 1))])
    return FeatureTable(empty, pairs), FeatureTable(empty, phrases)


def batch_items(tokenized: Tokenized, usual: int) -> int:
    """Return the minimum number of items per batch: `usual`, or fewer for long DNA-like sequences."""
    fitting = _LONG_BATCH * len(tokenized.sequences) // max(tokenized.size, 1)
    return max(fitting, 1) if fitting < usual and _has_small_alphabet(tokenized) else usual


def _has_small_alphabet(tokenized: Tokenized) -> bool:
    """Whether the text is, like DNA, nearly all made of four or five characters."""
    if tokenized.preprocessor.unit != "char":
        return False
    sample = tokenized.sequences[:: len(tokenized.sequences) // 200 + 1]
    counts = Counter(chain.from_iterable(tokens[:200] for tokens in sample))
    return sum(count for _, count in counts.most_common(5)) > 0.98 * counts.total()


def fit_vocabulary(tokenized: Tokenized, options: Options, initial: AnyTask | None) -> AnyFeatures:
    """Fit a closed vocabulary to text, for a model that also generates it, or channel statistics to media."""
    if isinstance(tokenized.preprocessor, MediaPreprocessor):
        return initial.features if initial else MediaFeatures.fit(tokenized.preprocessor, tokenized.sequences)
    previous = initial.features if initial else None
    known = previous.vocabulary if isinstance(previous, VocabularyFeatures) else Vocabulary()
    vocabulary = known.extended(tokenized.sequences, options.vocabulary, tokenized.tokenizer.inventory)
    return VocabularyFeatures(tokenized.tokenizer, vocabulary)
