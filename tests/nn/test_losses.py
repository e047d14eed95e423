import pytest
import torch

from rnnkit.errors import OptionError
from rnnkit.nn import cross_entropy


def assert_matches_torch(logits, targets):
    factors, results = torch.randn(len(targets)), []
    ours = cross_entropy(logits.requires_grad_(), targets)
    assert type(ours.grad_fn).__name__ == "_CrossEntropyBackward"
    for losses in ours, torch.nn.functional.cross_entropy(logits.double(), targets, reduction="none").float():
        results.append([losses, *torch.autograd.grad(losses, logits, factors)])
    torch.testing.assert_close(*results, equal_nan=True)


def test_matches_torch(target):
    for rows, classes, scale in (0, 3, 1), (1, 1, 1), (19, 65, 3), (7, 64, 1000), (5, 10_000, 5):
        assert_matches_torch(torch.randn(classes, rows).T * scale, torch.randint(classes, (rows,)))


def test_infinity_and_nan(target):
    logits = torch.tensor([[-torch.inf, 0, 1], [-torch.inf, 0, 1], [torch.nan, 0, 1], [torch.inf, 0, 1]])
    assert_matches_torch(logits, torch.tensor([0, 1, 1, 1]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_bad_arguments(dtype):
    logits = torch.zeros(2, 3, dtype=dtype)
    torch.testing.assert_close(cross_entropy(logits, torch.tensor([0, 2])).exp(), torch.full((2,), 3, dtype=dtype))
    for targets, message in ([0, 3], r"0 to 2, got \[3\]"), ([-100, 0], "0 to 2"), ([0], "for each row"):
        with pytest.raises(OptionError, match=message):
            cross_entropy(logits, torch.tensor(targets))


def test_smoothing_is_pytorchs():
    logits, targets = torch.randn(9, 37, requires_grad=True), torch.randint(37, (9,))
    found = cross_entropy(logits, targets, 0.2)
    expected = torch.nn.functional.cross_entropy(logits, targets, reduction="none", label_smoothing=0.2)
    torch.testing.assert_close(found, expected)
    torch.testing.assert_close(*(torch.autograd.grad(each, logits, torch.arange(9.0)) for each in (found, expected)))
