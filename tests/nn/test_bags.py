import itertools

import pytest
import torch

from rnnkit.errors import OptionError
from rnnkit.nn import embedding_bag


def assert_matches_a_dense_product(dtype):
    for width, lengths, weighted in itertools.product([1, 19, 64], [None, [3, 0, 1, 90, 0], [0], []], [False, True]):
        table = torch.randn(37, width, dtype=dtype, requires_grad=True)
        sizes = torch.tensor([1] * 7 if lengths is None else lengths, dtype=torch.int64)
        rows = torch.randint(37, (2 * sizes.sum(),))[::2]
        weights = torch.rand(len(rows), dtype=dtype) if weighted else torch.ones(len(rows), dtype=dtype)
        bags = torch.zeros(len(sizes), 37, dtype=dtype)
        bags.index_put_([torch.repeat_interleave(sizes), rows], weights, accumulate=True)

        sums = embedding_bag(table, rows, None if lengths is None else sizes, weights if weighted else None)
        torch.testing.assert_close(sums, bags @ table)
        gradients = torch.randn(width, len(sizes), dtype=dtype).T
        sums.backward(gradients)
        assert table.grad.is_sparse
        torch.testing.assert_close(table.grad.to_dense(), bags.T @ gradients)


def test_kernels(target, monkeypatch):
    monkeypatch.delattr("rnnkit.nn.bags._plain")
    monkeypatch.setattr("rnnkit.nn.bags.parts_for", lambda work, grain: 3)
    assert_matches_a_dense_product(torch.float32)


def test_plain_path():
    assert_matches_a_dense_product(torch.float64)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("rows", "lengths", "message"),
    [
        ([0, 4], [2], r"rows from 0 to 3, got \[4\]"),
        ([-1], [1], "rows from 0 to 3"),
        ([0, 1], [1], "add up to the 2 rows"),
        ([0, 1], [3, -1], "0 or more"),
        ([0.0], [1], "int64 vector"),
    ],
)
def test_bad_arguments(dtype, rows, lengths, message):
    with pytest.raises(OptionError, match=message):
        embedding_bag(torch.zeros(4, 2, dtype=dtype), torch.tensor(rows), torch.tensor(lengths))
