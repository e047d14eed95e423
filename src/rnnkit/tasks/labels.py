"""Helpers for class labels: assigning their ids, and turning logits into ranked probabilities."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from rnnkit.batch import Array
from rnnkit.io.examples import Fields, LabelType, show_all
from rnnkit.storage.schema import expect


def with_new(known: Sequence[str], found: Iterable[str]) -> list[str]:
    """Return `known` followed by the other labels of `found`, sorted, so that existing labels keep their ids."""
    return [*known, *sorted(set(found) - set(known))]


def numbering(labels: Sequence[str]) -> dict[str, int]:
    return {label: number for number, label in enumerate(labels)}


def as_given(labels: Sequence[str], kind: LabelType) -> dict[str, Any]:
    """Map each label to its value in the type in which the labels were given."""
    return {label: label if kind == "str" else int(label) if kind == "int" else label == "True" for label in labels}


def common_type(data: LabelType, initial: LabelType | None) -> LabelType:
    """The type of a fine-tuned model's labels, which are strings unless both data sets agree."""
    return data if initial in (None, data) else "str"


def empty_inputs(inputs: Sequence[Any]) -> list[int]:
    """List the indices of the inputs that hold nothing to predict from."""
    return [index for index, input in enumerate(inputs) if _is_empty(input)]


def _is_empty(input: Any) -> bool:
    if isinstance(input, str):
        return not input or input.isspace()
    if isinstance(input, Fields):
        return all(map(_is_empty, input.texts)) and all(value is None for value in input.features.values())
    return isinstance(input, list | np.ndarray) and not len(input)


def listed(labels: Sequence[str]) -> str:
    """Format labels for a message, as their count followed by the first few."""
    return f"{len(labels):,} ({show_all(labels, 8)})"


def expect_distinct(labels: Sequence[str], least: int, most: int) -> None:
    expect(least <= len(labels) == len(set(labels)) <= most, f"{least} to {most} distinct labels")


def softmax(scores: Array) -> Array:
    powers = np.exp(scores - scores.max(axis=1, keepdims=True), dtype=np.float64)
    return powers / powers.sum(axis=1, keepdims=True)


def sigmoid(scores: Array) -> Array:
    return np.exp(-np.logaddexp(0, -scores, dtype=np.float64))


def ranked(labels: Sequence[str] | Array, probabilities: Array, count: int | None = None) -> list[dict[str, float]]:
    """Return a {label: probability} dict per row of `probabilities`, most probable first, cut to `count` entries."""
    order = np.argsort(-probabilities, axis=1, kind="stable")[:, :count]
    names = np.asarray(labels, object)[order].tolist()
    values = probabilities[np.arange(len(order))[:, None], order].tolist()
    return list(map(dict, map(zip, names, values, strict=True)))
