"""An encoder and one step of its decoder, in one graph.

A call with the source encodes it and scores the first token. A call with `previous`, the token just written, goes on
from the `next_` outputs of the call before. Every one of those has the batch on its first axis, so a search can
reorder them all alike.
"""

from collections.abc import Callable
from itertools import chain
from typing import Any

import numpy as np

from rnnkit.export.blocks import LOWEST, Encoded, Steps, apply
from rnnkit.export.builder import Value, arange, branch, constant, graph_input, graph_output, lookup, op
from rnnkit.export.recurrent import recurrent, state_sizes
from rnnkit.features.vocabulary import END
from rnnkit.networks.encoders.symbols import SymbolEncoder
from rnnkit.networks.heads import reconstruction
from rnnkit.networks.heads.decoder import DecoderHead, DecoderLayer
from rnnkit.networks.heads.summary import Summary


def _codes(summary: Summary, places: Value) -> Value:
    return op.Cos(places.astype(np.float32)[..., None] * summary.frequencies + summary.phases) * 2**0.5


def summarised(summary: Summary, steps: Steps, places: Value) -> Value:
    bound = apply(summary.write, steps.data) * _codes(summary, places)
    return _unit_sum(Steps(bound, steps.lengths))


def _unit_sum(steps: Steps) -> Value:
    total = steps.filled().sum(1)
    return total / op.ReduceL2(total, [1]).maximum(1e-12)


def recalled(summary: Summary, vectors: Value, places: Value) -> Value:
    return apply(summary.read, vectors * _codes(summary, places) * summary.write.out_features**0.5)


def _remembered(head: DecoderHead, states: Steps, encoded: Encoded) -> dict[str, Value]:
    steps = Steps(apply(head.joined_norm, apply(head.join, states.data) + encoded.steps.data), states.lengths)
    memory = {"summary": summarised(head.summary, steps, arange(steps.data.size(1)))}
    if head.keys is not None:
        memory |= {"keys": apply(head.keys, steps.filled()), "values": steps.filled(), "key_counts": steps.lengths}
    if isinstance(head, reconstruction.TextReconstruction) and encoded.words:
        memory["topic"] = _unit_sum(Steps(lookup(head.topic.table, encoded.words), steps.lengths))
    return memory


def _attended(layer: DecoderLayer, queries: Value, memory: dict[str, Value]) -> Value:
    """`queries` are (batch, 1, width)."""
    size = layer.norm.normalized_shape[0] // layer.heads
    queries, keys, values = (
        each.reshape(0, 0, layer.heads, size).transpose(0, 2, 1, 3)
        for each in (queries, memory["keys"], memory["values"])
    )
    mask = Steps(memory["keys"], memory["key_counts"]).mask[:, None, None]
    weights = op.Softmax(op.Where(mask, queries @ keys.transpose(0, 1, 3, 2) * size**-0.5, LOWEST), axis=-1)
    return (weights @ values).reshape(0, 1, -1)


def translator(head: DecoderHead, read: Callable[[], tuple[Steps, Encoded]]) -> None:
    """`read` declares the source's inputs, and gives what the head reads of it."""
    layers: Any = head.layers
    states = state_sizes(*(layer.recurrent for layer in layers))
    sizes = dict(chain.from_iterable(each.items() for each in states))
    shapes: dict[str, Any] = {"position": (), "summary": (head.summary.write.out_features,)}
    if head.keys is not None:
        shapes |= dict.fromkeys(("keys", "values"), ("steps", head.keys.out_features)) | {"key_counts": ()}
    if isinstance(head, reconstruction.TextReconstruction):
        shapes["topic"] = head.topic.table.shape[1:]
    shapes |= {name: (size,) for name, size in sizes.items()}

    def going_on() -> list[Value]:
        declared = {"previous": (), **shapes}.items()
        return [graph_input(name, "float32" if shape else "int64", "batch", *shape) for name, shape in declared]

    def starting() -> list[Value]:
        memory = _remembered(head, *read())
        batch = memory["summary"].size(0)
        zeros = (constant(0.0).expand(batch, size) for size in sizes.values())
        return [constant(END).expand(batch), constant(0).expand(batch), *memory.values(), *zeros]

    previous, *values = branch("previous", going_on, starting)
    held = dict(zip(shapes, values, strict=True))
    embedded = op.Slice(lookup(head.output.weight, previous), [-1], [-(2**31)], [1], [-1]) * SymbolEncoder.gain
    x = (embedded + recalled(head.summary, held["summary"], held["position"]))[:, None]
    one = constant(1).expand(previous.size(0))
    for layer, names in zip(layers, states, strict=True):
        output, (final,) = recurrent(
            layer.recurrent, Steps(apply(layer.norm, x), one), [[held[name] for name in names]]
        )
        held.update(zip(names, final, strict=True))
        x = x + output.data
        if layer.query is not None:
            x = x + apply(layer.context, _attended(layer, apply(layer.query, x), held))
    logits = apply(head.output, apply(head.norm, x[:, 0]))
    graph_output("log_probs", op.LogSoftmax(logits, axis=-1), ("batch", head.output.out_features))
    for name, value in (held | {"position": held["position"] + 1}).items():
        graph_output(f"next_{name}", value, ("batch", *shapes[name]))
    if "topic" in held:
        vectors = op.Concat(held["topic"], held["summary"], axis=1) * 0.5**0.5
        graph_output("vectors", vectors, ("batch", sum(shapes[name][0] for name in ("topic", "summary"))))


def frame_coder(head: reconstruction.FrameReconstruction, states: Steps) -> None:
    """Gives the recordings' `vectors` and, to a call with `decoded_lengths`, so many frames decoded from each."""

    def places(time: Value, lengths: Value) -> Value:
        shares = (arange(time).astype(np.float32) + 0.5) * reconstruction._SLOTS
        return shares / lengths.maximum(1).astype(np.float32)[:, None]

    def decoded() -> list[Value]:
        lengths = graph_input("decoded_lengths", "int64", "batch")
        x = recalled(head.summary, vector[:, None], places(lengths.max().maximum(1), lengths))
        return [apply(head.output, recurrent(head.recurrent, Steps(x, lengths))[0].data) * head.deviation + head.mean]

    vector = summarised(head.summary, states, places(states.data.size(1), states.lengths))
    (frames,) = branch("decoded_lengths", decoded, lambda: [constant(0.0).expand(vector.size(0), 0, len(head.mean))])
    graph_output("vectors", vector, ("batch", head.summary.write.out_features))
    graph_output("decoded", frames, ("batch", "decoded_time", len(head.mean)))
