"""A test of whether absolute token positions predict the class, as in DNA windows that are aligned on a site."""

from collections.abc import Hashable, Sequence

import numpy as np

from rnnkit.batch import Array

_MAX_LENGTH = 2000
_MAX_ITEMS = 2000
_MAX_CELLS = 10_000


def positions_matter(items: Sequence[Sequence[str]], groups: Sequence[Hashable]) -> bool:
    """Whether all items have one length, and some position predicts the class in `groups` far better than most.

    Without such a position, positional features would only encourage overfitting.
    """
    if not 2 < len(items[0]) <= _MAX_LENGTH or any(len(item) != len(items[0]) for item in items):
        return False
    chosen = np.random.default_rng(0).permutation(len(items))[:_MAX_ITEMS].tolist()
    numbers: dict[Hashable, int] = {}
    classes = np.array([numbers.setdefault(groups[index], len(numbers)) for index in chosen])
    evidence = [_chi_squared_score(column, classes) for column in np.array([items[index] for index in chosen]).T]
    return bool(max(evidence) > max(8, 3 * np.median(evidence)))


def _chi_squared_score(tokens: Array, classes: Array) -> float:
    """Return Pearson's chi-squared statistic as a z-score, ignoring cells with an expected count below 5."""
    _, symbols = np.unique(tokens, return_inverse=True)
    shape = symbols.max() + 1, classes.max() + 1
    if shape[0] * shape[1] > _MAX_CELLS:
        return 0.0
    found = np.zeros(shape)
    np.add.at(found, (symbols, classes), 1)
    expected = found.sum(1, keepdims=True) * found.sum(0) / len(tokens)
    common = expected >= 5
    cells = max(common.sum(), 1)
    return float((((found - expected) ** 2 / expected)[common].sum() - cells) / (2 * cells) ** 0.5)
