"""Rules for PyTorch's products, all of which are cases of `einsum`.

A product with weights, which all sequences share, becomes a matrix multiplication over many rows at once. Any other is
an elementwise product and a sum, which fuse with the code around them.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from itertools import groupby, pairwise
from typing import Any

from rnnkit.compiler import graph
from rnnkit.compiler.geometry import Geometry, contiguous
from rnnkit.compiler.graph import Matrices, Node
from rnnkit.compiler.refusal import UnsupportedError
from rnnkit.compiler.rules.factoring import factored_product
from rnnkit.compiler.rules.structure import cat
from rnnkit.compiler.rules.values import Traced, common_shape

Labels = Sequence[Hashable]  # one for each axis


def _edges(value: Node) -> list[int]:
    """List the edges of the pieces joined along a value's last axis, looking through elementwise operations."""
    joins = graph.walk([value], lambda each: each.args if each.is_elementwise else ())
    places = [place for each in joins if each.op == "join" and not each.has_background for place in each.attr]
    whole = value.shape[-1]
    return sorted({0, whole} | {place.offset for place in places if place.offset < whole})


def _times_matrices(vectors: Traced, weights: Traced) -> Traced:
    """Multiply `vectors` (*groups, depth) by `weights` (*groups, columns, depth), which may broadcast over groups."""
    (*leading, depth), columns = vectors.shape, weights.shape[-2]
    strides = dict(
        zip((axis for axis, size in enumerate(vectors.shape) if size > 1), vectors.node.geometry.strides, strict=True)
    )
    for axis in range(len(leading)):
        if strides.get(axis) == 0 and weights.shape[axis] == 1:  # the same vector in each row
            vectors = vectors.narrowed(axis, 0, 1)
    groups = vectors.shape[:-1]
    if math.prod(weights.shape[:-2]) > 1:
        weights = weights.expanded((*groups, columns, depth), None)
    sizes = Matrices(math.prod(groups), depth, columns)
    result = Traced(graph.product(vectors.node, weights.node, sizes), (sizes.groups * columns,))
    return result.reshaped((*groups, columns), vectors.batch).expanded((*leading, columns), vectors.batch)


def _piece_by_piece(vectors: Traced, weights: Traced) -> Traced:
    """Multiply the pieces of a concatenation apart, unless they depend on a state, so that they can leave the loop."""
    last = vectors.ndim - 1
    pieces = [(start, vectors.narrowed(last, start, stop - start)) for start, stop in pairwise(_edges(vectors.node))]

    def kind(piece: tuple[int, Traced]) -> object:
        start, value = piece[0], piece[1].node
        return "recurrent" if "state" in value.sources and 0 not in value.geometry.strides else start

    terms = []
    for _, run in groupby(pieces, kind):
        starts, values = zip(*run, strict=True)
        joined = vectors if len(values) == len(pieces) else cat(values, last)
        matrices = weights.narrowed(last + 1, starts[0], joined.shape[last])
        if joined.shape[last] > 1:
            terms.append(_times_matrices(joined, matrices))
        else:
            terms.append(joined * matrices.without([last + 1]))
    return sum(terms[1:], start=terms[0])


def _contracted(first: Traced, second: Traced, summed: Sequence[int]) -> Traced:
    """Multiply two tensors with the same axes, and sum over some of them, which are kept with size 1."""
    shape, batch = common_shape([first, second])
    vectors, weights = (first, second) if second.batch is None else (second, first)
    depth = [axis for axis in map(vectors.axis, summed) if shape[axis] > 1]
    if weights.batch is not None or not depth or any(1 in (first.shape[axis], second.shape[axis]) for axis in depth):
        if len(depth) == 1 and (factored := factored_product(first, second, depth[0])):
            return factored
        return (first * second).reduced("sum", summed) if summed else first * second
    for each in (first, second):
        each.require_broadcast(shape, batch)
    columns = [axis for axis, size in enumerate(shape) if size > vectors.shape[axis]]
    leading = [axis for axis in range(len(shape)) if axis not in (*depth, *columns)]
    sizes = [math.prod(shape[axis] for axis in axes) for axes in (columns, depth)]
    order = [*leading, *columns, *depth]
    own = None if batch is None else leading.index(batch)
    result = _piece_by_piece(
        vectors.permuted(order).reshaped([*(shape[axis] for axis in leading), sizes[1]], own),
        weights.permuted(order).reshaped([*(weights.shape[axis] for axis in leading), *sizes], None),
    )
    unflat = result.reshaped([1 if axis in depth else shape[axis] for axis in order], own)
    return unflat.permuted([order.index(axis) for axis in range(len(shape))])


