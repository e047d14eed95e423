"""The building blocks of networks, on padded batches."""

from functools import reduce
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


def apply(layer: nn.Module, x: Value) -> Value:
    """`layer(x)`, for the feed-forward layers that networks are made of."""
    match layer:
        case nn.Linear():
            return affine(x, layer.weight, layer.bias)
        case nn.LayerNorm():
            return op.LayerNormalization(x, layer.weight, layer.bias, epsilon=layer.eps)
        case nn.ReLU():
            return op.Relu(x)
        case nn.Conv2d():
            return op.Conv(x, layer.weight, layer.bias, strides=layer.stride, pads=layer.padding * 2)
        case nn.GroupNorm():
            ones, zeros = [1.0] * layer.num_groups, [0.0] * layer.num_groups
            normal = op.InstanceNormalization(x.reshape(0, layer.num_groups, -1), ones, zeros, epsilon=layer.eps)
            return op.Reshape(normal, op.Shape(x)) * layer.weight[:, None, None] + layer.bias[:, None, None]
        case nn.Sequential():
            return reduce(lambda value, each: apply(each, value), layer, x)
    raise TypeError(f"no graph is defined for a {type(layer).__name__}")


def gathered(steps: Steps, places: Value) -> Value:
    """The steps at `places` (time, ...) of each item, as (batch, time, ...). Past its end, an item repeats its last."""
    last = (steps.lengths - 1).maximum(0)[:, None]
    chosen = op.GatherND(steps.data, places.reshape(-1).minimum(last)[..., None], batch_dims=1)
    return op.Reshape(chosen, op.Concat([0], op.Shape(places), op.Shape(steps.data, start=2), axis=0))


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
