"""A linear layer that runs on rnnkit's compiled matrix multiplication kernels."""

from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from rnnkit.compiler.engine import autocast_precision
from rnnkit.errors import OptionError
from rnnkit.kernels import dense, packing, products
from rnnkit.kernels.calls import as_buffer, can_use_kernel, launch_parallel, save, saved
from rnnkit.kernels.launch import parts_for
from rnnkit.kernels.memory import empty, workspace
from rnnkit.kernels.precision import Precision
from rnnkit.kernels.target import Target, host
from rnnkit.nn.frozen import PackedModule
from rnnkit.nn.substitutes import Substitute

_MAX_UNPACKED_ROWS = 4  # up to here, packing the weights costs more than it saves
_SMALL = 400_000  # multiplications below which the extra call for packing does not pay
_GRAIN = 1_000_000  # the minimum number of multiplications per thread


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """Compute `x @ weight.T + bias`. Under bfloat16 autocast it multiplies in bfloat16, but returns float32."""
    if not (can_use_kernel(x, weight, bias) and _fit(x, weight, bias)):
        return torch.nn.functional.linear(x, weight, bias)  # which also reports shapes that do not fit
    if x.ndim != 2:
        return linear(x.reshape(-1, x.shape[-1]), weight, bias).view(*x.shape[:-1], -1)
    precision = autocast_precision()
    if torch.is_grad_enabled():
        return _Linear.apply(x, weight, bias, precision)
    return _product(x, weight, bias, precision, transposed=True)


class Linear(torch.nn.Linear, metaclass=Substitute):
    """A drop-in replacement for `torch.nn.Linear` that uses rnnkit's matrix multiplication kernels on the CPU."""

    _original = torch.nn.Linear

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)

    def freeze(self, precision: Literal["float32", "bfloat16"] = "float32") -> FrozenLinear:
        """Return an inference-only copy of this layer for the CPU. Later changes to the weights do not affect it."""
        return FrozenLinear(self.weight, self.bias, precision)


class _Packed(NamedTuple):
    """A linear layer's bias, and its weights rearranged for the matmul kernel of one precision and processor."""

    words: Tensor
    depth: int
    columns: int
    bias: Tensor | None
    precision: Precision
    target: Target


class FrozenLinear(PackedModule):
    """An inference-only linear layer with prepacked weights. A row's result is bitwise independent of its batch."""

    weight: Tensor
    bias: Tensor | None

    def __init__(self, weight: Tensor, bias: Tensor | None, precision: Precision) -> None:
        super().__init__()
        if precision not in ("float32", "bfloat16"):
            raise OptionError(f"precision must be float32 or bfloat16, not {precision!r}")
        if weight.ndim != 2 or (bias is not None and bias.shape != weight.shape[:1]):
            raise OptionError(
                f"expected a matrix and a bias for each of its rows, got weights of {tuple(weight.shape)}"
            )
        self.precision, layer = precision, torch.nn.Module()
        for name, tensor in ("weight", weight), ("bias", bias):
            layer.register_buffer(name, None if tensor is None else as_buffer(tensor).detach().clone())
        self._pack(layer)

    def _pack(self, layer: Any) -> None:
        vars(self).update(_layer=layer, weight=layer.weight, bias=layer.bias)
        own_bias = None if self.bias is None else self.bias.clone()
        self._packed = _packed(self.weight, own_bias, self.precision, 1, transposed=True)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the unpacked weights, since the copy may run on another processor."""
        return type(self), (self.weight, self.bias, self.precision)

    def forward(self, input: Tensor) -> Tensor:
        if not (can_use_kernel(input) and input.numel() and input.shape[1:] == (self._packed.depth,)):
            return torch.nn.functional.linear(input, self.weight, self.bias)
        return _multiplied(input.contiguous(), self._packed)


def _fit(x: Tensor, weight: Tensor, bias: Tensor | None) -> bool:
    if weight.ndim != 2 or x.ndim == 0 or not x.numel() or not weight.numel():
        return False
    return x.shape[-1] == weight.shape[1] and (bias is None or bias.shape == weight.shape[:1])


def _product(x: Tensor, weight: Tensor, bias: Tensor | None, precision: Precision, *, transposed: bool) -> Tensor:
    x, weight, bias = x.contiguous(), weight.contiguous(), bias if bias is None else bias.contiguous()
    (rows, depth), columns = x.shape, weight.shape[0 if transposed else 1]
    parts = _parts(rows, depth, columns)
    small = transposed and rows <= 8 * _MAX_UNPACKED_ROWS and rows * depth * columns <= _SMALL
    if rows <= _MAX_UNPACKED_ROWS or small:
        results, kernel = empty(rows, columns), dense.affine_unpacked(transposed=transposed)
        launch_parallel(kernel, parts, results, x, rows, depth, weight, columns, bias)
        return results
    return _multiplied(x, _packed(weight, bias, precision, parts, transposed=transposed))


def _parts(rows: int, depth: int, columns: int) -> int:
    return parts_for(max(rows, 8) * depth * columns, _GRAIN)


def _packed(weight: Tensor, bias: Tensor | None, precision: Precision, parts: int, *, transposed: bool) -> _Packed:
    depth, columns = reversed(weight.shape) if transposed else weight.shape
    packed = empty(packing.packed_size(depth, columns, precision))
    if transposed:
        launch_parallel(packing.pack_transposed(precision=precision), parts, packed, weight, depth, depth, columns)
    else:
        launch_parallel(packing.pack(precision=precision), parts, packed, weight, columns, None, depth, columns)
    return _Packed(packed, depth, columns, bias, precision, host())


def _multiplied(x: Tensor, packed: _Packed) -> Tensor:
    (words, depth, columns, bias, precision, target), rows = packed, x.shape[0]
    results, parts = empty(rows, columns), _parts(rows, depth, columns)
    workspace_size = products.multiply_workspace_size(depth, precision)
    memory, _held = workspace(parts * workspace_size)
    kernel = dense.affine(target, precision=precision)
    launch_parallel(kernel, parts, results, x, rows, depth, words, columns, bias, memory, workspace_size)
    return results


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, precision: Precision) -> Tensor:
        ctx.precision = precision
        save(ctx, x, weight)
        return _product(x, weight, bias, precision, transposed=True)

    @staticmethod
    def backward(ctx: Any, gradients: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = saved(ctx)
        for_x, for_weight, for_bias, _ = ctx.needs_input_grad
        if torch.is_grad_enabled() or not can_use_kernel(gradients):  # the gradient is to be differentiated in its turn
            return gradients @ weight, gradients.T @ x, gradients.sum(0) if for_bias else None, None
        gradients, x, weight = gradients.contiguous(), as_buffer(x), as_buffer(weight)
        (rows, depth), columns = x.shape, weight.shape[0]
        weight_gradient = empty(columns, depth) if for_weight else None
        bias_gradient = empty(columns) if for_bias else None
        parts = parts_for(rows * depth * columns, _GRAIN)
        workspace_size = products.gradient_workspace_size(depth, ctx.precision)
        memory, _held = workspace(parts * workspace_size)
        launch_parallel(
            dense.parameter_gradients(precision=ctx.precision), parts, weight_gradient, bias_gradient,
            gradients, columns, x, rows, depth, memory, workspace_size,
        )  # fmt: skip
        x_gradient = _product(gradients, weight, None, ctx.precision, transposed=False) if for_x else None
        return x_gradient, weight_gradient, bias_gradient, None
