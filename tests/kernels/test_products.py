import pytest
import torch

from rnnkit.kernels import packing, products
from rnnkit.kernels.launch import Program

SHAPES = [(1, 1, 1), (1, 37, 21), (2, 19, 5), (7, 64, 130), (16, 130, 64), (200, 1100, 83), (301, 33, 600)]
CANARY = 12345.0


def rounded(matrix, precision):
    """The matrix as a product in this precision sees it."""
    if precision == "int8":
        scale = matrix.abs().amax(1, keepdim=True) / 127
        return (matrix * (1 / scale)).round().double() * scale
    return matrix.to(getattr(torch, precision)).double()


def assert_product(actual, expected):
    torch.testing.assert_close(actual.double(), expected, rtol=0, atol=2e-6 * expected.abs().max().item() + 1e-6)


def multiply(kernel, inputs, weights, stride, columns, precision="float32", packers=()):
    """Adds to chosen rows of a wider matrix, from shuffled rows, in three parts."""
    rows, depth = inputs.shape
    index, result_index = torch.randperm(rows), torch.randperm(rows)
    shuffled = torch.empty_like(inputs).index_copy(0, index, inputs)
    results = torch.full((rows, columns + 3), CANARY)
    results[:, :columns] = 1
    workspace = torch.empty(3 * products.multiply_workspace_size(depth, precision))
    arguments = shuffled, depth, index, rows, depth, weights, stride, columns, results, columns + 3, result_index
    Program(packers, [[kernel.call(part, 3, *arguments, 1, part % 2, workspace, None)] for part in range(3)])()
    assert (results[:, columns:] == CANARY).all()
    return results[result_index, :columns] - 1


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_packed_product(target, precision):
    for rows, depth, columns in SHAPES:
        inputs, weights = torch.randn(rows, depth), torch.randn(columns, depth)
        packed = torch.full((packing.packed_size(depth, columns, precision) + 1,), CANARY)
        flipped = weights.T.contiguous()
        ways = [(packing.pack_transposed, (weights, depth)), (packing.pack, (flipped, columns, None))]
        for packer, source in ways[: 1 if precision == "int8" else 2]:
            calls = [[packer(precision=precision).call(part, 2, packed, *source, depth, columns)] for part in range(2)]
            actual = multiply(products.multiply(precision=precision), inputs, packed, 0, columns, precision, calls)
            assert_product(actual, rounded(inputs, precision) @ rounded(weights, precision).T)
            assert packed[-1] == CANARY


@pytest.mark.parametrize("transposed", [False, True])
def test_unpacked_product(target, transposed):
    for rows, depth, columns in SHAPES:
        inputs, weights = torch.randn(rows, depth), torch.randn(depth, columns)
        stored = weights.T.contiguous() if transposed else weights
        actual = multiply(products.multiply_unpacked(transposed=transposed), inputs, stored, stored.shape[1], columns)
        assert_product(actual, inputs.double() @ weights.double())


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
def test_weight_gradient(target, precision):
    for rows, depth, columns in SHAPES:
        gradients, inputs, index = torch.randn(rows, columns), torch.randn(rows, depth), torch.randperm(rows)
        results = torch.full((columns, depth + 1), CANARY)
        workspaces = torch.empty(2, products.gradient_workspace_size(depth, precision))
        arguments = gradients, columns, columns, inputs, depth, index, rows, depth, results, depth + 1, 0
        kernel = products.weight_gradient(precision=precision)
        Program([[kernel.call(part, 2, *arguments, workspaces[part])] for part in range(2)])()
        assert_product(results[:, :depth], rounded(gradients, precision).T @ rounded(inputs[index], precision))
        assert (results[:, depth] == CANARY).all()


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_nan_reaches_its_own_row_only(target, precision):
    inputs, weights = torch.randn(3, 21), torch.randn(5, 21)
    inputs[1, 20] = torch.nan
    packed = torch.empty(packing.packed_size(21, 5, precision))
    packer = packing.pack_transposed(precision=precision).call(0, 1, packed, weights, 21, 21, 5)
    actual = multiply(products.multiply(precision=precision), inputs, packed, 0, 5, precision, [[packer]])
    assert actual.isnan().tolist() == [[False] * 5, [True] * 5, [False] * 5]
