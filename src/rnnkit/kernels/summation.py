"""Blocked summation, which keeps a sum over millions of positions as accurate as a short one.

Terms are added to float32 partial sums, where they are cheap. After each block of terms, the partial sums are moved
into float64 totals. The totals take twice as many floats of memory as the partial sums, and start as zeros.
"""

from rnnkit.kernels.values import Value


def flush(partial: Value, totals: Value, size: Value) -> None:
    """Add the partial sums to the totals, and set them to zero."""
    b, totals = partial.builder, totals.pointing_to("double")
    for at, count in b.vectors(size):
        b.store(totals + at, b.load(totals + at, count) + b.load(partial + at, count).to("double"), count)
        b.store(partial + at, b.splat(0.0), count)


def finish(partial: Value, totals: Value, size: Value) -> None:
    """Add the totals to the partial sums, which then hold the result."""
    b, totals = partial.builder, totals.pointing_to("double")
    for at, count in b.vectors(size):
        whole = b.load(totals + at, count) + b.load(partial + at, count).to("double")
        b.store(partial + at, whole.to("float"), count)
