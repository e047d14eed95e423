"""Converts a batch's features to the inputs of an exported graph."""

from rnnkit.batch import Array, Inputs
from rnnkit.inputs.base import Features


def feed(features: Features, inputs: Inputs) -> dict[str, Array]:
    """Convert `inputs`, which `features` made, to the graph's padded input arrays, by name."""
    return features.graph_inputs(inputs)
