import math

import pytest
import torch

from rnnkit.errors import OptionError
from rnnkit.nn import AdamW


def twins(*shapes, dtype=torch.float32):
    ours = [torch.randn(shape, dtype=dtype, requires_grad=True) for shape in shapes]
    return ours, [each.detach().clone().requires_grad_() for each in ours]


def groups(parameters):
    return [{"params": parameters[:2], "lr": 0.1, "weight_decay": 0.2}, {"params": parameters[2:], "weight_decay": 0}]


@pytest.fixture(autouse=True)
def _three_parts(monkeypatch):
    monkeypatch.setattr("rnnkit.nn.adamw.parts_for", lambda work, grain: 3)


def assert_dense_steps_match_torch(dtype):
    for clip in {}, {"clip_norm": 5.0}, {"clip_norm": 1e4}, {"clip_value": 0.5}:
        ours, theirs = twins((130, 101), (), (19,), (0, 3), dtype=dtype)
        optimizer, oracle = (
            AdamW(groups(ours), (0.8, 0.9), 1e-3),
            torch.optim.AdamW(groups(theirs), 1e-3, (0.8, 0.9), 1e-3),
        )
        for step in range(4):
            for index, (mine, other) in enumerate(zip(ours, theirs, strict=True)):
                other.grad = None if index == step else torch.randn_like(other) * (step + 1)
                mine.grad = None if index == step else other.grad.clone()
            norm = torch.nn.utils.clip_grad_norm_(theirs, clip.get("clip_norm", 1e9))
            torch.nn.utils.clip_grad_value_(theirs, clip.get("clip_value", 1e9))
            oracle.step()
            assert optimizer.step(0.5**step, **clip) == pytest.approx(norm.item(), rel=1e-5)
            for group in oracle.param_groups:
                group["lr"] /= 2
            torch.testing.assert_close(ours, theirs)
            assert all(each.grad is None for each in ours)


def assert_sparse_steps_touch_only_their_rows(dtype):
    for width in 1, 19, 64:
        (table,), (expected,) = twins((50, width), dtype=dtype)
        expected = expected.detach()
        optimizer = AdamW([{"params": [table], "lr": 0.1, "weight_decay": 0.3}])
        mean, square = torch.zeros(2, 50, width, dtype=dtype)
        for step, size in enumerate([30, 0, 1, 200], start=1):
            rows = torch.randint(50, (size,))
            for _ in range(2):
                torch.nn.functional.embedding(rows, table, sparse=True).backward(torch.randn(size, width, dtype=dtype))
            gradient, seen = table.grad.to_dense(), rows.unique()
            assert optimizer.step(clip_norm=3.0) == pytest.approx(gradient.norm().item(), rel=1e-5)
            gradient = gradient[seen] * min(1, 3 / gradient.norm())
            mean[seen] = 0.9 * mean[seen] + 0.1 * gradient
            square[seen] = 0.999 * square[seen] + 0.001 * gradient**2
            change = mean[seen] / (1 - 0.9**step) / ((square[seen] / (1 - 0.999**step)).sqrt() + 1e-8)
            expected[seen] = 0.97 * expected[seen] - 0.1 * change
            torch.testing.assert_close(table, expected)


def test_kernels(target, monkeypatch):
    monkeypatch.delattr(AdamW, "_update_plainly")
    assert_dense_steps_match_torch(torch.float32)
    assert_sparse_steps_touch_only_their_rows(torch.float32)


def test_plain_path():
    assert_dense_steps_match_torch(torch.float64)
    assert_sparse_steps_touch_only_their_rows(torch.float64)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_step_that_is_not_finite_leaves_no_trace(dtype, bad):
    ours, theirs = twins((5,), (40,), dtype=dtype)
    optimizer, undisturbed = AdamW(groups(ours)), AdamW(groups(theirs))
    ours[0].grad, ours[1].grad = torch.ones_like(ours[0]), torch.ones_like(ours[1])
    ours[1].grad[-1] = bad
    assert not math.isfinite(optimizer.step(clip_value=1.0))
    for each in ours + theirs:
        each.grad = torch.ones_like(each)
    assert optimizer.step() == undisturbed.step()
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)


def test_bad_arguments():
    table = torch.zeros(4, 2, requires_grad=True)
    with pytest.raises(OptionError, match="twice"):
        AdamW([{"params": [table, table]}])
    optimizer = AdamW([{"params": [table]}])
    assert optimizer.step() == 0
    with pytest.raises(OptionError, match="positive limit"):
        optimizer.step(clip_norm=0)
    table.grad = torch.sparse_coo_tensor([[4]], torch.ones(1, 2), (4, 2), check_invariants=False)
    with pytest.raises(OptionError, match="rows from 0 to 3"):
        optimizer.step()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("clipping", [{"clip_norm": 0.5}, {"clip_value": 0.1}])
def test_a_gradient_scale_acts_before_clipping(dtype, clipping):
    first, second = (torch.nn.Parameter(torch.ones(5, 7, dtype=dtype)) for _ in range(2))
    plain, scaled = (AdamW([{"params": [weights], "lr": 0.1}]) for weights in (first, second))
    for size in 1, 0.01, 0.2:
        first.grad = size * torch.randn_like(first)
        second.grad = 8 * first.grad
        assert scaled.step(gradient_scale=1 / 8, **clipping) == pytest.approx(plain.step(**clipping))
    torch.testing.assert_close(second, first)
