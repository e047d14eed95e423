from itertools import pairwise

import numpy as np
import pytest

from rnnkit.batch import Rows
from rnnkit.tasks.lm.streams import Stream, passages


def test_passages_lose_nothing_and_prefer_line_ends():
    text = "one two\nthree four five six seven\n" + "x" * 25
    assert list(passages(text, 6)) == ["one two\n", "three four ", "five six ", "seven\nxxxxxx", "x" * 12, "x" * 7]


@pytest.mark.parametrize(("size", "window", "tokens"), [(1, 8, 64), (103, 8, 32), (103, 1, 7), (50, 20, 1000)])
def test_windows_cover_the_text_and_each_row_continues(size, window, tokens):
    inputs, targets = (Rows(np.arange(size) + shift, np.array([size])) for shift in (0, 1))
    stream = Stream(inputs, {"next": targets}, window)
    batches = list(map(stream.take, stream.groups(tokens, np.random.default_rng(0))))
    assert len(batches) == len(stream.groups(tokens))
    assert all((batch.targets["next"].values == batch.inputs.values + 1).all() for batch in batches)
    rows = np.concatenate([batch.inputs.values.reshape(len(batch.inputs.lengths), -1) for batch in batches], axis=1)
    assert set(rows.ravel()) == set(range(size))
    assert all(((before + 1) % size == after).all() for before, after in pairwise(rows.T))
    assert np.concatenate([part.inputs.values for part in stream.parts(10)]).tolist() == list(range(size))
