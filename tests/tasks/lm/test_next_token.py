import numpy as np
import pytest
import torch

from rnnkit.inputs.text.encoder import TokenEncoder
from rnnkit.tasks.lm.head import NextTokenHead


@pytest.mark.parametrize("tied", [False, True])
def test_the_sampled_loss_is_a_softmax_over_the_negatives_and_the_target(tied):
    counts = 100_000 // np.arange(1, 5001)
    encoder = TokenEncoder(len(counts), 6)
    head = NextTokenHead(9, counts, encoder if tied else None)
    states, targets = torch.randn(50, 9, requires_grad=True), torch.randint(len(counts), (50,))
    sources = [states, *head.parameters(), *(encoder.parameters() if tied else ())]
    assert head._sampling_probs.sum() == pytest.approx(1500, rel=0.01)

    torch.manual_seed(1)
    actual = head._sampled_loss(states, targets, head._sampling_probs)
    torch.manual_seed(1)
    negatives = torch.rand(len(counts)) < head._sampling_probs
    assert 5 < negatives[targets].sum() < 45
    scored = negatives | torch.nn.functional.one_hot(targets, len(counts)).bool()
    logits = (head.logits(states) - head._sampling_probs.log()).masked_fill(~scored, -torch.inf)
    expected = torch.nn.functional.cross_entropy(logits, targets, reduction="sum")

    torch.testing.assert_close(actual, expected)
    gradients = [[each.to_dense() for each in torch.autograd.grad(loss, sources)] for loss in (actual, expected)]
    torch.testing.assert_close(*gradients)
