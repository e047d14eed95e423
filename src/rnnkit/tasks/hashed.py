"""The hashed text features of the supervised tasks: which there are, and how many."""

from dataclasses import replace
from itertools import chain
from typing import Any

from rnnkit.data.vectors import read_vectors
from rnnkit.features.base import Features
from rnnkit.features.frames import FrameFeatures, Framer
from rnnkit.features.index import FeatureIndex
from rnnkit.features.text import Table, TextFeatures
from rnnkit.options import Options
from rnnkit.tasks.base import Split, Task

DIRECT_WIDTH = 32
"""The linear model has a column a label up to this many; more labels share the columns."""

_DIRECT_WEIGHTS = 1_000_000
_DIRECT_ROWS = 200_000


def fit_features(
    split: Split, options: Options, earlier: Task[Any, Any] | None, direct_outputs: int = 0, neighbours: bool = False
) -> Features:
    """Features for this text, with a linear model for `direct_outputs` numbers an item if the options allow one.

    A character is also known by the pairs that it is in and, with `neighbours`, a word by the words on either side.
    """
    if isinstance(split.splitter, Framer):
        return earlier.features if earlier else FrameFeatures.fit(split.splitter, split.steps)
    if earlier is not None:
        assert isinstance(earlier.features, TextFeatures)
        features = replace(earlier.features, tokenizer=split.tokenizer)
    else:
        characters = options.unit == "char"
        context = [[-1, 0], [0, 1]] if characters else [[-1], [1]] if neighbours else []
        phrases = [[-1, 0], [-2, -1, 0]] if characters else [[-1, 0]]
        words = set(chain.from_iterable(split.steps)) if options.vectors else set()
        features = TextFeatures(
            split.tokenizer,
            embedded=Table(FeatureIndex.empty(), context),
            direct=Table(FeatureIndex.empty(), phrases) if direct_outputs and options.direct else None,
            vectors=read_vectors(options.vectors, options.encoding, keep=words) if options.vectors else None,
        )
    direct_rows = min(_DIRECT_WEIGHTS // min(direct_outputs or 1, DIRECT_WIDTH), _DIRECT_ROWS)
    return features.extended(split.steps, options.vocabulary, direct_rows)
