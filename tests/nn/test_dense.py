import pytest
import torch

from rnnkit.nn import Linear, linear

SHAPES = [((1,), 1, 1), ((), 19, 130), ((4,), 130, 19), ((5, 3), 64, 65), ((301,), 19, 600), ((0,), 3, 2)]


def outputs_and_gradients(function, x, parameters, gradients):
    output = function(x, *parameters)
    return output, *torch.autograd.grad(output, [x, *parameters], gradients)


@pytest.mark.parametrize("bias", [False, True])
def test_matches_torch(target, bias, monkeypatch):
    monkeypatch.setattr("rnnkit.nn.dense.parts_for", lambda work, grain: 3)
    for leading, depth, columns in SHAPES:
        parameters = list(Linear(depth, columns, bias).parameters())
        x, gradients = torch.randn(*leading, 2 * depth, requires_grad=True)[..., ::2], torch.randn(*leading, columns)
        ours, theirs = (
            outputs_and_gradients(f, x, parameters, gradients) for f in (linear, torch.nn.functional.linear)
        )
        torch.testing.assert_close(ours, theirs, rtol=1e-4, atol=1e-4)
        with torch.no_grad():
            assert torch.equal(linear(x, *parameters), ours[0])


def test_autocast_lowers_the_products_but_not_the_result():
    layer, x, gradients = Linear(70, 33), torch.randn(50, 70, requires_grad=True), torch.randn(50, 33)
    exact = outputs_and_gradients(linear, x, list(layer.parameters()), gradients)
    with torch.autocast("cpu", torch.bfloat16):
        lowered = outputs_and_gradients(linear, x, list(layer.parameters()), gradients)
    torch.testing.assert_close(lowered, exact, rtol=0.02, atol=0.1)
    assert not torch.equal(lowered[0], exact[0])


def test_what_else_users_do_with_a_linear_layer():
    layer, x = Linear(200, 100), torch.randn(400, 200, requires_grad=True)
    assert type(layer(x).grad_fn).__name__ == "_LinearBackward"
    results = []
    for function in layer, lambda x: x @ layer.weight.T + layer.bias:
        (slope,) = torch.autograd.grad(function(x).tanh_().mean(), x, create_graph=True)
        results.append([*torch.autograd.grad(slope.abs().sum(), layer.weight), torch.vmap(function)(x)])
    torch.testing.assert_close(*results, rtol=1e-3, atol=1e-5)
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        layer(x.T)
    assert layer.double()(x.double()).dtype is torch.float64


@pytest.mark.parametrize(("precision", "tolerance"), [("float32", 1e-5), ("bfloat16", 3e-2)])
def test_a_snapshot_gives_a_row_the_same_bits_in_any_batch(precision, tolerance):
    layer, x = Linear(70, 45), torch.randn(50, 70)
    frozen, expected = layer.freeze(precision), layer(x).detach()
    layer.weight.data.zero_()
    torch.testing.assert_close(frozen(x), expected, atol=tolerance, rtol=0)
    assert torch.equal(torch.cat([frozen(rows) for rows in x.split([1, 3, 46])]), frozen(x))
