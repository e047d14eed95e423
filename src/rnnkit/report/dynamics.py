"""Inside the recurrent stack: how far its gradient reaches, and what its gates and states do on a text."""

from collections.abc import Sequence
from dataclasses import dataclass
from inspect import signature

import numpy as np
import torch

from rnnkit.data.examples import Text
from rnnkit.features.batch import Array, lengths_of, starts_of
from rnnkit.model import Model
from rnnkit.nn import Ragged, Recurrent

_DIRECTIONS = ("forward", "backward")
_START = "▸"

_LONGEST = 2000  # tokens of an item that are read
_PROBED_ITEMS = 128
_PROBED_TOKENS = 20_000
_FARTHEST = 200
_SHOWN_ITEMS = 8
_SHOWN_TOKENS = 300
_SHOWN_VALUES = 3_000_000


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
    """One item. `values[layer][name]` is (tokens, units), for a layer such as "layer 1 forward"."""

    index: int
    tokens: list[str]
    values: dict[str, dict[str, Array]]


def _encoded(model: Model, texts: Sequence[Text], budget: int) -> tuple[list[list[str]], Ragged]:
    """The tokens that the steps read, and the stack's input, for the first of the texts that fit in the budget."""
    texts = [str(text) if isinstance(text, str) else text for text in texts]  # a passage of running text is read alone
    split = model.task.split(texts)
    tokens = [each[:_LONGEST] for each in split.steps]
    tokens = tokens[: int(np.sum(starts_of(lengths_of(tokens)) < budget))]
    batch = model.task.batch(split._replace(inputs=texts[: len(tokens)], steps=tokens))
    with torch.no_grad():
        steps = model.network.encoder(batch.inputs).steps
    # A language model's first step reads a boundary.
    return [[_START] * (size - len(own)) + own for own, size in zip(tokens, steps.lengths.tolist(), strict=True)], steps


@torch.inference_mode(False)
@torch.enable_grad()
def gradient_flow(model: Model, texts: Sequence[Text]) -> dict[str, GradientFlow]:
    """For each direction, on a seeded sample of the texts. The state is projected on a random vector for each."""
    if (stack := model.network.stack) is None:
        return {}
    random = np.random.default_rng(0)
    _, steps = _encoded(model, [texts[at] for at in random.permutation(len(texts))[:_PROBED_ITEMS]], _PROBED_TOKENS)
    lengths = steps.lengths.numpy()
    firsts, lengths = starts_of(lengths)[lengths > 0], lengths[lengths > 0]
    if not len(lengths):
        return {}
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
def activations(model: Model, texts: Sequence[Text]) -> list[Activations]:
    """For the first few texts, as far as a page can hold their values."""
    if (stack := model.network.stack) is None:
        return []
    tokens, steps = _encoded(model, texts[:_SHOWN_ITEMS], _SHOWN_ITEMS * _LONGEST)
    layers = _recorded(stack, steps)
    width = sum(values.shape[1] for named in layers.values() for values in named.values())
    items, room = [], max(_SHOWN_VALUES // width, 1)
    for index, (own, first) in enumerate(zip(tokens, starts_of(steps.lengths.numpy()).tolist(), strict=True)):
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
