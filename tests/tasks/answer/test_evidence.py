from types import SimpleNamespace

import numpy as np

from rnnkit.tasks.answer.evidence import sentence_weights


def _states(gates):
    """Row t is the mixture of sentences in the state after sentence t."""
    count = len(gates)
    state, states = np.zeros(count), np.zeros((count, count))
    for step, (gate, sentence) in enumerate(zip(gates, np.eye(count), strict=True)):
        states[step] = state = (1 - gate) * state + gate * sentence
    return states


def _reference_weights(gates):
    reads = [_states(gates[:, -1])[-1:].sum(0)]
    for hop in gates.T[-2::-1]:
        reads.append(reads[-1] @ (_states(hop) + _states(hop[::-1])[::-1, ::-1]) / 2)
    return np.max(reads, 0)


def test_sentence_weights_match_an_unrolled_recurrence():
    random, counts = np.random.default_rng(0), [5, 0, 1, 300, 3]
    gates = [random.random((count, 3)) ** 3 for count in counts]
    gates[0][2] = 1, 0, 1
    questions = [SimpleNamespace(context=SimpleNamespace(sentences=range(count))) for count in counts]
    for found, question_gates in zip(sentence_weights(questions, np.concatenate(gates)), gates, strict=True):
        np.testing.assert_allclose(found, _reference_weights(question_gates), atol=1e-7)
