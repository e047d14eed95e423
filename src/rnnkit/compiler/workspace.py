"""Sizes the blocks of sequences and the chunks of steps that a kernel works on, and its scratch memory."""

from typing import Any

from rnnkit.compiler.checkpoints import SEGMENT
from rnnkit.compiler.geometry import FREE, coefficients, concrete
from rnnkit.compiler.stages import Schedule
from rnnkit.kernels.memory import Arena

_BLOCK = 64  # sequences that a thread runs together
_CHUNK = 96  # tokens whose products are done in one call, if they lie on no cycle
_PAGE = 1024  # floats
MAX_CHUNK = 16 * SEGMENT


def chunk_capacity(schedule: Schedule) -> int:
    """Return the most tokens in a chunk. If a state is large, a chunk is one segment of a few sequences."""
    return MAX_CHUNK if schedule.segmented else _CHUNK


def block_size(schedule: Schedule, longest: int) -> int:
    """Choose how many sequences run together, of which the longest has `longest` steps."""
    if not schedule.segmented:
        return _BLOCK
    steps = min(SEGMENT, 1 << max(longest - 1, 0).bit_length())
    # Weights that are read at every step need many rows. Otherwise a small chunk stays in cache from pass to pass.
    return min(MAX_CHUNK // (1 if schedule.recurrent_size else 4) // steps, _BLOCK)


def state_stride(size: int) -> int:
    """Return the distance between two copies of a state, which avoids conflicts in the cache."""
    arena = Arena()
    arena.take(size)
    return arena.stride()


def second_buffer(schedule: Schedule, number: int) -> int:
    """Return the offset of a state's second buffer, or 0 if it needs only one.

    A load waits for a recent store whose address differs by a multiple of a page, so large buffers lie half a page off.
    """
    size = state_stride(schedule.sizes[number])
    return 0 if number in schedule.in_place else size if size < _PAGE else size + (_PAGE // 2 - size) % _PAGE


def _areas(schedule: Schedule) -> dict[tuple[str, int], tuple[int, int | None]]:
    """List the areas of a kernel's workspace, each with its stride and its rows, or None for one for each sequence."""
    sizes, capacity = schedule.sizes, chunk_capacity(schedule)
    areas: dict[tuple[str, int], tuple[int, int | None]] = {
        ("state", number): (state_stride(second_buffer(schedule, number) + size), None)
        for number, size in enumerate(sizes[: schedule.states])
    }
    histories = [
        sum(state_stride(sizes[number] // each.tiles) for number in each.replayed)
        * (SEGMENT + 1 if each.by_sequence else capacity + _BLOCK)
        for each in schedule.passes
    ]
    # One of the sizes may be the larger for a short free axis, and another for a long one.
    fixed, multiple = (max(each) for each in zip((0, 0), *map(coefficients, histories), strict=True))
    areas["history", 0] = fixed + multiple * FREE, 1
    return areas | {
        ("chunk", 0): (schedule.strides["chunk"], capacity),
        ("work", 0): (schedule.strides["work"], None),
    }


def own_areas(schedule: Schedule, block: Any, length: Any) -> tuple[dict[tuple[str, int], tuple[Any, Any]], Any]:
    """Return the start and the stride of each area of a workspace, and its size. These may be a kernel's values."""
    areas, size = {}, 0
    for key, (stride, rows) in _areas(schedule).items():
        areas[key] = size, concrete(stride, length)
        size += areas[key][1] * (rows or block)
    return areas, size


def checkpoint_count(batch: int, total: int) -> int:
    """Return an upper bound on the number of segments in `batch` sequences that have `total` tokens."""
    return total // SEGMENT + batch
