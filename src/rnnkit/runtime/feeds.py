"""Converts a batch's features to the inputs of an exported graph."""

from rnnkit.batch import Array, Inputs
from rnnkit.inputs.base import Features


def feed(features: Features, inputs: Inputs) -> dict[str, Array]:
    """Convert a batch from `features.encode` to the named, padded arrays that an exported ONNX graph takes."""
    return features.graph_inputs(inputs)
