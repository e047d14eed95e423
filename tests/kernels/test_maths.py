import pytest
import torch

from rnnkit.kernels import maths
from rnnkit.kernels.builder import Builder
from rnnkit.kernels.kernel import kernel
from rnnkit.kernels.launch import Program
from rnnkit.kernels.values import Floats, Int


@kernel
def in_place(b: Builder, values: Floats, size: Int, *, name):
    for at, count in b.vectors(size):
        b.store(values + at, getattr(maths, name)(b.load(values + at, count)), count)


def apply(name, x):
    result = x.clone()
    Program([[in_place(name=name).call(result, len(result))]])()
    return result


@pytest.mark.parametrize("name", ["exp", "sigmoid", "tanh", "log", "log1p", "erf"])
def test_relative_error_and_special_values(target, name):
    sizes = torch.cat([torch.linspace(0, 86, 20001), torch.logspace(-30, 38, 2001), torch.tensor([1, 88.5, torch.inf])])
    x = torch.cat([sizes, -sizes, torch.tensor([torch.nan])])
    expected = getattr(torch, name)(x.double()).float()
    torch.testing.assert_close(apply(name, x), expected, rtol=1e-6, atol=1e-37, equal_nan=True)


def test_gates_saturate_exactly(target):
    x = torch.tensor([-torch.inf, -100, 100, torch.inf])
    assert apply("tanh", x).tolist() == [-1, -1, 1, 1]
    assert apply("sigmoid", x).tolist() == [0, 0, 1, 1]


def test_denormals_are_flushed_inside_a_kernel_only():
    tiny = torch.tensor([1e-40])
    assert apply("tanh", tiny) == 0
    assert tiny * 2 > tiny
