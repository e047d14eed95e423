"""Two-level summation, which keeps a sum of millions of terms as accurate as a short one.

Terms are added to float32 partial sums, where they are cheap. After each block of terms, the partial sums are moved
into float64 totals. The totals take twice as many floats of memory as the partial sums, and start as zeros.
"""

from rnnkit.kernels.values import Value


def flush(partial: Value, totals: Value, size: Value) -> None:
    """Add `size` float32 partial sums to their float64 running totals, and reset the partial sums to zero."""
    b, totals = partial.builder, totals.pointing_to("double")
    for at, count in b.vectors(size):
        b.store(totals + at, b.load(totals + at, count) + b.load(partial + at, count).to("double"), count)
        b.store(partial + at, b.splat(0.0), count)


def finish(partial: Value, totals: Value, size: Value) -> None:
    """End a long summation: add the float64 totals to the float32 partial sums, which then hold the result."""
    b, totals = partial.builder, totals.pointing_to("double")
    for at, count in b.vectors(size):
        whole = b.load(totals + at, count) + b.load(partial + at, count).to("double")
        b.store(partial + at, whole.to("float"), count)
