"""Kernels for softmax cross-entropy and its gradient, over the rows of a contiguous matrix of logits."""

import math

from rnnkit.kernels import maths
from rnnkit.kernels.bags import outside
from rnnkit.kernels.builder import Builder
from rnnkit.kernels.kernel import kernel
from rnnkit.kernels.values import Float, Floats, Int, Ints, Value

LOWEST = -3.4e38  # stands for the maximum of scores that are all -inf, so that subtracting it gives no NaN


def largest(values: Value, size: Value) -> Value:
    """Compute the maximum of `size` floats, ignoring NaN. It is finite even if all of them are -inf."""
    b = values.builder
    highest = b.variable(b.splat(LOWEST))
    for at, count in b.vectors(size):
        highest.set(b.max(highest.get(), b.load(values + at, count, fill=-math.inf)))
    return b.reduce(highest.get(), b.max)


def exponentiate(results: Value | None, values: Value, size: Value, shift: Value) -> Value:
    """Compute the sum of exp(values - shift), and store the terms in `results` unless that is None."""
    b = values.builder
    total = b.variable(b.splat(0.0))
    for at, count in b.vectors(size):
        terms = maths.exp(b.load(values + at, count, fill=-math.inf) - shift)
        total.add(terms)
        if results is not None:
            b.store(results + at, terms, count)
    return b.reduce(total.get())


@kernel
def losses(
    b: Builder, part: Int, parts: Int, results: Floats, normalisers: Floats,
    logits: Floats, rows: Int, classes: Int, targets: Ints, smoothing: Float, failed: Ints,
) -> None:  # fmt: skip
    """Compute the softmax cross-entropy of each row of `logits`. A target out of range sets `failed`.

    `normalisers` receives each row's maximum and its sum of exp(logit - maximum).
    """
    for row in b.range(*b.share(rows, part, parts)):
        scores, target = logits + row * classes, targets[row]
        shift = normalisers[2 * row] = largest(scores, classes)
        total = normalisers[2 * row + 1] = exponentiate(None, scores, classes, shift)
        for invalid in b.either(outside(target, classes)):
            if invalid:
                failed[0] = 1
            else:
                results[row] = maths.log(total) + (shift - scores[target])
                with b.when(smoothing > 0.0):
                    sums = b.variable(b.splat(0.0))
                    for at, count in b.vectors(classes):
                        sums.add(b.load(scores + at, count))
                    mean = b.reduce(sums.get()) / classes.to("float")
                    results[row] = results[row] + smoothing * (scores[target] - mean)


@kernel
def gradients(
    b: Builder, part: Int, parts: Int, results: Floats, normalisers: Floats,
    logits: Floats, rows: Int, classes: Int, targets: Ints, smoothing: Float, factors: Floats,
) -> None:  # fmt: skip
    """Compute cross-entropy's gradient: softmax(logits) minus the smoothed one-hot target, times each row's factor."""
    for row in b.range(*b.share(rows, part, parts)):
        scores, result, factor = logits + row * classes, results + row * classes, factors[row]
        shift, scale, target = normalisers[2 * row], factor / normalisers[2 * row + 1], targets[row]
        even = factor * smoothing / classes.to("float")
        for at, count in b.vectors(classes):
            chosen = b.select(b.iota().equals((target - at).to("i32")), factor * (1.0 - smoothing) + even, even)
            b.store(result + at, maths.exp(b.load(scores + at, count) - shift) * scale - chosen, count)
