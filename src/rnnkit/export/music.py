"""The encoder and the head of music."""

from typing import Any

import numpy as np

from rnnkit.export.blocks import Steps, apply
from rnnkit.export.builder import Value, constant, graph_input, graph_output, lookup, op
from rnnkit.features.events import FIELDS
from rnnkit.features.notes import NoteFeatures
from rnnkit.networks.encoders.notes import NoteEncoder
from rnnkit.networks.heads.notes import NoteHead


def notes(encoder: NoteEncoder) -> Steps:
    tokens = graph_input("tokens", "int64", "batch", "time", "columns")
    return Steps(lookup(encoder.embeddings, tokens).sum(2), graph_input("lengths", "int64", "batch"))


def next_event(head: NoteHead, features: NoteFeatures, states: Steps) -> None:
    """Gives each field's distribution, which depends on the `clues` of the fields before it, and scores `events`."""
    known, guided = head._clues_before, head._guides_before
    events, guides, clues = (
        graph_input(name, "int64", "batch", "time", width)
        for name, width in (("events", len(features.fields)), ("guides", guided[-1]), ("clues", known[-1]))
    )
    scores = []
    for number, (field, layer) in enumerate(zip(features.fields, head.fields, strict=True)):
        told = lookup(head.clues, clues[..., : known[number]]).sum(2) if known[number] else None
        log_probs = op.LogSoftmax(_logits(layer, states.data, told, guides[..., guided[number] :]), axis=-1)
        graph_output(f"{FIELDS[field]}_log_probs", log_probs, ("batch", "time", None))
        scores.append(op.GatherElements(log_probs, events[..., number : number + 1], axis=2))
    graph_output("log_probs", op.Concat(*scores, axis=2).sum(2), ("batch", "time"))


def _logits(layer: Any, states: Value, told: Value | None, guides: Value) -> Value:
    hidden = apply(layer.hidden, states)
    hidden = op.Relu(hidden if told is None else hidden + told)
    echoed = guides[..., :1].equals(np.arange(layer.values.out_features))
    logits = apply(layer.values, hidden) + op.Where(echoed, apply(layer.echo, hidden), 0.0)
    for number, leaps in enumerate(layer.leaps, 1):
        intervals = constant(layer.intervals.numpy().astype(np.int16))[guides[..., number]]
        logits = logits + op.GatherElements(apply(leaps, hidden), intervals.astype(np.int64), axis=2)
    return logits if layer.order is None else logits + constant(layer.order.numpy())[guides[..., 1]]
