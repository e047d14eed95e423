"""The network that answers questions. Its lines are the batch's distinct sentences, questions and choices."""

from collections.abc import Callable
from typing import Any

import numpy as np

from rnnkit.export.blocks import LOWEST, Steps, apply, max_pool
from rnnkit.export.builder import Value, graph_input, graph_output, lookup, op
from rnnkit.export.media import media
from rnnkit.export.recurrent import recurrent
from rnnkit.features.questions import CODE_SIZE, QuestionFeatures
from rnnkit.networks.encoders.questions import VECTOR_SCALE, QuestionEncoder
from rnnkit.networks.heads.reader import MATCH_GAIN, POINTER_GAIN, ROLE_LIMIT, ReaderHead


def reader(
    encoder: QuestionEncoder, head: ReaderHead, features: QuestionFeatures, stack: Callable[[Steps], Steps]
) -> None:
    """`stack` is all that lies between the encoder and the head."""
    tokens = stack(_encoded(encoder))
    lines = apply(head.project, max_pool(tokens))
    questions = graph_input("questions", "int64", "batch")
    question = lines[questions]
    if features.frames is None:
        sentences = graph_input("sentences", "int64", "batch", "sentence_counts")
        steps = Steps(lines[sentences], graph_input("sentence_counts", "int64", "batch"))
        slots = _slots(head, tokens)
        final, _ = _hops(head, steps, question, slots[sentences], slots[questions][:, None])
        found, word = final[:, : head.width], final[:, head.width :]
    else:
        contexts, read = (
            graph_input("contexts", "int64", "batch"),
            stack(media(encoder.media, features.frames.framer, items="media")),
        )
        steps = Steps(apply(head.project, read.data)[contexts], read.lengths[contexts])
        final, hidden = _hops(head, steps, question, None, None)
        found, word = op.Concat(final, max_pool(Steps(hidden, steps.lengths)), axis=1), None
    summary = op.Relu(apply(head.summary, op.Concat(question, found, axis=1)))

    candidates = graph_input("candidates", "int64", "batch", "candidate_counts", 5)
    own_lines, firsts, lasts, numbers, are_choices = (candidates[..., column] for column in range(5))
    known, choosing = apply(head.known, summary), are_choices.astype(np.float32)
    scores = op.GatherElements(known, numbers, axis=1)
    if word is not None:
        codes = graph_input("candidate_codes", "float32", "batch", "candidate_counts", CODE_SIZE)
        scores = scores + POINTER_GAIN * _dots(word, codes)
    if head.edges is not None:
        edges, starts = apply(head.edges, tokens.data).reshape(-1, 2 * head.width), own_lines * tokens.data.size(1)
        kinds = edges[:, : head.width][starts + firsts] + edges[:, head.width :][starts + lasts]
        scores = scores + _dots(question, kinds) * (1 - choosing)
    if head.choices is not None:
        scores = scores + _dots(apply(head.choices, summary), lines[own_lines]) * choosing
    real = Steps(scores, graph_input("candidate_counts", "int64", "batch")).mask
    graph_output("scores", op.Where(real, scores, LOWEST), ("batch", "candidate_counts"))
    graph_output("known", known[:, 1:], ("batch", len(features.answers)))
    if head.counts is not None:
        graph_output("counts", apply(head.counts, summary), ("batch", head.counts.out_features))


def _encoded(encoder: QuestionEncoder) -> Steps:
    vectors = lookup(encoder.table, graph_input("tokens", "int64", "lines", "words"))
    if encoder.projection is not None:
        pretrained = graph_input("vectors", "float32", "lines", "words", encoder.projection.in_features)
        vectors = vectors + apply(encoder.projection, pretrained * VECTOR_SCALE)
    return Steps(vectors, graph_input("line_lengths", "int64", "lines"))


def _slots(head: ReaderHead, tokens: Steps) -> Value:
    """(lines, SLOTS, CODE_SIZE)"""
    cues, codes = (
        graph_input(name, "float32", "lines", "words", size) for name, size in (("cues", 2), ("codes", CODE_SIZE))
    )
    roles = op.Clip(apply(head.roles, tokens.data) + cues @ head.cues, -ROLE_LIMIT, ROLE_LIMIT)
    weights = Steps(op.Exp(roles), tokens.lengths).filled()
    return (weights / weights.sum(1, keepdims=True).maximum(1e-30)).transpose(0, 2, 1) @ codes


def _hops(
    head: ReaderHead, steps: Steps, question: Value, slots: Value | None, asked: Value | None
) -> tuple[Value, Value]:
    """The last hop's final state and features. `slots` are each step's and `asked` the question's, over a text."""
    x, width, gates = steps.data, head.width, []
    query = question = op.Expand(question[:, None], op.Shape(x))
    matches = first_matches = slots and asked and _matches(slots, asked)
    hop: Any
    for hop in head.hops:
        if slots is None or matches is None:
            features = op.Relu(apply(hop.hidden, op.Concat(x, query, x * query, axis=2)))
            inputs = [features, op.Sigmoid(apply(hop.choose, features))]
        else:
            matched = apply(hop.matched, matches)
            features = op.Relu(
                apply(hop.hidden, op.Concat(x, query, x * (query + matched[..., :width]), matches, axis=2))
            )
            chosen = apply(hop.choose, features)
            offered = (op.Softmax(chosen[..., 1:], axis=-1)[..., None] * slots).sum(2)
            inputs = [features, op.Sigmoid(chosen[..., :1] + matched[..., width:]), offered]
        gates.append(inputs[1])
        output, final = recurrent(hop.reduce, Steps(op.Concat(*inputs, axis=2), steps.lengths))
        states = output.data.reshape(0, 0, len(final), -1)
        query = question + states[..., :width].sum(2)
        if slots and first_matches:
            matches = op.Concat(first_matches, _matches(slots, states[..., width:]), axis=2)
    graph_output("gates", op.Concat(*gates, axis=2), ("batch", "steps", len(gates)))
    graph_output("steps", steps.lengths, ("batch",))
    return op.Concat(*(state for (state,) in final), axis=1), features


def _matches(slots: Value, others: Value) -> Value:
    return (slots @ others.transpose(0, 1, 3, 2)).reshape(0, 0, -1) * MATCH_GAIN


def _dots(vectors: Value, others: Value) -> Value:
    """Of each item's vector with each of its others."""
    return (vectors[:, None] * others).sum(2)
