from types import SimpleNamespace

import numpy as np

from rnnkit.tasks.evidence import reliance


def _plainly(gates):
    """Row t of a hop's matrix is the mixture of sentences in its state after sentence t."""
    count = len(gates)
    read, weights = np.eye(count)[-1:].sum(0), np.zeros(count)
    for hop in gates.T[::-1]:
        state, states = np.zeros(count), np.zeros((count, count))
        for step, gate in enumerate(hop):
            states[step] = state = (1 - gate) * state + gate * np.eye(count)[step]
        read = read @ states
        weights = np.maximum(weights, read)
    return weights


def test_reliance_is_each_sentences_share_of_the_states_that_reach_the_answer():
    random, counts = np.random.default_rng(0), [5, 0, 1, 300, 3]
    gates = [random.random((count, 3)) ** 3 for count in counts]
    gates[0][2] = 1, 0, 1
    steps = [SimpleNamespace(context=SimpleNamespace(sentences=range(count))) for count in counts]
    for found, own in zip(reliance(steps, np.concatenate(gates)), gates, strict=True):
        np.testing.assert_allclose(found, _plainly(own), atol=1e-7)
