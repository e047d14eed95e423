"""The building blocks of networks, on padded batches."""

from typing import NamedTuple

import numpy as np
from torch import Tensor, nn

from rnnkit.export.builder import Value, arange, constant, node, op, weight

LOWEST = -1e30
"""The score of what cannot be chosen. Unlike minus infinity, it gives no NaN where nothing can."""


class Steps(NamedTuple):
    """`data` is (batch, time, ...), with anything at all past each of `lengths` (batch,)."""

    data: Value
    lengths: Value

    @property
    def mask(self) -> Value:
        """(batch, time): true for the real steps."""
        return arange(self.data.size(1)) < self.lengths[:, None]

    def filled(self, value: float = 0.0) -> Value:
        """`data` (batch, time, features) with this past each length."""
        return op.Where(self.mask[..., None], self.data, value)


class Encoded(NamedTuple):
    steps: Steps
    direct: Value | None = None
    """The scores (batch, width) of a linear model over the features."""
    words: Value | None = None
    """(batch, time): a number that equal words share."""


def affine(x: Value, matrix: Tensor, bias: Tensor | None = None) -> Value:
    product = x @ weight(matrix).transpose(1, 0)
    return product if bias is None else product + bias


def linear(layer: nn.Linear, x: Value) -> Value:
    return affine(x, layer.weight, layer.bias)


def layer_norm(layer: nn.LayerNorm, x: Value) -> Value:
    return op.LayerNormalization(x, layer.weight, layer.bias, axis=-len(layer.normalized_shape), epsilon=layer.eps)


def max_pool(steps: Steps) -> Value:
    """0 for an empty sequence."""
    return op.Where(steps.lengths[:, None] > 0, steps.filled(LOWEST).max(1), 0.0)


def bag_sums(values: Value, owners: Value, bags: Value, width: int) -> Value:
    """(bags, width): the sum of the rows of `values` that each bag owns."""
    places = owners[:, None].expand(1, width)
    return op.ScatterElements(constant(0.0).expand(bags, width), places, values, axis=0, reduction="add")


def groups(keys: Value) -> tuple[Value, Value]:
    """For each of `keys`, a small number that equal keys share, and how many share it."""
    _, _, numbers, counts = node("Unique", keys.reshape(-1), dtypes=[np.int64] * 4)
    shape = op.Shape(keys)
    return op.Reshape(numbers, shape), op.Reshape(counts[numbers], shape).astype(np.float32)


def paired(first: Value, second: Value) -> Value:
    """One key for two whole numbers, of which the second is at least -1."""
    return first * 2**32 + second
