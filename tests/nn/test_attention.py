import pytest
import torch

import rnnkit
from rnnkit.nn import Ragged, attend, attention_weights


def one_at_a_time(queries, keys, values, heads):
    rows = []
    for asking, asked, given in zip(
        queries.data.split(queries.lengths.tolist()),
        *(each.split(keys.lengths.tolist()) for each in (keys.data, values)),
        strict=True,
    ):
        parts = (each.unflatten(1, (heads, -1)).transpose(0, 1) for each in (asking, asked, given))
        rows.append(torch.nn.functional.scaled_dot_product_attention(*parts).transpose(0, 1).flatten(1))
    return torch.cat(rows)


@pytest.mark.parametrize(("heads", "size"), [(1, 1), (1, 37), (4, 16), (3, 64)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("repeats", [1, 6])
def test_values_and_gradients_are_pytorchs(heads, size, dtype, repeats, threads):
    torch.manual_seed(0)
    asking, asked = torch.tensor([3, 0, 1, 20, 2] * repeats), torch.tensor([5, 2, 0, 35, 1] * repeats)
    tensors = [torch.randn(int(n.sum()), heads * size, dtype=dtype, requires_grad=True) for n in (asking, asked, asked)]
    arguments = Ragged(tensors[0], asking), Ragged(tensors[1], asked), tensors[2], heads
    found, expected = attend(*arguments), one_at_a_time(*arguments)
    torch.testing.assert_close(found, expected, atol=1e-5, rtol=1e-4)
    weights = torch.randn_like(found)
    for own, other in zip(*(torch.autograd.grad(each, tensors, weights) for each in (found, expected)), strict=True):
        torch.testing.assert_close(own, other, atol=2e-5, rtol=1e-4)


def test_weights_add_up_to_one_over_a_sequences_own_keys():
    queries, keys = Ragged(torch.randn(3, 4), torch.tensor([2, 1])), Ragged(torch.randn(5, 4), torch.tensor([1, 4]))
    weights = attention_weights(queries, keys, 2)
    torch.testing.assert_close(weights.sum(-1), torch.ones(2, 2, 2))
    assert not weights[0, ..., 1:].any()


@pytest.mark.parametrize(
    ("keys", "lengths", "values", "heads"),
    [
        ((5, 3), [1, 4], (5, 3), 1),
        ((5, 4), [5], (5, 4), 1),
        ((5, 4), [1, 5], (5, 4), 1),
        ((5, 4), [1, 4], (4, 4), 1),
        ((5, 4), [1, 4], (5, 4), 3),
    ],
)
def test_shapes_that_do_not_fit_are_refused(keys, lengths, values, heads):
    queries = Ragged(torch.zeros(3, 4), torch.tensor([2, 1]))
    with pytest.raises(rnnkit.OptionError):
        attend(queries, Ragged(torch.zeros(keys), torch.tensor(lengths)), torch.zeros(values), heads)
