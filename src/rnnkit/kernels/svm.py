"""Kernels of dual coordinate descent for linear models (Hsieh et al. 2008), for all outputs at once.

The inputs are a product of two sparse matrices, items by terms and terms by features. Each is given as the offsets of
its rows (one more than there are rows), its column indices and its values.
"""

from collections.abc import Iterator

from rnnkit.kernels.bags import add_row
from rnnkit.kernels.builder import Builder
from rnnkit.kernels.kernel import kernel
from rnnkit.kernels.values import Floats, Int, Ints, Value

type _Matrix = tuple[Value, Value, Value]


def _features(item: Value, items: _Matrix, terms: _Matrix) -> Iterator[tuple[Value, Value]]:
    """Emit a loop that yields (feature, value) for an item. A feature that several terms share comes several times."""
    b = item.builder
    for outer in b.range(items[0][item], items[0][item + 1]):
        term, factor = items[1][outer], items[2][outer]
        for inner in b.range(terms[0][term], terms[0][term + 1]):
            yield terms[1][inner], terms[2][inner] * factor


@kernel
def squared_norms(
    b: Builder, part: Int, parts: Int, norms: Floats, count: Int, zeros: Floats,
    item_starts: Ints, item_terms: Ints, item_values: Floats, term_starts: Ints, term_features: Ints, values: Floats,
) -> None:  # fmt: skip
    """Compute each item's squared length, on one thread. `zeros` has a 0 for each feature, before and after."""
    matrices = (item_starts, item_terms, item_values), (term_starts, term_features, values)
    for item in b.range(count):
        for feature, value in _features(item, *matrices):
            zeros[feature] = zeros[feature] + value
        total = b.variable(0.0)
        for feature, _ in _features(item, *matrices):
            total.add(zeros[feature] * zeros[feature])
            zeros[feature] = b.value(0.0)
        norms[item] = total.get()


@kernel
def descend(
    b: Builder, part: Int, parts: Int, gain: Floats, weights: Floats, duals: Floats, width: Int, change: Floats,
    order: Ints, count: Int, norms: Floats, targets: Floats, slack: Floats,
    item_starts: Ints, item_terms: Ints, item_values: Floats, term_starts: Ints, term_features: Ints, values: Floats,
    *, hinge: bool,
) -> None:  # fmt: skip
    """Optimise the dual variables of each item in `order` in turn, on one thread, and keep `weights` in step.

    `slack` (2, width) is 1 / (2 cost) for targets up to 0, and for those above. `change` is scratch of `width` values.
    `gain` starts as zeros, and gets the rise of the dual objective at each position of `order`.
    """
    matrices = (item_starts, item_terms, item_values), (term_starts, term_features, values)
    for position in b.range(count):
        item = order[position]
        b.copy(change, None, width)
        for feature, value in _features(item, *matrices):
            add_row(change, weights + feature * width, value, width)
        rise = b.variable(b.splat(b.value(0.0)))
        for at, lanes in b.vectors(width):
            target, old = b.load(targets + item * width + at, lanes), b.load(duals + item * width + at, lanes)
            ridge = b.select(target > 0, b.load(slack + width + at, lanes), b.load(slack + at, lanes, fill=1))
            curvature = ridge + norms[item]
            new = old + (target - b.load(change + at, lanes) - ridge * old) / curvature
            if hinge:
                new = b.select(new * target > 0, new, 0.0)
            b.store(duals + item * width + at, new, lanes)
            b.store(change + at, new - old, lanes)
            rise.add((new - old) * (new - old) * curvature * 0.5)
        total = b.reduce(rise.get())
        with b.when(total > 0):
            gain[position] = total
            for feature, value in _features(item, *matrices):
                add_row(weights + feature * width, change, value, width)
