"""Splits a pass over large values into independent tiles, such as attention heads, that each fit the first-level cache.

Every loop is cut along one axis. That is right if each tile reads only what the same tile wrote, in this step or in
the one before. A sum across tiles is allowed if the pass itself does not read it.
"""

import math
from collections.abc import Sequence

from rnnkit.compiler.checkpoints import SEGMENT
from rnnkit.compiler.geometry import Geometry, is_free, replaced
from rnnkit.compiler.stages import LOCAL_AREAS, Access, Loop, Pass, Place, Tile

_LEVEL_1 = 6 * 1024  # floats of states, and of parameters as large as they, that each step uses again
_LEVEL_2 = 128 * 1024  # floats of history, which are written and then read once
_MIN_RUN = 64  # elements that are left of a loop's last axis, so that its vectors stay full

_SAME_LAYOUT = {"next": "state", "following": "history"}


def _key(place: Place) -> Place:
    return place._replace(area=_SAME_LAYOUT.get(place.area, place.area))


def _tile(geometry: Geometry, axis: int, tiles: int) -> Tile | None:
    """Return which elements an access reaches in each tile when `axis` is cut. None if the tiles would not be apart."""
    extent, stride = geometry.shape[axis], geometry.strides[axis]
    if extent % tiles or not stride or min(geometry.strides) < 0:
        return None
    period, first = extent * stride, geometry.narrowed(axis, 0, extent // tiles)
    reach = sum(each % period * (size - 1) for size, each in zip(first.shape, first.strides, strict=True))
    return Tile(period, period // tiles) if first.offset % period + reach < period // tiles else None


def _cuts(loops: Sequence[Loop], axis: int, tiles: int) -> tuple[list[int], dict[Place, Tile]] | None:
    """Follow a cut of the first loop's `axis` to the others. Returns each loop's axis, and the layout of each place."""
    read = {_key(each.place) for loop in loops for each in loop.reads.values()}
    shared = {_key(each.access.place) for loop in loops for each in loop.writes} & read
    axes: dict[int, int] = {}
    layouts: dict[Place, Tile] = {}
    bound = [
        [each for each in loop.accesses if each.place.area in LOCAL_AREAS or each.place in shared] for loop in loops
    ]
    while len(axes) < len(loops):
        linked = (at for at in range(len(loops)) if any(_key(each.place) in layouts for each in bound[at]))
        if (at := next((at for at in linked if at not in axes), None) if axes else 0) is None:
            return None
        for candidate in range(len(loops[at].shape)) if axes else [axis]:
            found = [(_key(each.place), _tile(each.geometry, candidate, tiles)) for each in bound[at]]
            extended = {place: tile for place, tile in found if tile} | layouts
            if found and all(extended.get(place) == tile and tile for place, tile in found):
                axes[at], layouts = candidate, extended
                break
        else:
            return None
    return [axes[at] for at in range(len(loops))], layouts


def _wanted_tiles(work: Pass, loops: Sequence[Loop], sizes: Sequence[int]) -> int:
    """Return the number of tiles with which a pass would fit the caches."""
    shared = {
        each.place: each.geometry
        for loop in loops
        for each in loop.accesses
        if each.place.area in ("parameter", "sums")
    }
    reused = sum(sizes[number] for number in work.states) + sum(
        each.picked(each.by_stride).size for each in shared.values()
    )
    return math.ceil(max(reused / _LEVEL_1, SEGMENT * sum(sizes[number] for number in work.replayed) / _LEVEL_2))


def _counts(extent: int, is_last: bool, wanted: int) -> list[int]:
    """List the numbers of tiles that an axis allows, up to the first that is at least `wanted`."""
    counts = [n for n in range(2, extent + 1) if extent % n == 0 and not (is_last and extent // n % _MIN_RUN)]
    return [n for n in counts if n < wanted] + [n for n in counts if n >= wanted][:1]


def _in_tile(access: Access, axis: int, tiles: int, layouts: dict[Place, Tile], sizes: Sequence[int]) -> Access:
    place, geometry, _ = access
    length = geometry.shape[axis] // tiles
    if place.area not in LOCAL_AREAS:
        return Access(place, geometry.narrowed(axis, 0, length), geometry.strides[axis] * length)
    period, run = layouts[_key(place)]
    offset, *strides = (each // period * run + each % period for each in (geometry.offset, *geometry.strides))
    per_tile = sizes[place.number] // tiles if place.area in ("state", "next") else 0  # the rest is reused by each tile
    return Access(place, Geometry(replaced(geometry.shape, axis, length), tuple(strides), offset), per_tile)


def split_into_tiles(work: Pass, sizes: Sequence[int]) -> None:
    """Split a pass into tiles if its states, whose `sizes` are given by number, would not fit the cache."""
    stages = [*work.replay, *work.stages]
    loops = sorted((each for each in stages if isinstance(each, Loop)), key=lambda each: -math.prod(each.shape))
    if not work.by_sequence or len(loops) < len(stages) or is_free(math.prod(shape := loops[0].shape)):
        return
    if any(is_free(sizes[number]) for number in (*work.states, *work.replayed)):
        return
    wanted = _wanted_tiles(work, loops, sizes)
    options = [(n, axis) for axis, extent in enumerate(shape) for n in _counts(extent, axis == len(shape) - 1, wanted)]
    for tiles, axis in sorted(options, key=lambda each: (-min(each[0], wanted), each[1])) if wanted > 1 else ():
        if not (found := _cuts(loops, axis, tiles)):
            continue
        axes, layouts = found
        states = {place[:2]: tile for place, tile in layouts.items() if place.area in ("state", "history")}
        if any(sizes[number] % tile.period for (_, number), tile in states.items()):
            continue
        for loop, cut in zip(loops, axes, strict=True):
            loop.reads = {value: _in_tile(each, cut, tiles, layouts, sizes) for value, each in loop.reads.items()}
            loop.writes = [
                each._replace(access=_in_tile(each.access, cut, tiles, layouts, sizes)) for each in loop.writes
            ]
            loop.shape = replaced(loop.shape, cut, loop.shape[cut] // tiles)
        work.tiles, work.layouts = tiles, states
        return
