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

_LINEAR_WEIGHTS = 1_000_000
_LINEAR_ROWS = 200_000
_LONG_BATCH = 20_000  # tokens


def fit_features(
    tokenized: Tokenized,
    options: FeatureOptions,
    initial: AnyTask | None,
    linear_outputs: int = 0,
    neighbours: bool = False,
    groups: Sequence[Hashable] = (),
) -> AnyFeatures:
    """Fit hashed features to text, or scales to media. `initial` is the task of a model to start from.

    If the options allow it, text also gets a linear model with `linear_outputs` scores per item.

    A character is also known by the pairs that it is in and, with `neighbours`, a word by the words on either side.
    `groups` has the class of each item, by which to tell whether positions matter.
    """
    if isinstance(tokenized.preprocessor, MediaPreprocessor):
        if options.vectors or options.unit:
            raise OptionError(
                f"--vectors and --unit are for text, but this data has {NOUNS[tokenized.preprocessor.kind]}"
            )
        return initial.features if initial else MediaFeatures.fit(tokenized.preprocessor, tokenized.sequences)
    if initial and isinstance(initial.features, HashedFeatures):
        features = replace(initial.features, tokenizer=tokenized.tokenizer)
    else:
        embedded, linear = _tables(tokenized, options.unit == "char", neighbours, groups)
        words = set(chain.from_iterable(tokenized.sequences)) if options.vectors else set()
        features = HashedFeatures(
            tokenized.tokenizer,
            embedded=embedded,
            linear=linear if linear_outputs and options.direct else None,
            vectors=read_vectors(options.vectors, options.encoding, keep=words) if options.vectors else None,
        )
    linear_rows = min(_LINEAR_WEIGHTS // min(linear_outputs or 1, LINEAR_COLUMNS), _LINEAR_ROWS)
    return features.extended(tokenized.sequences, options.vocabulary, linear_rows)


def _tables(
    tokenized: Tokenized, characters: bool, neighbours: bool, groups: Sequence[Hashable]
) -> tuple[FeatureTable, FeatureTable]:
    """The empty tables of the tokens' vectors and of the linear model."""
    empty = FeatureIndex.empty()
    if not characters:
        return FeatureTable(empty, [[-1], [1]] if neighbours else []), FeatureTable(empty, [[-1, 0]])
    pairs, phrases = [[-1, 0], [0, 1]], [[-1, 0], [-2, -1, 0]]
    if groups and positions_matter(tokenized.sequences, groups):
        return FeatureTable(empty, [[0], *pairs], positional=1), FeatureTable(
            empty, [[0], *phrases, phrases[1]], positional=3
        )
    if _has_few_letters(tokenized):  # pairs and triples of so few say little
        return FeatureTable(empty, [[-1, 0], [-3, -2, -1, 0]]), FeatureTable(empty, [phrases[1], list(range(-5, 1))])
    return FeatureTable(empty, pairs), FeatureTable(empty, phrases)


def batch_items(tokenized: Tokenized, usual: int) -> int:
    """The fewest items in a batch: fewer than usual where they are whole genes."""
    fitting = _LONG_BATCH * len(tokenized.sequences) // max(tokenized.size, 1)
    return max(fitting, 1) if fitting < usual and _has_few_letters(tokenized) else usual


def _has_few_letters(tokenized: Tokenized) -> bool:
    """Whether the text is, like DNA, nearly all made of four or five characters."""
    if tokenized.preprocessor.unit != "char":
        return False
    counts = Counter(
        chain.from_iterable(steps[:200] for steps in tokenized.sequences[:: len(tokenized.sequences) // 200 + 1])
    )
    return sum(count for _, count in counts.most_common(5)) > 0.98 * counts.total()


def fit_vocabulary(tokenized: Tokenized, options: Options, initial: AnyTask | None) -> AnyFeatures:
    """As `fit_features`, but text gets a closed vocabulary, so that a model can also write it."""
    if isinstance(tokenized.preprocessor, MediaPreprocessor):
        return initial.features if initial else MediaFeatures.fit(tokenized.preprocessor, tokenized.sequences)
    known = (
        initial.features.vocabulary if initial and isinstance(initial.features, VocabularyFeatures) else Vocabulary()
    )
    vocabulary = known.extended(tokenized.sequences, options.vocabulary, tokenized.tokenizer.inventory)
    return VocabularyFeatures(tokenized.tokenizer, vocabulary)
