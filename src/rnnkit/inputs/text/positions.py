"""Whether it matters where in an item a token stands, as in windows of DNA that are aligned on a site."""

from collections.abc import Hashable, Sequence

import numpy as np

from rnnkit.batch import Array

_LONGEST = 2000
_MOST_ITEMS = 2000
_MOST_CELLS = 10_000


def positions_matter(items: Sequence[Sequence[str]], groups: Sequence[Hashable]) -> bool:
    """Whether the items have one length, and some position tells their groups apart far better than most do.

    Features of positions would otherwise only help a model to learn its data by heart.
    """
    if not 2 < len(items[0]) <= _LONGEST or any(len(item) != len(items[0]) for item in items):
        return False
    chosen = np.random.default_rng(0).permutation(len(items))[:_MOST_ITEMS].tolist()
    numbers: dict[Hashable, int] = {}
    classes = np.array([numbers.setdefault(groups[index], len(numbers)) for index in chosen])
    evidence = [_dependence(column, classes) for column in np.array([items[index] for index in chosen]).T]
    return bool(max(evidence) > max(8, 3 * np.median(evidence)))


def _dependence(tokens: Array, classes: Array) -> float:
    """Pearson's chi-squared, in standard deviations above what chance gives. Rare pairs are left out."""
    _, symbols = np.unique(tokens, return_inverse=True)
    shape = symbols.max() + 1, classes.max() + 1
    if shape[0] * shape[1] > _MOST_CELLS:
        return 0.0
    found = np.zeros(shape)
    np.add.at(found, (symbols, classes), 1)
    expected = found.sum(1, keepdims=True) * found.sum(0) / len(tokens)
    common = expected >= 5
    cells = max(common.sum(), 1)
    return float((((found - expected) ** 2 / expected)[common].sum() - cells) / (2 * cells) ** 0.5)
