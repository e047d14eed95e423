"""A linear layer on rnnkit's own matrix products."""

from typing import Any

import torch
from torch import Tensor

from rnnkit.compiler.engine import autocast_precision
from rnnkit.kernels import dense, packing, products
from rnnkit.kernels.calls import readable, spread
from rnnkit.kernels.launch import parts_for
from rnnkit.kernels.memory import empty, room
from rnnkit.kernels.precision import Precision

_FEW_ROWS = 4  # up to here, packing the weights costs more than it saves
_SMALL = 400_000  # and so it does up to this many multiplications, for the call that it takes
_GRAIN = 1_000_000  # multiplications that repay a thread


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`torch.nn.functional.linear`. Under bfloat16 autocast the products use bfloat16, but the result stays float32."""
    if not (readable(x, weight, bias) and _fit(x, weight, bias)):
        return torch.nn.functional.linear(x, weight, bias)  # which also reports shapes that do not fit
    if x.ndim != 2:
        return linear(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], -1)
    precision = autocast_precision()
    if torch.is_grad_enabled():
        return _Linear.apply(x, weight, bias, precision)
    return _product(x, weight, bias, precision, transposed=True)


class Linear(torch.nn.Linear):
    """A drop-in for `torch.nn.Linear` that computes with `linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)


def _fit(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if weight.ndim != 2 or x.ndim == 0 or not x.numel() or not weight.numel():
        return False
    return x.shape[-1] == weight.shape[1] and (bias is None or bias.shape == weight.shape[:1])


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, precision: Precision, *, transposed: bool) -> Tensor:
    x, weight, bias = x.contiguous(), weight.contiguous(), bias if bias is None else bias.contiguous()
    (rows, depth), columns = x.shape, weight.shape[0 if transposed else 1]
    results = empty(rows, columns)
    parts = parts_for(max(rows, 8) * depth * columns, _GRAIN)
    if rows <= _FEW_ROWS or (transposed and rows <= 8 * _FEW_ROWS and rows * depth * columns <= _SMALL):
        spread(dense.affine_unpacked(transposed=transposed), parts, results, x, rows, depth, weight, columns, bias)
        return results
    packed = empty(packing.packed_size(depth, columns, precision))
    if transposed:
        spread(packing.pack_transposed(precision=precision), parts, packed, weight, depth, depth, columns)
    else:
        spread(packing.pack(precision=precision), parts, packed, weight, columns, None, depth, columns)
    room_size = products.room_to_multiply(depth, precision)
    memory, _held = room(parts * room_size)
    spread(dense.affine(precision=precision), parts, results, x, rows, depth, packed, columns, bias, memory, room_size)
    return results


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, precision: Precision) -> Tensor:
        ctx.precision = precision
        ctx.save_for_backward(x, weight)
        return _product(x, weight, bias, precision, transposed=True)

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias, _ = ctx.needs_input_grad
        if torch.is_grad_enabled() or not readable(gradients):  # the gradient is to be differentiated in its turn
            return gradients @ weight, gradients.T @ x, gradients.sum(0) if for_bias else None, None
        gradients, (rows, depth), columns = gradients.contiguous(), x.shape, weight.shape[0]
        weight_gradient = empty(columns, depth) if for_weight else None
        bias_gradient = empty(columns) if for_bias else None
        parts = parts_for(rows * depth * columns, _GRAIN)
        room_size = products.room_for_gradient(depth, ctx.precision)
        memory, _held = room(parts * room_size)
        spread(
            dense.parameter_gradients(precision=ctx.precision), parts, weight_gradient, bias_gradient,
            gradients, columns, x.contiguous(), rows, depth, memory, room_size,
        )  # fmt: skip
        x_gradient = _product(gradients, weight, None, ctx.precision, transposed=False) if for_x else None
        return x_gradient, weight_gradient, bias_gradient, None
