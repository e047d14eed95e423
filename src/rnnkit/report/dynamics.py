"""Probes a network's internals: gradient flow through time, gate and state activations, and attention weights."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from inspect import signature
from itertools import islice
from typing import Any, NamedTuple

import numpy as np
import torch

from rnnkit.batch import Array, starts_of
from rnnkit.model import Model
from rnnkit.network.base import Head
from rnnkit.nn import Ragged, Recurrent

_MAX_DECODED_TOKENS = 60
_DIRECTIONS = ("forward", "backward")

_MAX_STEPS = 2000  # longer sequences are truncated
_SEQUENCES_PER_ITEM = 4
_PROBED_ITEMS = 128
_PROBED_TOKENS = 20_000
_MAX_DISTANCE = 200
_SHOWN_ITEMS = 8
_SHOWN_TOKENS = 300
_SHOWN_VALUES = 1_500_000
_SHOWN_ENTRIES = 256  # of a state that is a matrix


@dataclass(frozen=True)
class GradientFlow:
    """Norms of the final state's gradient with respect to the input 0, 1, 2, ... time steps earlier.

    Each array has one entry per distance, and `items` counts the sequences that are long enough. Norms are relative to
    the norm at distance 0; `low` and `high` are the 10th and 90th percentiles.
    """

    median: Array
    low: Array
    high: Array
    items: Array


@dataclass(frozen=True)
class Activations:
    """Gate and state values recorded on one sequence, as `values[layer][name]` arrays of (time steps, units)."""

    index: int
    tokens: list[str]
    """The label of each time step: its token or note, or for other inputs its time or position."""
    values: dict[str, dict[str, Array]]


class _Encoded(NamedTuple):
    """One sequence that the recurrent layers read: a label for each time step, and the encoder's vectors."""

    labels: list[str]
    vectors: torch.Tensor


@torch.no_grad()
def _sequences(model: Model, input: Any) -> list[_Encoded]:
    tokenized = model.task.split([str(input) if isinstance(input, str) else input])  # running text is read as an item
    data, lengths = model.network.encoder(model.task.batch(tokenized).inputs).steps
    vectors = [each[:_MAX_STEPS].clone() for each in data.split(lengths.tolist())]
    labelled = islice(model.task.step_labels(tokenized, lengths.tolist()).items(), _SEQUENCES_PER_ITEM)
    return [_Encoded(list(islice(labels, _MAX_STEPS)), vectors[at]) for at, labels in labelled if len(vectors[at])]


def _encode_some(model: Model, inputs: Iterable[Any], count: int, budget: int) -> list[tuple[int, _Encoded]]:
    """Run the encoder on inputs until `count` sequences or `budget` time steps. Returns (input index, sequence)."""
    found: list[tuple[int, _Encoded]] = []
    for index, input in enumerate(inputs):
        for sequence in _sequences(model, input):
            found.append((index, sequence))
            if (budget := budget - len(sequence.labels)) <= 0 or len(found) == count:
                return found
    return found


def _as_ragged(found: list[tuple[int, _Encoded]]) -> Ragged:
    vectors = [sequence.vectors for _, sequence in found]
    return Ragged(torch.cat(vectors), torch.tensor(list(map(len, vectors))))


@torch.inference_mode(False)
@torch.enable_grad()
def gradient_flow(model: Model, inputs: Sequence[Any]) -> dict[str, GradientFlow]:
    """Measure, per direction, how the final state's gradient decays over earlier time steps, on sampled inputs."""
    random, stack = np.random.default_rng(0), model.network.stack
    sample = (inputs[at] for at in random.permutation(len(inputs)).tolist())
    if stack is None or not (found := _encode_some(model, sample, _PROBED_ITEMS, _PROBED_TOKENS)):
        return {}
    batch = _as_ragged(found)
    lengths = batch.lengths.numpy()
    firsts = starts_of(lengths)
    x = batch.data.detach().requires_grad_()
    halves = stack(Ragged(x, batch.lengths))[0].data.chunk(stack.directions, dim=1)
    flows = {}
    for name, half, ends, stride in zip(_DIRECTIONS, halves, (firsts + lengths - 1, firsts), (-1, 1), strict=False):
        probe = torch.from_numpy(random.standard_normal((len(ends), half.shape[1]), np.float32))
        (gradient,) = torch.autograd.grad(half[torch.from_numpy(ends)], x, probe, retain_graph=True)
        norms = gradient.double().norm(dim=1).numpy()
        live = norms[ends] > 0  # a ReLU state can be all zeros, and then has no gradient
        if live.any():
            flows[name] = _by_distance(norms, ends[live], lengths[live], stride)
    return flows


