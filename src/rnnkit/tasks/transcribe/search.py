"""CTC prefix beam search (Hannun, Maas, Jurafsky and Ng 2014), a frame at a time."""

import math
from collections.abc import Iterable, Sequence
from heapq import heappushpop, heapreplace
from typing import Any, NamedTuple, Protocol

import numpy as np

from rnnkit.batch import Array, cut

BLANK = ""

Frame = list[tuple[str, float]]
"""The symbols worth trying in a frame, likeliest first, each with its probability as a share of the first's."""

_NEGLIGIBLE = math.exp(-12)  # beside the best. No guide can bring back what the sound makes this unlikely
_LARGEST_EXPONENT = 200
_CLEARLY = 1.001  # more by this factor, so that rounding does not decide between frames that tie
_SETTLE_EVERY, _SETTLE_AFTER = 25, 75  # frames


class Scorer(Protocol):
    """A model of text. A state stands for the text so far, and a score is a log probability."""

    @property
    def start(self) -> Any: ...

    def after(self, state: Any, symbol: str) -> tuple[Any, float]:
        """The next state, and the symbol's score."""

    def ending(self, state: Any) -> float:
        """The score of stopping here."""


class ShallowFusion(NamedTuple):
    """A text's log probability gains `weight` times: its guide's score, plus `insertion_bonus` for each symbol.

    With the mean cost of a symbol as the refund, the guide does not favour dropping symbols.
    """

    scorer: Scorer
    weight: float
    insertion_bonus: float


class Spelled(NamedTuple):
    text: str
    frames: list[int]
    """Where each symbol was heard."""


class _Prefix:
    """A text as its last symbol and the prefix before it. `factor` is what the guide makes of that symbol."""

    __slots__ = ("children", "depth", "factor", "frame", "parent", "peak", "state", "symbol")

    def __init__(self, parent: _Prefix | None, symbol: str, state: Any, factor: float) -> None:
        self.parent, self.symbol, self.state, self.factor = parent, symbol, state, factor
        self.depth: int = parent.depth + 1 if parent else 0
        self.children: dict[str, _Prefix] = {}
        self.frame, self.peak = 0, 0.0


def shortlists(alphabet: Sequence[str], choices: Array, log_probs: Array, beam: int) -> list[Frame]:
    """From each frame's likeliest symbols, in order. A beam of 1 leaves only the best path."""
    shares = np.exp(log_probs[:, :beam] - log_probs[:, :1])
    kept = shares > _NEGLIGIBLE
    symbols = map(alphabet.__getitem__, choices[:, :beam][kept].tolist())
    return cut(list(zip(symbols, shares[kept].tolist(), strict=True)), kept.sum(1))


