"""What a decoder looks at while it writes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from rnnkit.batch import Array
from rnnkit.model import Model
from rnnkit.network.base import Head

_MOST_WRITTEN = 60


@dataclass(frozen=True)
class Attention:
    """One item and the model's own translation of it.

    `weights` is (decoder layers, heads, target, source). A row adds up to 1, and is what the head read in order to
    choose that token of `target`.
    """

    index: int
    source: list[str]
    target: list[str]
    weights: Array


@torch.no_grad()
def attention_maps(model: Model, inputs: Mapping[int, Any]) -> list[Attention]:
    """The maps for these inputs, by their index. There is none for an empty input, or without attention."""
    task, network, found = model.task, model.network, []
    for index, input in inputs.items() if type(network.head).attention_map is not Head.attention_map else ():
        if (tokenized := task.split([input])).size:
            batch = task.batch(tokenized)
            if attention := network.head.attention_map(network.read(batch), batch, _MOST_WRITTEN):
                source = task.step_labels(tokenized, [attention[1].shape[-1]])[0]
                found.append(Attention(index, list(source), *attention))
    return found
