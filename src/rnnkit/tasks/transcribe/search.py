"""CTC prefix beam search (Hannun, Maas, Jurafsky and Ng 2014), one frame at a time.

A frame here is one CTC output distribution, which the head calls a slot. A symbol is a character or a subword.
"""

import math
from collections.abc import Iterable, Sequence
from heapq import heappushpop, heapreplace
from typing import Any, NamedTuple, Protocol, Self

import numpy as np

from rnnkit.batch import Array, cut

BLANK = ""

Frame = list[tuple[str, float]]
"""The candidate (symbol, probability relative to the best) pairs of one CTC output frame, best first."""

_PRUNE_RATIO = math.exp(-12)  # relative to the best; the language model cannot recover anything less likely
_MAX_EXPONENT = 200
_TIE_MARGIN = 1.001  # a later frame must win by this factor, so that rounding does not decide a symbol's time
_COMMIT_INTERVAL, _COMMIT_DELAY = 0.5, 1.5  # in seconds


class Scorer(Protocol):
    """An incremental language model. A state represents the text so far, and a score is a log probability."""

    @property
    def start(self) -> Any: ...

    def advance(self, state: Any, symbol: str) -> tuple[Any, float]:
        """Append `symbol` to the text that `state` stands for, and return the new state and its log probability."""

    def end_score(self, state: Any) -> float:
        """Return the log probability that the text ends in this state."""


class ShallowFusion(NamedTuple):
    """Adds `weight` * (language model score + `insertion_bonus` * length) to a hypothesis's log probability.

    If the bonus is the language model's mean cost per symbol, fusion does not favour shorter texts.
    """

    scorer: Scorer
    weight: float
    insertion_bonus: float
    prefix: str = ""
    """What the network writes before every text, and the language model is not shown."""


class Hypothesis(NamedTuple):
    text: str
    frames: list[int]
    """For each character of `text`, the index of the CTC output frame that emitted it."""
    log_prob: float
    """The log probability of `text` without any language model, summed over the alignments that the beam kept."""


class _Prefix:
    """A node in the trie of prefixes: the last symbol, and the prefix before it.

    `factor` is what shallow fusion multiplies that symbol's probability by, and `state` is the scorer's state.
    `frame` is where the symbol was most probable so far, and `peak` is that probability.
    """

    __slots__ = ("children", "depth", "factor", "frame", "parent", "peak", "state", "symbol")

    def __init__(self, parent: _Prefix | None, symbol: str, state: Any, factor: float) -> None:
        self.parent, self.symbol, self.state, self.factor = parent, symbol, state, factor
        self.depth: int = parent.depth + 1 if parent else 0
        self.children: dict[str, _Prefix] = {}
        self.frame, self.peak = 0, 0.0


def prune_symbols(alphabet: Sequence[str], choices: Array, log_probs: Array, beam: int) -> list[Frame]:
    """Keep up to `beam` symbols per frame, without the negligible ones. A beam of 1 gives greedy decoding.

    `choices` (frames, k) indexes the alphabet, most probable first, and `log_probs` has the matching scores.
    """
    ratios = np.exp(log_probs[:, :beam] - log_probs[:, :1])
    kept = ratios > _PRUNE_RATIO
    symbols = map(alphabet.__getitem__, choices[:, :beam][kept].tolist())
    return cut(list(zip(symbols, ratios[kept].tolist(), strict=True)), kept.sum(1))


