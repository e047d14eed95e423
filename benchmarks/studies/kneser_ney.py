"""An n-gram model with interpolated, modified Kneser-Ney smoothing (Chen and Goodman 1998), as a baseline."""

from collections.abc import Iterable, Iterator

import numpy as np


def probabilities(
    values: np.ndarray, size: int, history: Iterable[np.ndarray], seen: np.ndarray
) -> Iterator[np.ndarray]:
    """For order 1, 2, and so on, the probability of each of `values`, which are below `size`.

    `history` gives the symbol one place before each value, then two places, and so on. Only the values that are `seen`
    are counted.
    """
    contexts, lower = np.zeros(len(values), np.int64), np.full(len(values), 1 / size)
    grams = _joined(contexts, values)
    yield _smoothed(np.bincount(grams, seen), grams, contexts, lower)
    for symbols in history:
        longer_contexts = _joined(contexts, symbols)
        longer = _joined(longer_contexts, values)
        counts, shortened = np.bincount(longer, seen), np.zeros(longer.max() + 1, np.int64)
        shortened[longer] = grams
        # Below the highest order, an n-gram counts once for each distinct symbol that has come before it.
        lower = _smoothed(np.bincount(shortened, counts > 0), grams, contexts, lower)
        contexts, grams = longer_contexts, longer
        yield _smoothed(counts, grams, contexts, lower)


def _joined(numbers: np.ndarray, symbols: np.ndarray) -> np.ndarray:
    """A number for each distinct pair."""
    return np.unique(numbers * (symbols.max() + 1) + symbols, return_inverse=True)[1]


def _smoothed(counts: np.ndarray, grams: np.ndarray, contexts: np.ndarray, lower: np.ndarray) -> np.ndarray:
    """Discounted counts, with what was taken from them shared out as the order below would."""
    times, seen_so_often = np.arange(1, 4), np.array([max((counts == count).sum(), 1) for count in range(1, 5)])
    scale = seen_so_often[0] / (seen_so_often[0] + 2 * seen_so_often[1])
    discounts = np.clip(times - (times + 1) * scale * seen_so_often[1:] / seen_so_often[:-1], 0.1, times)
    taken = np.append(0, discounts)[np.minimum(counts, 3).astype(int)]
    context_of = np.zeros(len(counts), np.int64)
    context_of[grams] = contexts
    total, spare = (np.bincount(context_of, weights)[contexts] for weights in (counts, taken))
    return np.where(total > 0, ((counts - taken)[grams] + spare * lower) / np.maximum(total, 1), lower)
