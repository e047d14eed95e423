"""Ways to compare two layers that several test files share."""

import copy

import torch
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import rnnkit


def inexact(value):
    tensors = [each for each in tree_leaves(value) if isinstance(each, torch.Tensor)]
    return [each for each in tensors if each.is_floating_point() or each.is_complex()]


def floats(value):
    return [torch.view_as_real(each.resolve_conj()) if each.is_complex() else each for each in inexact(value)]


def assert_agree(actual, expected, tolerance=1e-4):
    """Each tensor agrees to a share of the largest number in it."""
    actual, expected = floats(actual), floats(expected)
    assert len(actual) == len(expected)
    for found, wanted in zip(actual, expected, strict=True):
        scale = max(wanted.nan_to_num(0, 0, 0).abs().max().item(), 1e-2) if wanted.numel() else 1
        torch.testing.assert_close(found.double(), wanted.double(), rtol=0, atol=tolerance * scale, equal_nan=True)


def results_and_gradients(layer, *args, call=None, **kwargs):
    """A layer's results, and the gradients of a fixed random sum of them for its arguments and parameters."""
    dtype = next(layer.parameters(), torch.empty(0, dtype=getattr(layer, "dtype", None))).dtype

    def leaf(each):
        return (
            each.detach().to(dtype.to_complex() if each.is_complex() else dtype).requires_grad_()
            if inexact(each)
            else each
        )

    args = tree_map_only(torch.Tensor, leaf, args)
    results = call(layer, *args, **kwargs) if call else layer(*args, **kwargs)
    generator = torch.Generator().manual_seed(1)
    loss = sum((each * torch.randn(each.shape, generator=generator)).sum() for each in floats(results))
    sources = inexact(args) + [each for each in layer.parameters() if each.requires_grad]
    return results, torch.autograd.grad(loss, sources, materialize_grads=True)


def assert_matches_plain_loop(layer, *args, tolerance=1e-4, **kwargs):
    """In float64 the layer runs its cell's own `forward` under autograd."""
    expected = results_and_gradients(copy.deepcopy(layer).double(), *args, **kwargs)
    assert_agree(results_and_gradients(layer, *args, **kwargs), expected, tolerance)


def scan_by_hand(step, inputs, state, context=None, lengths=None, reverse=False):
    """What `rnnkit.scan` means: a loop over the whole batch, in which sequences that have ended keep their state."""
    steps, batch = tree_leaves(inputs)[0].shape[:2]
    lengths, outputs = torch.tensor([steps] * batch if lengths is None else lengths), [None] * steps
    for time in range(steps)[:: -1 if reverse else 1]:

        def chosen(new, old=None, active=lengths > time):
            return torch.where(
                active.view(-1, *[1] * (new.ndim - 1)), new, torch.zeros_like(new) if old is None else old
            )

        output, new = step(tree_map(lambda x, time=time: x[time], inputs), state, *[context] * (context is not None))
        outputs[time], state = tree_map(chosen, output), tree_map(chosen, new, state)
    return tree_map(lambda *each: torch.stack(each), *outputs), state


def assert_scan_matches_loop(step, *args, tolerance=1e-4, **options):
    """A module is compiled by `scan`, and gives the results and gradients of a loop over it in float64."""
    precise = copy.deepcopy(step).double()
    precise.dtype = torch.float64
    expected = results_and_gradients(precise, *args, call=scan_by_hand, **options)
    assert_agree(results_and_gradients(step, *args, call=rnnkit.scan, strict=True, **options), expected, tolerance)
