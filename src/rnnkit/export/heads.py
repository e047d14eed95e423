"""The simpler heads. Each adds to the graph the outputs that its `predict` gives."""

import numpy as np

from rnnkit.export import crf
from rnnkit.export.blocks import Encoded, Steps, affine, apply, groups, max_pool, paired
from rnnkit.export.builder import Value, arange, graph_output, op, weight
from rnnkit.networks.heads import spans
from rnnkit.networks.heads.ctc import CTCHead
from rnnkit.networks.heads.items import ItemHead
from rnnkit.networks.heads.next_token import NextTokenHead
from rnnkit.networks.heads.tags import TagHead
from rnnkit.networks.parts import StepScores
from rnnkit.tasks.transcribe import SLOTS


def _step_scores(layer: StepScores, states: Steps, encoded: Encoded) -> Value:
    scores = apply(layer.from_states, states.data)
    return scores if layer.from_inputs is None else scores + apply(layer.from_inputs, encoded.steps.data)


def items(head: ItemHead, states: Steps, encoded: Encoded) -> None:
    shape = "batch", head.output.out_features
    graph_output("scores", apply(head.output, max_pool(states)), shape)
    if (direct := encoded.direct) is not None:
        if head.mixtures is not None:
            direct = op.Concat(direct, direct @ head.mixtures, axis=1)
        graph_output("direct", direct + head.direct_bias, shape)


def tags(head: TagHead, states: Steps, encoded: Encoded) -> None:
    best, confidence = crf.decode(head.crf, Steps(_step_scores(head.output, states, encoded), states.lengths))
    graph_output("tags", best, ("batch", "time"))
    graph_output("confidence", confidence, ("batch", "time"))
    if head.item is not None:
        items(head.item, states, encoded)


def keywords(head: spans.SpanHead, states: Steps, encoded: Encoded) -> None:
    assert encoded.words is not None
    (width, size), time = head.widths.shape, states.data.size(1)
    parts = op.Pad(_step_scores(head.parts, states, encoded), [0, 0, 0, 0, width, 0])
    first, last, inside = (parts[..., start : start + size] for start in range(0, 3 * size, size))
    words = op.Pad(op.Where(states.mask, encoded.words, -1), [0, 0, 0, width], -1)
    places, phrases = arange(time), arange(states.data.size(0))[:, None]

    total = first[:, :time] + op.Exp(places.astype(np.float32) / -spans.OPENING)[:, None] * head.early
    columns = []
    for extra in range(width):
        ends = places + extra
        phrases, repeats = groups(paired(phrases, words[:, ends]))
        total = total + inside[:, ends]
        repeated = (op.Log(repeats) * spans.REPEAT_GAIN)[..., None] * head.repeated
        hidden = op.Relu(total + last[:, ends] + weight(head.widths[extra]) + repeated)
        chance = op.Sigmoid(affine(hidden, head.weight[None], head.bias))
        columns.append(op.Where((ends < states.lengths[:, None])[..., None], chance, 0.0))
    graph_output("spans", op.Concat(*columns, axis=2), ("batch", "time", width))


def next_token(head: NextTokenHead, states: Steps) -> None:
    """Unlike `predict`, this scores the whole vocabulary, so that the graph can also write."""
    weights = head.weights if head._tied[0] is None else head._tied[0].embeddings
    assert weights is not None
    logits = affine(states.data if head.projection is None else apply(head.projection, states.data), weights, head.bias)
    graph_output("log_probs", op.LogSoftmax(logits, axis=-1), ("batch", "time", len(head.bias)))


def alignments(head: CTCHead, states: Steps) -> None:
    """Unlike `predict`, this scores the whole alphabet, for any search."""
    symbols = head.output.out_features // SLOTS
    scores = apply(head.output, states.data).reshape(0, 0, symbols, SLOTS).transpose(0, 1, 3, 2).reshape(0, -1, symbols)
    graph_output("log_probs", op.LogSoftmax(scores, axis=-1), ("batch", "slots", symbols))
    graph_output("slots", states.lengths * SLOTS, ("batch",))
