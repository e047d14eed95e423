"""Inside the recurrent stack: how far its gradient reaches, and what its gates and states do on an input."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from inspect import signature
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from rnnkit.batch import Array, starts_of
from rnnkit.model import Model
from rnnkit.nn import Ragged, Recurrent

_DIRECTIONS = ("forward", "backward")

_LONGEST = 2000  # steps of an item that are read
_SEQUENCES_PER_ITEM = 4
_PROBED_ITEMS = 128
_PROBED_TOKENS = 20_000
_FARTHEST = 200
_SHOWN_ITEMS = 8
_SHOWN_TOKENS = 300
_SHOWN_VALUES = 1_500_000


@dataclass(frozen=True)
class GradientFlow:
    """The gradient of the state that has read a whole item, at the input 0, 1, 2, ... steps before its last.

    Each array has an entry for each distance, over the `items` that are long enough. Norms are relative to that at
    distance 0; `low` and `high` are the 10th and 90th percentiles.
    """

    median: Array
    low: Array
    high: Array
    items: Array


@dataclass(frozen=True)
class Activations:
    """One sequence of an item. `values[layer][name]` is (steps, units), for a layer such as "layer 1 forward"."""

    index: int
    tokens: list[str]
    """The label of each step: its token or note, or its time or place in other inputs."""
    values: dict[str, dict[str, Array]]


class Steps(NamedTuple):
    """One sequence that the recurrent layers read: a label for each time step, and the encoder's vectors."""

    labels: list[str]
    vectors: torch.Tensor


@torch.no_grad()
def _sequences(model: Model, input: Any) -> list[Steps]:
    tokenized = model.task.split([str(input) if isinstance(input, str) else input])  # running text is read as an item
    data, lengths = model.network.encoder(model.task.batch(tokenized).inputs).steps
    vectors = [each[:_LONGEST].clone() for each in data.split(lengths.tolist())]
    labelled = islice(model.task.step_labels(tokenized, lengths.tolist()).items(), _SEQUENCES_PER_ITEM)
    return [Steps(list(islice(labels, _LONGEST)), vectors[at]) for at, labels in labelled if len(vectors[at])]


def _gathered(model: Model, inputs: Iterable[Any], count: int, budget: int) -> list[tuple[int, Steps]]:
    """The first `count` sequences that have steps, or as many as fill the budget, each with its input's index."""
    found: list[tuple[int, Steps]] = []
    for index, input in enumerate(inputs):
        for steps in _sequences(model, input):
            found.append((index, steps))
            if (budget := budget - len(steps.labels)) <= 0 or len(found) == count:
                return found
    return found


def _joined(found: list[tuple[int, Steps]]) -> Ragged:
    vectors = [steps.vectors for _, steps in found]
    return Ragged(torch.cat(vectors), torch.tensor(list(map(len, vectors))))


@torch.inference_mode(False)
@torch.enable_grad()
def gradient_flow(model: Model, inputs: Sequence[Any]) -> dict[str, GradientFlow]:
    """For each direction, on a seeded sample of the inputs. The state is projected on a random vector for each."""
    random, stack = np.random.default_rng(0), model.network.stack
    sample = (inputs[at] for at in random.permutation(len(inputs)).tolist())
    if stack is None or not (found := _gathered(model, sample, _PROBED_ITEMS, _PROBED_TOKENS)):
        return {}
    steps = _joined(found)
    lengths = steps.lengths.numpy()
    firsts = starts_of(lengths)
    x = steps.data.detach().requires_grad_()
    halves = stack(Ragged(x, steps.lengths))[0].data.chunk(stack.directions, dim=1)
    flows = {}
    for name, half, ends, back in zip(_DIRECTIONS, halves, (firsts + lengths - 1, firsts), (-1, 1), strict=False):
        probe = torch.from_numpy(random.standard_normal((len(ends), half.shape[1]), np.float32))
        (gradient,) = torch.autograd.grad(half[torch.from_numpy(ends)], x, probe, retain_graph=True)
        norms = gradient.double().norm(dim=1).numpy()
        live = norms[ends] > 0  # a rectifier's state can be all zeros, and then has no gradient
        if live.any():
            flows[name] = _by_distance(norms, ends[live], lengths[live], back)
    return flows


def _by_distance(norms: Array, ends: Array, lengths: Array, back: int) -> GradientFlow:
    reaching = [ends[lengths > distance] for distance in range(min(lengths.max(), _FARTHEST + 1))]
    ratios = [norms[own + back * distance] / norms[own] for distance, own in enumerate(reaching)]
    median, low, high = np.array([np.percentile(each, (50, 10, 90)) for each in ratios]).T
    return GradientFlow(median, low, high, np.array(list(map(len, ratios))))


@torch.no_grad()
def activations(model: Model, inputs: Sequence[Any]) -> list[Activations]:
    """For the first few inputs, as far as a page can hold their values."""
    stack = model.network.stack
    if stack is None or not (found := _gathered(model, inputs, _SHOWN_ITEMS, _SHOWN_ITEMS * _LONGEST)):
        return []
    steps = _joined(found)
    layers = _recorded(stack, steps)
    width = sum(values.shape[1] for named in layers.values() for values in named.values())
    items, room = [], max(_SHOWN_VALUES // width, 1)
    for (index, (own, _)), first in zip(found, starts_of(steps.lengths.numpy()).tolist(), strict=True):
        if shown := min(len(own), _SHOWN_TOKENS, room):
            room -= shown
            values = {
                layer: {name: each[first : first + shown].copy() for name, each in named.items()}
                for layer, named in layers.items()
            }
            items.append(Activations(index, own[:shown], values))
    return items


def _recorded(stack: Recurrent, steps: Ragged) -> dict[str, dict[str, Array]]:
    """Every state and gate of every layer, under the names that the cell's `forward` gives them."""
    recording, layers = stack.record(steps), {}
    for at, (cell, states, gates) in enumerate(zip(stack.cells, recording.states, recording.gates, strict=True)):
        names = list(signature(cell.forward).parameters)[1:]
        names = names if len(names) == len(states) else [str(number + 1) for number in range(len(states))]
        named = {f"state {name}": each for name, each in zip(names, states, strict=True)} | gates
        depth, direction = divmod(at, stack.directions)
        layer = f"layer {depth + 1} {_DIRECTIONS[direction]}"
        layers[layer] = {name: each.data.numpy() for name, each in named.items()}
    return layers
