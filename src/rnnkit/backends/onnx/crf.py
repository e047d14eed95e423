"""CRF decoding as ONNX nodes: the Viterbi and forward-backward algorithms."""

import numpy as np

from rnnkit.backends.onnx.builder import Value, constant, op
from rnnkit.backends.onnx.control_flow import scan
from rnnkit.backends.onnx.ragged import MASKED, length_mask
from rnnkit.batch import Array
from rnnkit.nn import CRF

_MIN_PROBABILITY = 1e-300  # replaces a probability of 0, whose logarithm would lead to NaN


def decode(crf: CRF, emissions: Value, lengths: Value) -> tuple[Value, Value]:
    """Emit CRF decoding as ONNX nodes. Returns the best legal tags (batch, time) and their marginal probabilities."""
    transitions = np.where(crf.allowed.numpy(), crf.transitions.numpy(force=True), np.float32(MASKED))
    scores, mask = emissions.transpose(0, 1), length_mask(lengths, emissions.size(1)).T[..., None]
    tags = _viterbi(transitions, scores, mask)
    wide = scores.double()
    alpha = _log_messages(transitions, wide, mask, reverse=False) + wide
    paths = alpha + _log_messages(transitions.T, wide, mask, reverse=True)
    marginals = paths.softmax(-1).float()
    return tags[..., 0].T, marginals.gather(2, tags)[..., 0].T


def _viterbi(transitions: Array, scores: Value, mask: Value) -> Value:
    """Emit Viterbi decoding as two ONNX Scans, and return the best tags (time, batch, 1). It keeps no backpointers."""
    into = constant(transitions.T[:, :-1])  # (to, from); the last row leads to the boundary

    def forward(incoming: Value, emitted: Value) -> list[Value]:
        best = incoming + emitted
        best = best - best.amax(1, keepdim=True)
        return [(best[:, None] + into[:-1]).amax(2), best]

    def backward(following: Value, best: Value, valid: Value) -> list[Value]:
        tag = op.ArgMax(best + into[following[:, 0]], axis=1)
        return [op.Where(valid, tag, following), op.Where(valid, tag, 0)]

    batch = scores.size(1)
    _, best = scan(forward, [constant(transitions[-1, :-1]).expand(batch, 1)], [scores])
    return scan(backward, [constant(len(transitions) - 1).expand(batch, 1)], [best, mask], reverse=True)[1]


def _log_messages(transitions: Array, scores: Value, mask: Value, reverse: bool) -> Value:
    """Emit a CRF's forward or backward recursion in ONNX: the log score of reaching each tag, up to a token's constant.

    Each time step is a matrix product of probabilities, far faster than a log-sum-exp. float64 prevents underflow.
    """
    table = constant(transitions).double()
    factors = op.Exp(table[:-1, :-1] - float(transitions.max()))

    def step(incoming: Value, emitted: Value, valid: Value) -> list[Value]:
        total = incoming + emitted
        outgoing = op.Log((op.Exp(total - total.amax(1, keepdim=True)) @ factors).maximum(_MIN_PROBABILITY))
        return [op.Where(valid, outgoing, incoming), incoming]

    return scan(step, [table[-1, :-1].expand(scores.size(1), 1)], [scores, mask], reverse)[1]
