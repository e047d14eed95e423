"""Viterbi's algorithm and the forward-backward algorithm in a graph."""

import numpy as np

from rnnkit.export.blocks import LOWEST, Steps
from rnnkit.export.builder import Value, constant, op, scan
from rnnkit.features.batch import Array
from rnnkit.nn import CRF

_LEAST = 1e-300  # stands for no probability at all, whose logarithm would lead to NaN


def decode(crf: CRF, emissions: Steps) -> tuple[Value, Value]:
    """As `CRF.decode`: the best legal tags (batch, time), and the probability of each over all paths."""
    moves = np.where(crf.allowed.numpy(), crf.transitions.numpy(force=True), np.float32(LOWEST))
    scores, mask = emissions.filled().transpose(1, 0, 2), emissions.mask.transpose(1, 0)[..., None]
    tags = _viterbi(moves, scores, mask)
    wide = scores.astype(np.float64)
    paths = _arrivals(moves, wide, mask, reverse=False) + wide + _arrivals(moves.T, wide, mask, reverse=True)
    marginals = op.Softmax(paths, axis=-1).astype(np.float32)
    return tags[..., 0].transpose(1, 0), op.GatherElements(marginals, tags, axis=2)[..., 0].transpose(1, 0)


def _viterbi(moves: Array, scores: Value, mask: Value) -> Value:
    """The tags (time, batch, 1). Going back, the best predecessor is found for the one tag that needs it."""
    into = constant(moves.T[:, :-1])  # (to, from); the last row leads to the boundary

    def forward(arriving: Value, emitted: Value) -> list[Value]:
        best = arriving + emitted
        best = best - best.max(1, keepdims=True)
        return [(best[:, None] + into[:-1]).max(2), best]

    def backward(following: Value, best: Value, real: Value) -> list[Value]:
        tag = op.ArgMax(best + into[following[:, 0]], axis=1)
        return [op.Where(real, tag, following), op.Where(real, tag, 0)]

    batch = scores.size(1)
    _, best = scan(forward, [constant(moves[-1, :-1]).expand(batch, 1)], [scores])
    return scan(backward, [constant(len(moves) - 1).expand(batch, 1)], [best, mask], reverse=True)[1]


def _arrivals(moves: Array, scores: Value, mask: Value, reverse: bool) -> Value:
    """The log of the summed scores of the paths that reach each tag, less a constant for the token.

    A step is a product of probabilities, far quicker than a log-sum-exp. float64 keeps them from vanishing.
    """
    table = constant(moves).astype(np.float64)
    chances = op.Exp(table[:-1, :-1] - float(moves.max()))

    def step(arriving: Value, emitted: Value, real: Value) -> list[Value]:
        total = arriving + emitted
        onward = op.Log((op.Exp(total - total.max(1, keepdims=True)) @ chances).maximum(_LEAST))
        return [op.Where(real, onward, arriving), arriving]

    return scan(step, [table[-1, :-1].expand(scores.size(1), 1)], [scores, mask], reverse)[1]