def _aligned(tensor: Traced, labels: Labels, everything: Labels) -> Traced:
    """View a tensor with an axis for each of `everything`, of size 1 if it lacks that label."""
    own = contiguous(tensor.shape)
    sizes = dict(zip(labels, tensor.shape, strict=True))
    strides = (
        sum(stride for each, stride in zip(labels, own.strides, strict=True) if each == label) for label in everything
    )
    if tensor.batch is not None and labels.count(labels[tensor.batch]) > 1:
        tensor.axis(tensor.batch)
    geometry = Geometry(tuple(sizes.get(label, 1) for label in everything), tuple(strides))
    return tensor.viewed(geometry, None if tensor.batch is None else everything.index(labels[tensor.batch]))


def contract(operands: Sequence[tuple[Traced, Labels]], output: Labels) -> Traced:
    """Multiply tensors from left to right, and sum over the labels that the output lacks."""
    everything = list(dict.fromkeys([*output, *(label for _, labels in operands for label in labels)]))
    result, *others = (_aligned(tensor, labels, everything) for tensor, labels in operands)
    hidden = range(len(output), len(everything))
    for at, other in enumerate(others):
        later = {label for _, labels in operands[at + 2 :] for label in labels}
        summed = [axis for axis in hidden if everything[axis] not in later]
        result = _contracted(result, other, summed)
    return result.reduced("sum", hidden, keepdim=False) if hidden else result


def _einsum(equation: str, *tensors: Any) -> Traced:
    if not isinstance(equation, str):
        raise UnsupportedError("with lists of axes")
    operands = tensors[0] if isinstance(tensors[0], tuple) else tensors
    terms, arrow, result = equation.replace(" ", "").replace("...", ".").partition("->")

    def expanded(term: str, hidden: int) -> list[Hashable]:
        return [label for letter in term for label in (range(-hidden, 0) if letter == "." else [letter])]

    pairs = list(zip(operands, terms.split(","), strict=True))
    hidden = [each.ndim - len(term) + 1 if "." in term else 0 for each, term in pairs]
    result = (
        result if arrow else "." + "".join(sorted(each for each in terms if each.isalpha() and terms.count(each) == 1))
    )
    labelled = [(each, expanded(term, size)) for (each, term), size in zip(pairs, hidden, strict=True)]
    return contract(labelled, expanded(result, max(hidden)))


def _matmul(input: Traced, other: Traced) -> Traced:
    left, right = ("...ik" if input.ndim > 1 else "k"), ("...kj" if other.ndim > 1 else "k")
    return _einsum(f"{left},{right}->...{'i' * (input.ndim > 1)}{'j' * (other.ndim > 1)}", input, other)


def _tensordot(a: Traced, b: Traced, dims: Any = 2, out: None = None) -> Traced:
    left, right = (range(-dims, 0), range(dims)) if isinstance(dims, int) else dims
    shared = {axis % b.ndim: other % a.ndim for axis, other in zip(right, left, strict=True)}
    labels = [shared.get(axis, a.ndim + axis) for axis in range(b.ndim)]
    kept = [label for label in (*range(a.ndim), *labels) if label not in shared.values()]
    return contract([(a, range(a.ndim)), (b, labels)], kept)


def _with_bias(result: Traced, bias: Traced | None) -> Traced:
    return result + bias if bias else result


def _addmm(input: Traced, mat1: Traced, other: Traced, beta: float = 1, alpha: float = 1) -> Traced:
    return _matmul(mat1, other) * alpha + (input * beta if beta else 0)


# These are linear in each of their tensors.
PRODUCTS: dict[str, Callable[..., Traced]] = {
    "einsum": _einsum,
    "matmul": _matmul,
    "tensordot": _tensordot,
    "linalg_vecdot": lambda x, y, dim=-1: (x * y).reduced("sum", dim, keepdim=False),
}

AFFINE: dict[str, Callable[..., Traced]] = {
    "linear": lambda input, weight, bias=None: _with_bias(
        _einsum("...k,jk->...j" if weight.ndim > 1 else "...k,k", input, weight), bias
    ),
    "bilinear": lambda input1, input2, weight, bias=None: _with_bias(
        _einsum("...i,kij,...j->...k", input1, weight, input2), bias
    ),
    "addmm": _addmm,
}