class PrefixBeamSearch:
    """CTC prefix beam search: keeps the `beam` most probable prefixes, each summed over all its alignments.

    Symbols of the best prefix that are older than `_COMMIT_DELAY` seconds are committed, and prefixes that disagree
    with them are dropped. That keeps the beam diverse in a long recording, and lets a stream be printed as it goes.
    """

    def __init__(self, beam: int, fusion: ShallowFusion | None = None, frame_rate: float = 50) -> None:
        self._width, self._fusion = beam, fusion
        self._interval, self._delay = round(_COMMIT_INTERVAL * frame_rate), round(_COMMIT_DELAY * frame_rate)
        empty = _Prefix(None, BLANK, fusion.scorer.start if fusion else None, 1.0)
        # For each prefix, best first: the probability of the alignments that end in a blank, and of the others.
        self._beam = {empty: [1.0, 0.0]}
        self._max_factor = _clipped_exp(fusion.weight * fusion.insertion_bonus) if fusion else 1.0
        self._time = 0
        self._log_scale = 0.0  # turns the beam's numbers into probabilities, but for the uncommitted fusion factors
        self.committed: list[str] = []
        self._committed_frames: list[int] = []

    def feed(self, frames: Iterable[Frame], best_log_prob: float = 0.0) -> Self:
        """Advance by some frames. `best_log_prob` is the sum over their best symbols, to which they are relative."""
        self._log_scale += best_log_prob
        for frame in frames:
            if len(frame) == 1 and frame[0][0] == BLANK:
                for probs in self._beam.values():
                    probs[:] = probs[0] + probs[1], 0.0
            elif frame:
                self._keep_best(self._extended(frame))
            self._time += 1
            if not self._time % self._interval and self._time > self._delay:
                self._commit()
        return self

    def ranked(self) -> list[tuple[Hypothesis, float]]:
        """The hypotheses if the recording ended now, best first, with probabilities normalised over the beam."""
        final = self._final_probs()
        return [(self._hypothesis(each), final[each] / sum(final.values())) for each in _best_first(final)]

    def best(self) -> Hypothesis:
        return self._hypothesis(_best_first(self._final_probs())[0])

    def _extended(self, frame: Frame) -> dict[_Prefix, list[float]]:
        """Extend the beam by one frame. The result is not yet sorted, pruned or rescaled."""
        new = {prefix: [0.0, 0.0] for prefix in self._beam}
        top_probs = [0.0] * self._width  # a min-heap of the best so far; a new prefix must beat the smallest
        for prefix, (p_blank, p_symbol) in self._beam.items():
            total, unchanged = p_blank + p_symbol, new[prefix]
            for symbol, symbol_prob in frame:
                prob = total * symbol_prob
                if prob < _PRUNE_RATIO:
                    break
                if symbol == BLANK:
                    unchanged[0] += prob
                    continue
                if symbol == prefix.symbol:  # a repeat is a new symbol only after a blank
                    unchanged[1] += p_symbol * symbol_prob
                    prob = p_blank * symbol_prob
                if (child := prefix.children.get(symbol)) is None:
                    if prob * self._max_factor <= top_probs[0]:
                        continue
                    child = self._child(prefix, symbol)
                prob *= child.factor
                if prob > child.peak * _TIE_MARGIN:
                    child.peak, child.frame = prob, self._time
                if child in new:
                    new[child][1] += prob
                elif prob > top_probs[0]:
                    new[child] = [0.0, prob]
                    heapreplace(top_probs, prob)
            heappushpop(top_probs, unchanged[0] + unchanged[1])
        return new

    def _child(self, prefix: _Prefix, symbol: str) -> _Prefix:
        state, factor = prefix.state, 1.0
        if fusion := self._fusion:
            total = fusion.insertion_bonus
            for character in symbol if prefix.depth else symbol.removeprefix(fusion.prefix):
                state, score = fusion.scorer.advance(state, character)
                total += score
            factor = _clipped_exp(fusion.weight * total)
        child = prefix.children[symbol] = _Prefix(prefix, symbol, state, factor)
        return child

    def _keep_best(self, new: dict[_Prefix, list[float]]) -> None:
        """Prune to the beam width, and rescale so that the best has probability 1, which prevents underflow."""
        totals = {prefix: p_blank + p_symbol for prefix, (p_blank, p_symbol) in new.items()}
        order = _best_first(totals)
        best = totals[order[0]]
        self._log_scale += math.log(best)
        kept = [prefix for prefix in order[: self._width] if totals[prefix] > best * _PRUNE_RATIO]
        self._beam = {prefix: [new[prefix][0] / best, new[prefix][1] / best] for prefix in kept}

    def _commit(self) -> None:
        anchor = next(iter(self._beam))
        while anchor.parent and anchor.frame > self._time - self._delay:
            anchor = anchor.parent
        self._beam = {prefix: probs for prefix, probs in self._beam.items() if _descends_from(prefix, anchor)}
        for prefix in _path(anchor):
            self.committed += prefix.symbol
            self._committed_frames += [prefix.frame] * len(prefix.symbol)
            self._log_scale -= math.log(prefix.factor)
        anchor.parent = None  # frees the nodes that do not descend from it

    def _final_probs(self) -> dict[_Prefix, float]:
        fusion = self._fusion
        return {
            prefix: sum(probs) * (_clipped_exp(fusion.weight * fusion.scorer.end_score(prefix.state)) if fusion else 1)
            for prefix, probs in self._beam.items()
        }

    def _hypothesis(self, prefix: _Prefix) -> Hypothesis:
        path = _path(prefix)
        text = "".join(self.committed) + "".join([each.symbol for each in path])
        log_prob = self._log_scale + math.log(sum(self._beam[prefix])) - sum(math.log(each.factor) for each in path)
        return Hypothesis(text, self._committed_frames + [each.frame for each in path for _ in each.symbol], log_prob)


def _clipped_exp(exponent: float) -> float:
    return math.exp(min(max(exponent, -_MAX_EXPONENT), _MAX_EXPONENT))


def _best_first(totals: dict[_Prefix, float]) -> list[_Prefix]:
    return sorted(totals, key=totals.__getitem__, reverse=True)


def _descends_from(prefix: _Prefix, ancestor: _Prefix) -> bool:
    while prefix.parent and prefix.depth > ancestor.depth:
        prefix = prefix.parent
    return prefix is ancestor


def _path(prefix: _Prefix) -> list[_Prefix]:
    """List the trie nodes that spell `prefix`, in order, leaving out the symbols that are already final."""
    path = []
    while prefix.parent:
        path.append(prefix)
        prefix = prefix.parent
    return path[::-1]
