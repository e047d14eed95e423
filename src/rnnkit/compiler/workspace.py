"""Sizes the blocks of sequences and the chunks of steps that a kernel works on, and its scratch memory."""

from rnnkit.compiler.checkpoints import SEGMENT
from rnnkit.compiler.geometry import FREE, coefficients, concrete
from rnnkit.compiler.stages import Schedule
from rnnkit.kernels.memory import Arena

_BLOCK = 64  # sequences that a thread runs together
_CHUNK = 96  # tokens whose products are done in one call, if they lie on no cycle
_PAGE = 1024  # floats
_SEGMENTED_CHUNK = 16 * SEGMENT


def chunk_capacity(schedule: Schedule) -> int:
    """Return the most tokens in a chunk. If a state is large, a chunk is one segment of a few sequences."""
    return _SEGMENTED_CHUNK if schedule.segmented else _CHUNK


def block_size(schedule: Schedule, longest: int) -> int:
    """Choose how many sequences run together, of which the longest has `longest` steps."""
    if not schedule.segmented:
        return _BLOCK
    steps = min(SEGMENT, 1 << max(longest - 1, 0).bit_length())
    # Weights that are read at every step need many rows. Otherwise a small chunk stays in cache from pass to pass.
    return min(_SEGMENTED_CHUNK // (1 if schedule.recurrent_size else 4) // steps, _BLOCK)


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


def own_areas(schedule: Schedule) -> dict[tuple[str, int], tuple[int, int, int]]:
    """List the areas of a kernel's workspace, each with its stride, its fixed rows, and its rows for each sequence."""
    sizes, capacity = schedule.sizes, chunk_capacity(schedule)
    areas = {
        ("state", number): (state_stride(second_buffer(schedule, number) + size), 0, 1)
        for number, size in enumerate(sizes[: schedule.states])
    }
    histories = [
        sum(state_stride(sizes[number] // each.tiles) for number in each.replayed)
        * (SEGMENT + 1 if each.by_sequence else capacity + _BLOCK)
        for each in schedule.passes
    ]
    # One of the sizes may be the larger for a short free axis, and another for a long one.
    fixed, multiple = (max(each) for each in zip((0, 0), *map(coefficients, histories), strict=True))
    areas["history", 0] = fixed + multiple * FREE, 1, 0
    return areas | {
        ("chunk", 0): (schedule.strides["chunk"], capacity, 0),
        ("work", 0): (schedule.strides["work"], 0, 1),
    }


def workspace_size(schedule: Schedule, block: int, length: int) -> int:
    return sum(concrete(stride, length) * (rows + block * each) for stride, rows, each in own_areas(schedule).values())


def checkpoint_count(batch: int, total: int) -> int:
    """Return an upper bound on the number of segments in `batch` sequences that have `total` tokens."""
    return total // SEGMENT + batch
