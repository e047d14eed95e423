"""Wraps one time step of a recurrent cell with state resets, recurrent dropout and zoneout."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rnnkit.cells import Cell
from rnnkit.compiler.plain import Tensors
from rnnkit.compiler.signature import Signature, Spec
from rnnkit.errors import OptionError
from rnnkit.nn.batches import Nesting
from rnnkit.nn.masking import MaskedProducts
from rnnkit.nn.noise import random_mask, scale_of_kept
from rnnkit.nn.torch_cells import Unfused


class Extras(NamedTuple):
    """What a layer's cells are given besides the features and their states."""

    inputs: tuple[Spec, ...] | None = None  # None if the input is a tensor, and not a tuple
    contexts: tuple[Spec, ...] = ()
    context_tree: Nesting | None = None


NO_EXTRAS = Extras()


@dataclass
class MaskedStep:
    """One time step of a cell, with resets, recurrent dropout and zoneout applied.

    Its inputs are the cell's, then any masks for the reset and for each state's zoneout. Its contexts are the cell's,
    then any mask for the recurrent dropout.
    """

    owner: Cell
    input_size: int
    reset: bool
    dropout: float
    zoneout: float
    training: bool
    extras: Extras = NO_EXTRAS

    @property
    def _dropping(self) -> bool:
        return self.training and self.dropout > 0 and len(self.owner.state_shapes[0]) == 1

    @property
    def _zoning(self) -> bool:
        return self.training and self.zoneout > 0

    @property
    def settings(self) -> tuple[Any, ...]:
        return self.input_size, self.reset, self.dropout, self.zoneout, self.training, self.extras

    @property
    def signature(self) -> Signature:
        states = tuple(map(Spec, self.owner.state_shapes))
        inputs = Spec((self.input_size,)), *(self.extras.inputs or ()), *[Spec((1,))] * self.reset
        return Signature(inputs + states * self._zoning, self.extras.contexts + states[:1] * self._dropping, states)

    @cached_property
    def _has_fused_cells(self) -> bool:
        return any(isinstance(module, torch.nn.RNNCellBase) for module in self.owner.modules())

    def draw_masks(self, x: Tensor, batch: int) -> tuple[list[Tensor], list[Tensor]]:
        """Draw the masks for zoneout, which are inputs, and for recurrent dropout, which is a context."""
        if not (self.dropout or self.zoneout):
            return [], []
        shapes, kept = self.owner.state_shapes, scale_of_kept(self.dropout)
        contexts = [random_mask(x, (batch, *shapes[0]), self.dropout, kept)] if self._dropping else []
        return [random_mask(x, (*x.shape[:-1], *each), self.zoneout, 1.0) for each in shapes if self._zoning], contexts

    def __call__(self, inputs: Tensors, contexts: Tensors, states: Tensors) -> tuple[Tensors, Tensors]:
        cell, (more, given, tree) = self.owner, self.extras
        x, masks = inputs[0] if more is None else tuple(inputs[: 1 + len(more)]), list(inputs[1 + len(more or ()) :])
        keywords = {"context": tree.unflatten(contexts[: len(given)])} if tree else {}
        if self.reset:
            states = cleared(states, masks.pop(0))
        dropping = MaskedProducts(states[0], contexts[-1]) if self._dropping else nullcontext()
        with dropping, Unfused() if self._has_fused_cells else nullcontext():
            try:
                result = cell(x, *states, **keywords)
            except TypeError as error:
                error.add_note(f"A cell is called as forward(x, *states), here with {len(states)} after x.")
                raise
        results = _checked(cell, result if isinstance(result, tuple | list) else (result,), states)
        new = results[-len(states) :]
        if self._zoning:
            new = [torch.where(mask > 0, now, old) for mask, now, old in zip(masks, new, states, strict=True)]
        elif self.zoneout:
            new = [torch.lerp(now, old, self.zoneout) for now, old in zip(new, states, strict=True)]
        return (results if cell.own_output_size else new)[:1], new


def cleared(states: Tensors, reset: Tensor) -> list[Tensor]:
    """Set to zero the states of the sequences whose flag in `reset` (batch, 1) is positive."""
    return [state.masked_fill((reset > 0)[(..., *[None] * (state.ndim - 2))], 0) for state in states]


def _checked(cell: Cell, results: Sequence[Any], states: Tensors) -> Tensors:
    output = [(states[0].shape[0], cell.own_output_size)] if cell.own_output_size else []
    shapes = [getattr(each, "shape", None) for each in results]
    if shapes != [*output, *(state.shape for state in states)]:
        found = ", ".join("no tensor" if shape is None else str(tuple(shape)) for shape in shapes)
        first = f"its (batch, {cell.own_output_size}) output and then " * len(output)
        raise OptionError(
            f"{type(cell).__name__}.forward must return {first}a (batch, size) tensor for each of its state_sizes "
            f"{cell.state_sizes}, but returned {found}"
        )
    return results
