"""Wraps one time step of a recurrent cell with state resets, recurrent dropout and zoneout."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from rnnkit.cells import Cell
from rnnkit.errors import OptionError
from rnnkit.nn.masking import MaskedProducts
from rnnkit.nn.noise import random_mask, scale_of_kept
from rnnkit.nn.torch_cells import Unfused


@dataclass
class MaskedStep:
    """One time step of a cell, with resets, recurrent dropout and zoneout applied.

    It takes, where they apply and in this order, masks for the reset, the recurrent dropout and each state's zoneout.
    """

    cell: Cell
    input_size: int
    reset: bool
    dropout: float
    zoneout: float
    training: bool

    @property
    def _dropping(self) -> bool:
        return self.training and self.dropout > 0

    @property
    def _zoning(self) -> bool:
        return self.training and self.zoneout > 0

    @property
    def per_sequence(self) -> frozenset[int]:
        return frozenset([1 + self.reset] * self._dropping)

    @property
    def input_widths(self) -> tuple[int, ...]:
        """The number of features in the cell's input, then in each reset, dropout and zoneout mask in use."""
        sizes = self.cell.state_sizes
        return self.input_size, *[1] * self.reset, *sizes[:1] * self._dropping, *sizes * self._zoning

    @cached_property
    def _has_fused_cells(self) -> bool:
        return any(isinstance(module, torch.nn.RNNCellBase) for module in self.cell.modules())

    def draw_masks(self, x: Tensor, batch: int) -> list[Tensor]:
        """Draw the masks for recurrent dropout and zoneout."""
        sizes = self.cell.state_sizes
        masks = [random_mask(x, (batch, sizes[0]), self.dropout, scale_of_kept(self.dropout))] if self._dropping else []
        return masks + [random_mask(x, (*x.shape[:-1], size), self.zoneout, 1.0) for size in sizes if self._zoning]

    def __call__(self, x: Any, masks: Sequence[Any], states: Sequence[Any]) -> Sequence[Any]:
        masks = list(masks)
        if self.reset:
            cleared = masks.pop(0) > 0
            states = [state.masked_fill(cleared, 0) for state in states]
        dropping = MaskedProducts(states[0], masks.pop(0)) if self._dropping else nullcontext()
        with dropping, Unfused() if self._has_fused_cells else nullcontext():
            try:
                result = self.cell(x, *states)
            except TypeError as error:
                error.add_note(f"A cell is called as forward(x, *states), here with {len(states)} after x.")
                raise
        new = result if isinstance(result, tuple | list) else (result,)
        shapes, expected = [getattr(each, "shape", None) for each in new], [state.shape for state in states]
        if shapes != expected:
            found = ", ".join("no tensor" if shape is None else str(tuple(shape)) for shape in shapes)
            raise OptionError(
                f"{type(self.cell).__name__}.forward must return a (batch, size) tensor for each of its state_sizes "
                f"{self.cell.state_sizes}, but returned {found}"
            )
        if self._zoning:
            return [torch.where(mask > 0, now, old) for mask, now, old in zip(masks, new, states, strict=True)]
        if self.zoneout:
            return [torch.lerp(now, old, self.zoneout) for now, old in zip(new, states, strict=True)]
        return new
