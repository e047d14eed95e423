"""Ways to compare two layers that several test files share."""

import copy

import torch
from torch.utils._pytree import tree_leaves, tree_map_only


def floats(value):
    return [each for each in tree_leaves(value) if isinstance(each, torch.Tensor) and each.is_floating_point()]


def assert_agree(actual, expected, tolerance=1e-4):
    """Each tensor agrees to a share of the largest number in it."""
    actual, expected = floats(actual), floats(expected)
    assert len(actual) == len(expected)
    for found, wanted in zip(actual, expected, strict=True):
        scale = max(wanted.nan_to_num(0, 0, 0).abs().max().item(), 1e-2) if wanted.numel() else 1
        torch.testing.assert_close(found.double(), wanted.double(), rtol=0, atol=tolerance * scale, equal_nan=True)


def results_and_gradients(layer, *args, call=None, **kwargs):
    """A layer's results, and the gradients of a fixed random sum of them for its arguments and parameters."""
    dtype = next(layer.parameters(), torch.empty(0)).dtype

    def leaf(each):
        return each.detach().to(dtype).requires_grad_() if each.is_floating_point() else each

    args = tree_map_only(torch.Tensor, leaf, args)
    results = call(layer, *args, **kwargs) if call else layer(*args, **kwargs)
    generator = torch.Generator().manual_seed(1)
    loss = sum((each * torch.randn(each.shape, generator=generator)).sum() for each in floats(results))
    sources = floats(args) + [each for each in layer.parameters() if each.requires_grad]
    return results, torch.autograd.grad(loss, sources, materialize_grads=True)


def assert_matches_plain_loop(layer, *args, tolerance=1e-4, **kwargs):
    """In float64 the layer runs its cell's own `forward` under autograd."""
    expected = results_and_gradients(copy.deepcopy(layer).double(), *args, **kwargs)
    assert_agree(results_and_gradients(layer, *args, **kwargs), expected, tolerance)
