"""The hashed text features of the supervised tasks: which there are, and how many."""

from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

from rnnkit.data.media import NOUNS
from rnnkit.data.vectors import read_vectors
from rnnkit.errors import OptionError
from rnnkit.features.base import Features
from rnnkit.features.frames import FrameFeatures, Framer
from rnnkit.features.index import FeatureIndex
from rnnkit.features.positions import positions_matter
from rnnkit.features.text import Table, TextFeatures
from rnnkit.options import Options
from rnnkit.tasks.base import Split, Task

DIRECT_WIDTH = 32
"""The linear model has a column a label up to this many; more labels share the columns."""

_DIRECT_WEIGHTS = 1_000_000
_DIRECT_ROWS = 200_000
_LONG_BATCH = 20_000  # tokens


def fit_features(
    split: Split,
    options: Options,
    earlier: Task[Any, Any] | None,
    direct_outputs: int = 0,
    neighbours: bool = False,
    groups: Sequence[Hashable] = (),
) -> Features:
    """Features for this text, with a linear model for `direct_outputs` numbers an item if the options allow one.

    A character is also known by the pairs that it is in and, with `neighbours`, a word by the words on either side.
    `groups` has the class of each item, by which to tell whether positions matter.
    """
    if isinstance(split.splitter, Framer):
        if options.vectors or options.unit:
            raise OptionError(f"--vectors and --unit are for text, but this data has {NOUNS[split.splitter.kind]}")
        return earlier.features if earlier else FrameFeatures.fit(split.splitter, split.steps)
    if earlier is not None:
        assert isinstance(earlier.features, TextFeatures)
        features = replace(earlier.features, tokenizer=split.tokenizer)
    else:
        embedded, direct = _tables(split, options.unit == "char", neighbours, groups)
        words = set(chain.from_iterable(split.steps)) if options.vectors else set()
        features = TextFeatures(
            split.tokenizer,
            embedded=embedded,
            direct=direct if direct_outputs and options.direct else None,
            vectors=read_vectors(options.vectors, options.encoding, keep=words) if options.vectors else None,
        )
    direct_rows = min(_DIRECT_WEIGHTS // min(direct_outputs or 1, DIRECT_WIDTH), _DIRECT_ROWS)
    return features.extended(split.steps, options.vocabulary, direct_rows)


def _tables(split: Split, characters: bool, neighbours: bool, groups: Sequence[Hashable]) -> tuple[Table, Table]:
    """The empty tables of the tokens' vectors and of the linear model."""
    empty = FeatureIndex.empty()
    if not characters:
        return Table(empty, [[-1], [1]] if neighbours else []), Table(empty, [[-1, 0]])
    pairs, phrases = [[-1, 0], [0, 1]], [[-1, 0], [-2, -1, 0]]
    if groups and positions_matter(split.steps, groups):
        return Table(empty, [[0], *pairs], placed=1), Table(empty, [[0], *phrases, phrases[1]], placed=3)
    if _has_few_letters(split):  # pairs and triples of so few say little
        return Table(empty, [[-1, 0], [-3, -2, -1, 0]]), Table(empty, [phrases[1], list(range(-5, 1))])
    return Table(empty, pairs), Table(empty, phrases)


def batch_items(split: Split, usual: int) -> int:
    """The fewest items in a batch: fewer than usual where they are whole genes."""
    fitting = _LONG_BATCH * len(split.steps) // max(split.size, 1)
    return max(fitting, 1) if fitting < usual and _has_few_letters(split) else usual


def _has_few_letters(split: Split) -> bool:
    """Whether the text is, like DNA, nearly all made of four or five characters."""
    if split.splitter.unit != "char":
        return False
    counts = Counter(chain.from_iterable(steps[:200] for steps in split.steps[:: len(split.steps) // 200 + 1]))
    return sum(count for _, count in counts.most_common(5)) > 0.98 * counts.total()