def _by_distance(norms: Array, ends: Array, lengths: Array, stride: int) -> GradientFlow:
    reaching = [ends[lengths > distance] for distance in range(min(lengths.max(), _MAX_DISTANCE + 1))]
    ratios = [norms[own + stride * distance] / norms[own] for distance, own in enumerate(reaching)]
    median, low, high = np.array([np.percentile(each, (50, 10, 90)) for each in ratios]).T
    return GradientFlow(median, low, high, np.array(list(map(len, ratios))))


@torch.no_grad()
def activations(model: Model, inputs: Sequence[Any]) -> list[Activations]:
    """Record the gates and states on the first few inputs, up to the number of values that a page can hold."""
    stack = model.network.stack
    if stack is None or not (found := _encode_some(model, inputs, _SHOWN_ITEMS, _SHOWN_ITEMS * _MAX_STEPS)):
        return []
    items: list[Any] = []
    remaining = _SHOWN_VALUES
    for index, (labels, vectors) in found:  # one at a time, since a matrix state at every step takes much memory
        layers = _recorded(stack, Ragged(vectors, torch.tensor([len(vectors)])))
        width = sum(values.shape[1] for named in layers.values() for values in named.values())
        if not (shown := min(len(labels), _SHOWN_TOKENS, max(remaining // width, 0 if items else 1))):
            break
        remaining -= shown * width
        values = {layer: {name: each[:shown].copy() for name, each in named.items()} for layer, named in layers.items()}
        items.append(Activations(index, labels[:shown], values))
    return items


def _recorded(stack: Recurrent, batch: Ragged) -> dict[str, dict[str, Array]]:
    """Run the recurrent layers on a batch, and return each layer's states and gates by their variable names."""
    recording, layers = stack.record(batch), {}
    for at, (cell, states, gates) in enumerate(zip(stack.cells, recording.states, recording.gates, strict=True)):
        names = list(signature(cell.forward).parameters)[1:]
        names = names if len(names) == len(states) else [str(number + 1) for number in range(len(states))]
        named = {f"state {name}": each for name, each in zip(names, states, strict=True)} | gates
        depth, direction = divmod(at, stack.directions)
        layer = f"layer {depth + 1} {_DIRECTIONS[direction]}"
        layers[layer] = {name: _units(each.data.numpy()) for name, each in named.items()}
    return layers


def _units(values: Array) -> Array:
    """Give a recorded value the shape (time steps, units). A large matrix is stood for by evenly spaced entries."""
    if values.ndim == 2:
        return values
    flat = values.reshape(len(values), -1)
    return flat[:, np.linspace(0, flat.shape[1] - 1, min(flat.shape[1], _SHOWN_ENTRIES), dtype=int)]


@dataclass(frozen=True)
class Attention:
    """The decoder's attention weights for one item and the model's own translation of it.

    `weights` is (decoder layers, heads, target, source). Each row sums to 1, and belongs to one token of `target`.
    """

    index: int
    source: list[str]
    target: list[str]
    weights: Array


@torch.no_grad()
def attention_maps(model: Model, inputs: Mapping[int, Any]) -> list[Attention]:
    """Compute attention maps for inputs keyed by index. Empty inputs and models without attention give none."""
    task, network, found = model.task, model.network, []
    for index, input in inputs.items() if type(network.head).attention_map is not Head.attention_map else ():
        if (tokenized := task.split([input])).size:
            batch = task.batch(tokenized)
            if attention := network.head.attention_map(network.read(batch), batch, _MAX_DECODED_TOKENS):
                source = task.step_labels(tokenized, [attention[1].shape[-1]])[0]
                found.append(Attention(index, list(source), *attention))
    return found
