"""Viterbi's algorithm and the forward-backward algorithm in a graph."""

import numpy as np

from rnnkit.backends.onnx.builder import Value, constant, op, scan
from rnnkit.backends.onnx.ragged import LOWEST, real_steps
from rnnkit.batch import Array
from rnnkit.nn import CRF

_LEAST = 1e-300  # stands for no probability at all, whose logarithm would lead to NaN


def decode(crf: CRF, emissions: Value, lengths: Value) -> tuple[Value, Value]:
    """As `CRF.decode`: the best legal tags (batch, time), and the probability of each over all paths."""
    moves = np.where(crf.allowed.numpy(), crf.transitions.numpy(force=True), np.float32(LOWEST))
    scores, mask = emissions.transpose(0, 1), real_steps(lengths, emissions.size(1)).T[..., None]
    tags = _viterbi(moves, scores, mask)
    wide = scores.double()
    paths = _arrivals(moves, wide, mask, reverse=False) + wide + _arrivals(moves.T, wide, mask, reverse=True)
    marginals = paths.softmax(-1).float()
    return tags[..., 0].T, marginals.gather(2, tags)[..., 0].T


def _viterbi(moves: Array, scores: Value, mask: Value) -> Value:
    """The tags (time, batch, 1). Going back, the best predecessor is found for the one tag that needs it."""
    into = constant(moves.T[:, :-1])  # (to, from); the last row leads to the boundary

    def forward(arriving: Value, emitted: Value) -> list[Value]:
        best = arriving + emitted
        best = best - best.amax(1, keepdim=True)
        return [(best[:, None] + into[:-1]).amax(2), best]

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
    table = constant(moves).double()
    chances = op.Exp(table[:-1, :-1] - float(moves.max()))

    def step(arriving: Value, emitted: Value, real: Value) -> list[Value]:
        total = arriving + emitted
        onward = op.Log((op.Exp(total - total.amax(1, keepdim=True)) @ chances).maximum(_LEAST))
        return [op.Where(real, onward, arriving), arriving]

    return scan(step, [table[-1, :-1].expand(scores.size(1), 1)], [scores, mask], reverse)[1]
