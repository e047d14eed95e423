"""The kernel that extends a beam search by one token, finding the top continuations without a softmax or a sort."""

import math

from rnnkit.kernels import maths
from rnnkit.kernels.builder import Builder
from rnnkit.kernels.kernel import kernel
from rnnkit.kernels.pooling import sequences
from rnnkit.kernels.softmax import exponentiate, largest
from rnnkit.kernels.values import Floats, Int, Ints, Value


def _insert(best: Value, choices: Value, last: Value, score: Value, choice: Value) -> None:
    """Insert a candidate into a top-k list sorted by score, dropping the last entry. Ties keep their order."""
    b = best.builder
    with b.when(score > best[last]):
        place = b.variable(last)
        with b.repeat(lambda: (place.get() > 0) & (score > best[b.max(place.get() - 1, 0)])):
            best[place.get()], choices[place.get()] = best[place.get() - 1], choices[place.get() - 1]
            place.add(-1)
        best[place.get()], choices[place.get()] = score, choice


@kernel
def continuations(
    b: Builder, part: Int, parts: Int, best: Floats, choices: Ints, width: Int, logits: Floats, rows: Int,
    classes: Int, log_probs: Floats, counts: Ints, wanted: Ints, closing: Ints, batch: Int, end: Int, barred: Int,
) -> None:  # fmt: skip
    """Select each item's `wanted` best one-token extensions of its `counts` beam hypotheses, one per row of `logits`.

    `best` (batch, width) starts at -inf and receives their log probabilities; `choices` receives row x classes + token.
    The token `barred` is never chosen, and only `end` where an item is `closing`.
    """
    for item, first, count in sequences(counts, batch, rows, part, parts):
        scores, picks, last = best + item * width, choices + item * width, wanted[item] - 1
        for row in b.range(first, first + count):
            own = logits + row * classes
            highest = largest(own, classes)
            base = log_probs[row] - highest - maths.log(exponentiate(None, own, classes, highest))
            for must_end in b.either(closing[item] > 0):
                if must_end:
                    _insert(scores, picks, last, own[end] + base, row * classes + end)
                    continue
                for at, lanes in b.vectors(classes):
                    ahead = b.load(own + at, lanes, fill=-math.inf) + base > scores[last]
                    with b.when(ahead.view(f"i{b.lanes}", 1).differs(0)):
                        for token in b.range(at, b.min(at + b.lanes, classes)):
                            with b.when(token.differs(barred)):
                                _insert(scores, picks, last, own[token] + base, row * classes + token)
