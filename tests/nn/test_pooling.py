import pytest
import torch

from rnnkit.errors import OptionError
from rnnkit.nn import Ragged, max_pool


@pytest.mark.parametrize("sizes", [[3, 0, 1, 40, 0], [0], []])
def test_kernels_match_the_plain_path(target, sizes, monkeypatch):
    monkeypatch.setattr("rnnkit.nn.pooling.parts_for", lambda work, grain: 3)
    for width in 1, 19, 64:
        values = torch.tensor([-torch.inf, -2, -1, -1, 3, 3, torch.nan])  # with many ties
        data = values[(torch.rand(width, sum(sizes)) * 6.05).long()].T.requires_grad_()
        lengths, gradients = torch.tensor(sizes, dtype=torch.int64), torch.randn(len(sizes), width)
        compiled, plain = (max_pool(Ragged(each, lengths)) for each in (data, data.double()))
        assert type(compiled.grad_fn).__name__ == "_MaxPoolBackward"
        results = [(each, *torch.autograd.grad(each, data, gradients)) for each in (compiled, plain.float())]
        torch.testing.assert_close(*results, rtol=0, atol=0, equal_nan=True)


def test_values_and_bad_lengths():
    data = torch.tensor([[1.0, -5], [2, -7], [-3, 4]])
    assert max_pool(Ragged(data, torch.tensor([2, 0, 1]))).tolist() == [[2, -5], [0, 0], [-3, 4]]
    with pytest.raises(OptionError, match="add up to the 3 tokens"):
        max_pool(Ragged(data, torch.tensor([2, 2])))
