"""Kernels that sample tokens from logits with temperature, top-k and top-p, and run a whole generation loop."""

import math
from collections.abc import Callable

from rnnkit.kernels.builder import Builder
from rnnkit.kernels.kernel import invoke_at, kernel
from rnnkit.kernels.softmax import exponentiate, largest
from rnnkit.kernels.values import Float, Floats, Int, Ints, Value

_ONE = 0x3F800000  # the bits of 1.0


def _sum_from(weights: Value, size: Value, floor: Value, term: Callable[[Value], Value | float]) -> Value:
    """Sum `term(weight)` over the sampling weights that are at least the positive threshold `floor`."""
    b = weights.builder
    total = b.variable(b.splat(0.0))
    for at, count in b.vectors(size):
        values = b.load(weights + at, count)
        total.add(b.select(values >= floor, term(values), 0.0))
    return b.reduce(total.get())


def _highest_floor(b: Builder, lowest: Value, enough: Callable[[Value], Value]) -> Value:
    """Find the largest threshold from `lowest` to 1 for which `enough` holds, by bisection on the floats' bits."""
    low, high = b.variable(lowest.view("i32")), b.variable(b.value(_ONE + 1).to("i32"))
    with b.repeat(lambda: high.get() - low.get() > 1):
        middle = low.get() + (high.get() - low.get() >> 1)
        holds = enough(middle.view("float"))
        low.set(b.select(holds, middle, low.get()))
        high.set(b.select(holds, high.get(), middle))
    return low.get().view("float")


def _draw(weights: Value, size: Value, top_k: Value, top_p: Value, uniform: Value) -> Value:
    """Sample a token in proportion to weights whose largest is 1. Top-k and top-p use a threshold, not a sort."""
    b = weights.builder

    def mass(floor: Value) -> Value:
        return _sum_from(weights, size, floor, lambda values: values)

    floor = b.variable(1e-30)
    with b.when(top_k < size):
        wanted = top_k.to("float")
        floor.set(_highest_floor(b, floor.get(), lambda at: _sum_from(weights, size, at, lambda _: 1.0) >= wanted))
    with b.when(top_p < 1.0):
        needed = mass(floor.get()) * top_p
        floor.set(_highest_floor(b, floor.get(), lambda at: mass(at) >= needed))

    left, token, chosen = b.variable(mass(floor.get()) * uniform), b.variable(0), b.variable(0)
    with b.repeat(lambda: (token.get() < size) & (left.get() >= 0.0)):
        weight = weights[token.get()]
        kept = weight >= floor.get()
        chosen.set(b.select(kept, token.get(), chosen.get()))
        left.add(b.select(kept, -weight, 0.0))
        token.add(1)
    return chosen.get()


def _weigh(
    weights: Value, logits: Value, size: Value, inverse_temperature: Value, barred: Value, failed: Value
) -> None:
    """Turn logits into unnormalised probabilities at a temperature, the largest being 1. NaN or +inf sets `failed`."""
    b = weights.builder
    b.copy(weights, logits, size)
    with b.when(barred >= 0):
        weights[barred] = -math.inf
    highest = largest(weights, size)
    for at, count in b.vectors(size):
        b.store(weights + at, (b.load(weights + at, count) - highest) * inverse_temperature, count)
    total = exponentiate(weights, weights, size, b.value(0.0))
    with b.when(total.differs(total)):
        failed[0] = 1


@kernel
def choose(
    b: Builder, part: Int, parts: Int, logits: Floats, classes: Int, weights: Floats, tokens: Ints, uniforms: Floats,
    rows: Int, inverse_temperature: Float, top_k: Int, top_p: Float, barred: Int, failed: Ints,
) -> None:  # fmt: skip
    """Sample one token per row of `logits` into `tokens`, with temperature, top-k and top-p, on one thread."""
    for row in b.range(rows):
        _weigh(weights, logits + row * classes, classes, inverse_temperature, barred, failed)
        tokens[row] = _draw(weights, classes, top_k, top_p, uniforms[row])


@kernel
def generate(
    b: Builder, part: Int, parts: Int, calls: Ints, table: Floats, width: Int, inputs: Floats, logits: Floats,
    classes: Int, weights: Floats, tokens: Ints, uniforms: Floats, rows: Int, steps: Int,
    inverse_temperature: Float, top_k: Int, top_p: Float, barred: Int, end: Int, failed: Ints,
) -> None:  # fmt: skip
    """Generate sequences token by token: fill in the -1 entries of `tokens` (steps + 1, rows) until each draws `end`.

    A step copies each token's row of the embedding `table` to `inputs`, runs the network (`calls`, ended by a zero) to
    get `logits` (rows, classes), and samples with one of `uniforms` (steps, rows). The token `barred` is never drawn.
    `barred` and `end` may be -1. `end` and the tokens after it are left as -1.
    `weights` is scratch for a row of logits. The loop runs on one thread, but the calls may use more.
    """
    step, going = b.variable(0), b.variable(1)
    with b.repeat(lambda: (step.get() < steps) & (going.get() > 0)):
        last, drawn = tokens + step.get() * rows, tokens + (step.get() + 1) * rows
        for row in b.range(rows):
            b.copy(inputs + row * width, table + b.max(last[row], 0) * width, width)
        call = b.variable(calls)
        with b.repeat(lambda: call.get()[0].differs(0)):
            invoke_at(call.get()[0], call.get() + 2)
            call.add(call.get()[1] + 2)
        going.set(0)
        for row in b.range(rows):
            with b.when((last[row] >= 0) & (drawn[row] < 0)):
                _weigh(weights, logits + row * classes, classes, inverse_temperature, barred, failed)
                token = _draw(weights, classes, top_k, top_p, uniforms[step.get() * rows + row])
                drawn[row] = b.select(token.equals(end), -1, token)
            going.add((drawn[row] >= 0).to("i64"))
        step.add(1)
