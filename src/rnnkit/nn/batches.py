"""Validates the batches that recurrent layers accept (padded, PackedSequence or Ragged) before kernels read them."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence
from torch.utils._pytree import TreeSpec, tree_flatten_with_path

from rnnkit.compiler import layout as layouts
from rnnkit.compiler.layout import Layout
from rnnkit.errors import OptionError
from rnnkit.nn.ragged import Lengths, Ragged, checked_lengths, integers


def _packed(x: PackedSequence) -> Layout:
    sizes = integers(x.batch_sizes, "batch_sizes")
    if not sizes or sizes[-1] < 1 or sizes != sorted(sizes, reverse=True) or sum(sizes) != x.data.shape[0]:
        raise OptionError("the PackedSequence's batch_sizes do not describe its data")
    ranks = [*range(sizes[0])]
    order = ranks if x.sorted_indices is None else integers(x.sorted_indices, "sorted_indices")
    if sorted(order) != ranks:
        raise OptionError("the PackedSequence's sorted_indices are not an order of its sequences")
    return layouts.packed(sizes, order)


def _has_axes(x: Tensor, leading: int, features: int | None) -> bool:
    return x.dim() >= leading if features is None else x.dim() == leading + 1 and x.shape[leading] == features


def read_batch[Batch: (Tensor, PackedSequence, Ragged)](
    x: Batch, lengths: Lengths | None, batch_first: bool, features: int | None
) -> tuple[Tensor, Layout]:
    """Validate a batch of sequences. Return its data tensor, and the layout that locates each time step in it.

    If `features` is None, each position may have any shape.
    """
    wanted = "..." if features is None else features
    if isinstance(x, PackedSequence | Ragged):
        if lengths is not None:
            raise OptionError(f"a {type(x).__name__} has its own lengths; lengths= is for padded input")
        if not _has_axes(x.data, 1, features):
            raise OptionError(f"expected data of shape (positions, {wanted}), not {tuple(x.data.shape)}")
        return x.data, _packed(x) if isinstance(x, PackedSequence) else layouts.end_to_end(checked_lengths(x))
    if not isinstance(x, Tensor) or not _has_axes(x, 2, features):
        axes = "batch, time" if batch_first else "time, batch"
        found = tuple(x.shape) if isinstance(x, Tensor) else type(x).__name__
        raise OptionError(f"expected a tensor of shape ({axes}, {wanted}), not {found}")
    steps, batch = x.shape[batch_first], x.shape[not batch_first]
    if lengths is None:
        return x, layouts.rectangular(steps, batch, batch_first)
    lengths = integers(lengths, "lengths")
    if len(lengths) != batch:
        raise OptionError(f"there are {len(lengths)} lengths for a batch of {batch}")
    if lengths and (min(lengths) < 0 or max(lengths) > steps):
        raise OptionError(f"lengths must lie between 0 and {steps}, but run from {min(lengths)} to {max(lengths)}")
    return x, layouts.padded(steps, lengths, batch_first)


def read_batches(
    batches: Sequence[Any], lengths: Lengths | None, batch_first: bool, features: int | None = None
) -> tuple[list[Tensor], Layout]:
    """Validate several batches of the same sequences. `features` applies to the first."""
    if not batches:
        raise OptionError("expected at least one input, since the inputs give the number of steps")
    x, layout = read_batch(batches[0], lengths, batch_first, features)
    tensors, leading = [x], 2 if isinstance(batches[0], Tensor) else 1
    for each in batches[1:]:
        data, own = read_batch(each, lengths, batch_first, None)
        if isinstance(each, Tensor) != (leading == 2) or own.table != layout.table:
            shapes = tuple(x.shape[:leading]), tuple(data.shape[:leading])
            raise OptionError(f"all inputs must hold the same sequences in the same form, but have positions {shapes}")
        tensors.append(data)
    return tensors, layout


class Nesting(NamedTuple):
    """The structure of a tuple or dict of tensors, in which some may be None."""

    tree: TreeSpec
    present: tuple[bool, ...]

    def unflatten(self, tensors: Iterable[Any]) -> Any:
        remaining = iter(tensors)
        return self.tree.unflatten([next(remaining) if each else None for each in self.present])


def named_leaves(value: Any) -> tuple[list[tuple[Any, Any]], Nesting]:
    """List what a tuple or dict holds other than None, each after its path, and return its structure too."""
    pairs, tree = tree_flatten_with_path(value)
    return [pair for pair in pairs if pair[1] is not None], Nesting(tree, tuple(each is not None for _, each in pairs))


def per_sequence(tensor: object, batch: int, name: str) -> Tensor:
    """Validate a tensor that must have a row for each sequence."""
    if not isinstance(tensor, Tensor) or tensor.shape[:1] != (batch,):
        found = tuple(tensor.shape) if isinstance(tensor, Tensor) else type(tensor).__name__
        raise OptionError(
            f"expected {name} to be a tensor of shape ({batch}, ...), a row for each sequence, not {found}"
        )
    return as_float32(tensor)


def like[Batch: (Tensor, PackedSequence, Ragged)](x: Batch, data: Tensor) -> Batch:
    """Wrap `data` in the same kind of batch as `x` (Tensor, PackedSequence or Ragged), with the same lengths."""
    return x._replace(data=data) if isinstance(x, PackedSequence | Ragged) else data


def reset_flags(reset: Any, x: Tensor) -> Tensor:
    """Validate the flags that mark where episodes start, of which there is one for each position of `x`."""
    try:
        marks = torch.as_tensor(reset.data if isinstance(reset, PackedSequence | Ragged) else reset, device=x.device)
    except (TypeError, ValueError, RuntimeError) as error:
        raise OptionError(f"expected reset to be booleans of shape {tuple(x.shape[:-1])} ({error})") from error
    if marks.shape != x.shape[:-1]:
        raise OptionError(f"expected reset of shape {tuple(x.shape[:-1])}, not {tuple(marks.shape)}")
    return marks != 0


def reset_masks(reset: Tensor | PackedSequence | Ragged, x: Tensor, layout: Layout, directions: int) -> list[Tensor]:
    """Convert episode-start flags to a mask per RNN direction, which is 1 where the state is zeroed before the step.

    A flag marks the first step of an episode, so the backward direction's mask is shifted one step earlier.
    """
    masks = [reset_flags(reset, x).to(x.dtype).flatten()]
    if directions == 2:
        here, following = (torch.tensor(rows, device=x.device) for rows in layout.neighbours())
        masks.append(torch.zeros_like(masks[0]).index_copy(0, here, masks[0][following]))
    return [mask.view(*x.shape[:-1], 1).contiguous() for mask in masks]


def as_float32(x: Tensor) -> Tensor:
    """Convert a half-precision tensor to float32 if CPU autocast is on. Return any other tensor unchanged."""
    lowered = x.dtype in (torch.bfloat16, torch.float16) and x.is_cpu and torch.is_autocast_enabled("cpu")
    return x.float() if lowered else x