class Search:
    """Keeps the `beam` likeliest prefixes, each with the summed probability of all its alignments.

    What the best prefix said a while ago is settled, and rivals that differ there are dropped. That frees the beam
    for new doubts in a long recording, and lets a stream be printed as it goes.
    """

    def __init__(self, beam: int, fusion: ShallowFusion | None = None) -> None:
        self._width, self._fusion = beam, fusion
        empty = _Prefix(None, BLANK, fusion.scorer.start if fusion else None, 1.0)
        # For each prefix, best first: the probability of the alignments that end in a blank, and of the others.
        self._beam = {empty: [1.0, 0.0]}
        self._largest_factor = _exp(fusion.weight * fusion.insertion_bonus) if fusion else 1.0
        self._time = 0
        self.settled: list[str] = []
        self._settled_frames: list[int] = []

    def feed(self, frames: Iterable[Frame]) -> None:
        for frame in frames:
            if len(frame) == 1 and frame[0][0] == BLANK:
                for masses in self._beam.values():
                    masses[:] = masses[0] + masses[1], 0.0
            elif frame:
                self._keep_best(self._extended(frame))
            self._time += 1
            if not self._time % _SETTLE_EVERY and self._time > _SETTLE_AFTER:
                self._settle()

    def ranked(self) -> list[tuple[Spelled, float]]:
        """The texts in the beam, were the recording to end now, best first, each with its share of the probability."""
        final = self._final()
        return [(self._spelled(each), final[each] / sum(final.values())) for each in _best_first(final)]

    def best(self) -> Spelled:
        return self._spelled(_best_first(self._final())[0])

    def _extended(self, frame: Frame) -> dict[_Prefix, list[float]]:
        new = {prefix: [0.0, 0.0] for prefix in self._beam}
        bars = [0.0] * self._width  # a heap of the largest masses so far: a newcomer has to beat its smallest
        for prefix, (closed, sounding) in self._beam.items():
            total, own = closed + sounding, new[prefix]
            for symbol, share in frame:
                mass = total * share
                if mass < _NEGLIGIBLE:
                    break
                if symbol == BLANK:
                    own[0] += mass
                    continue
                if symbol == prefix.symbol:  # it is said twice only if a blank lies between
                    own[1] += sounding * share
                    mass = closed * share
                if (child := prefix.children.get(symbol)) is None:
                    if mass * self._largest_factor <= bars[0]:
                        continue
                    child = self._child(prefix, symbol)
                mass *= child.factor
                if mass > child.peak * _CLEARLY:
                    child.peak, child.frame = mass, self._time
                if child in new:
                    new[child][1] += mass
                elif mass > bars[0]:
                    new[child] = [0.0, mass]
                    heapreplace(bars, mass)
            heappushpop(bars, own[0] + own[1])
        return new

    def _child(self, prefix: _Prefix, symbol: str) -> _Prefix:
        state, factor = None, 1.0
        if self._fusion:
            state, score = self._fusion.scorer.after(prefix.state, symbol)
            factor = _exp(self._fusion.weight * (score + self._fusion.insertion_bonus))
        child = prefix.children[symbol] = _Prefix(prefix, symbol, state, factor)
        return child

    def _keep_best(self, new: dict[_Prefix, list[float]]) -> None:
        totals = {prefix: closed + sounding for prefix, (closed, sounding) in new.items()}
        order = _best_first(totals)
        best = totals[order[0]]
        kept = [prefix for prefix in order[: self._width] if totals[prefix] > best * _NEGLIGIBLE]
        self._beam = {prefix: [new[prefix][0] / best, new[prefix][1] / best] for prefix in kept}

    def _settle(self) -> None:
        anchor = next(iter(self._beam))
        while anchor.parent and anchor.frame > self._time - _SETTLE_AFTER:
            anchor = anchor.parent
        self._beam = {prefix: masses for prefix, masses in self._beam.items() if _descends(prefix, anchor)}
        for prefix in _path(anchor):
            self.settled.append(prefix.symbol)
            self._settled_frames.append(prefix.frame)
        anchor.parent = None  # all that does not descend from it can now be freed

    def _final(self) -> dict[_Prefix, float]:
        fusion = self._fusion
        return {
            prefix: sum(masses) * (_exp(fusion.weight * fusion.scorer.ending(prefix.state)) if fusion else 1)
            for prefix, masses in self._beam.items()
        }

    def _spelled(self, prefix: _Prefix) -> Spelled:
        path = _path(prefix)
        text = "".join(self.settled) + "".join([each.symbol for each in path])
        return Spelled(text, self._settled_frames + [each.frame for each in path])


def _exp(exponent: float) -> float:
    return math.exp(min(max(exponent, -_LARGEST_EXPONENT), _LARGEST_EXPONENT))


def _best_first(totals: dict[_Prefix, float]) -> list[_Prefix]:
    return sorted(totals, key=totals.__getitem__, reverse=True)


def _descends(prefix: _Prefix, ancestor: _Prefix) -> bool:
    while prefix.parent and prefix.depth > ancestor.depth:
        prefix = prefix.parent
    return prefix is ancestor


def _path(prefix: _Prefix) -> list[_Prefix]:
    """The prefixes from the last that is settled, which is left out, to this one."""
    path = []
    while prefix.parent:
        path.append(prefix)
        prefix = prefix.parent
    return path[::-1]
