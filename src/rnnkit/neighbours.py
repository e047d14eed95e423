"""Exact nearest-neighbour search by cosine similarity."""

from dataclasses import dataclass

import numpy as np

from rnnkit.batch import Array
from rnnkit.errors import OptionError

_SIMILARITIES_AT_ONCE = 1 << 24


@dataclass(slots=True)
class Neighbour:
    """An item of the corpus that is close to a query."""

    index: int
    """The item's position in the corpus, from 0."""
    similarity: float
    """The cosine similarity of the item's vector to the query's, from -1 to 1."""


def nearest(queries: Array, corpus: Array, n: int) -> list[list[Neighbour]]:
    """Find the `n` most similar rows of `corpus` for each row of `queries`, best first. Rows have unit length."""
    if type(n) is not int or n < 1:
        raise OptionError(f"-n must be a whole number, at least 1, not {n!r}")
    if not len(corpus) or not len(queries):
        return [[] for _ in queries]
    found, n = [], min(n, len(corpus))
    for chunk in np.array_split(queries, min(len(queries) * len(corpus) // _SIMILARITIES_AT_ONCE + 1, len(queries))):
        for similarities in chunk @ corpus.T:
            near = (similarities >= np.partition(similarities, -n)[-n]).nonzero()[0]
            best = near[np.argsort(-similarities[near], kind="stable")[:n]]
            found.append(list(map(Neighbour, best.tolist(), similarities[best].tolist(), strict=True)))
    return found
