"""rnnkit's layers and torch.nn's, each as a user would call it."""

import copy
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import rnnkit.nn
from benchmarks.layers.cases import Contender, Problem
from rnnkit.kernels.precision import Precision

TOLERANCES = {"float32": 1e-4, "bfloat16": 0.03, "int8": 0.1}


def differentiated(forward: Callable[[Tensor], Tensor], x: Tensor, weights: Any, gradient: Tensor) -> Callable[[], Any]:
    """A training step: the output, then the gradients of the input and of the weights."""
    leaves = [x.detach().requires_grad_(), *weights]

    def run() -> list[Tensor]:
        output = forward(leaves[0])
        return [output, *torch.autograd.grad(output, leaves, gradient)]

    return run


def _runner(problem: Problem, forward: Callable[[Tensor], Tensor], x: Tensor, weights: Any, gradient: Tensor) -> Any:
    if problem.case.training:
        return differentiated(forward, x, weights, gradient)
    return torch.no_grad()(lambda: [forward(x)])


def _padded(problem: Problem, layer: Any, bfloat16: bool = False, **arguments: Any) -> Contender:
    def forward(x: Tensor) -> Tensor:
        with torch.autocast("cpu", torch.bfloat16) if bfloat16 else nullcontext():
            return layer(x, **arguments)[0]

    run = _runner(problem, forward, problem.x, layer.parameters(), problem.gradient)
    return Contender(run, tolerance=TOLERANCES["bfloat16" if bfloat16 else "float32"])


def _packed(problem: Problem, layer: Any) -> Contender:
    """Packing and unpacking are not timed."""
    x, gradient = (
        pack_padded_sequence(each, problem.lengths, enforce_sorted=False) for each in (problem.x, problem.gradient)
    )

    def forward(data: Tensor) -> Tensor:
        return layer(x._replace(data=data))[0].data

    def read(result: list[Tensor]) -> list[Tensor]:
        return [pad_packed_sequence(x._replace(data=each))[0] for each in result[:2]] + result[2:]

    return Contender(_runner(problem, forward, x.data, layer.parameters(), gradient.data), read)


def _accelerated(problem: Problem) -> Any:
    return rnnkit.nn.accelerate(copy.deepcopy(problem.layer), quiet=True)


def torch_layer(problem: Problem, bfloat16: bool = False) -> Contender:
    """On a PackedSequence if the lengths differ."""
    return _packed(problem, problem.layer) if problem.case.ragged else _padded(problem, problem.layer, bfloat16)


def rnnkit_layer(problem: Problem, bfloat16: bool = False) -> Contender:
    """Called exactly as `torch_layer` calls torch.nn's."""
    layer = _accelerated(problem)
    return _packed(problem, layer) if problem.case.ragged else _padded(problem, layer, bfloat16)


def rnnkit_with_lengths(problem: Problem) -> Contender:
    return _padded(problem, _accelerated(problem), lengths=problem.lengths)


def rnnkit_frozen(problem: Problem, precision: Precision = "float32") -> Contender:
    frozen, x = _accelerated(problem).freeze(precision), problem.x
    return Contender(lambda: [frozen(x)[0]], tolerance=TOLERANCES[precision])


def torch_reversed_by_hand(problem: Problem) -> Contender:
    """Two one-way layers on padded input, the second on each row reversed. It keeps oneDNN's fused LSTM in use."""
    case, weights = problem.case, problem.layer.state_dict()
    layers = [type(problem.layer)(case.hidden, case.hidden) for _ in range(2)]
    for layer, suffix in zip(layers, ("", "_reverse"), strict=True):
        layer.load_state_dict({name: weights[name + suffix] for name in layer.state_dict()})
    time = torch.arange(case.steps)[:, None]
    mirrored = torch.where(time < problem.lengths, problem.lengths - 1 - time, time)
    rows, mask = (mirrored * case.batch + torch.arange(case.batch)).flatten(), problem.mask.float()

    def reverse(x: Tensor) -> Tensor:
        return x.flatten(0, 1).index_select(0, rows).view_as(x)

    def forward(x: Tensor) -> Tensor:
        return torch.cat([layers[0](x)[0], reverse(layers[1](reverse(x))[0])], -1) * mask

    parameters = [each for layer in layers for each in layer.parameters()]
    return Contender(_runner(problem, forward, problem.x, parameters, problem.gradient))
