"""What a decoder looks at while it writes."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rnnkit.features.batch import Array, Batch, Rows
from rnnkit.features.vocabulary import END
from rnnkit.model import Model
from rnnkit.networks.heads.decoder import DecoderHead
from rnnkit.report import steps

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
    """For inputs by their index. There is none for an empty input, or for a model without attention."""
    head, found = model.network.head, []
    if not isinstance(head, DecoderHead) or head.keys is None:
        return []
    for index, input in inputs.items():
        if not (split := model.task.split([input])).size:
            continue
        batch = model.task.batch(split)
        reading = model.network.read(batch)
        # The search's own tokens, since its text could be cut into others. No row depends on a later token.
        written = head.predict(reading, batch)["tokens"].tolist()
        references = Rows.of([[*written[:_MOST_WRITTEN], END]])
        maps: list[Tensor] = []
        head.follow(reading, Batch(batch.inputs, {"references": references}), maps)
        weights = torch.cat(maps)[:, :, :_MOST_WRITTEN].numpy()
        target = [*head.target.symbols.vocabulary.decode(written), steps.END][:_MOST_WRITTEN]
        found.append(Attention(index, list(steps.labels(model, split, weights.shape[-1])), target, weights))
    return found
