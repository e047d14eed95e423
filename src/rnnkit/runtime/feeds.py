"""A batch's features as the inputs of an exported graph."""

from rnnkit.batch import Array, Inputs
from rnnkit.inputs.base import Features


def feed(features: Features, inputs: Inputs) -> dict[str, Array]:
    """The padded arrays, by name, for `inputs` that `features` made."""
    return features.graph_inputs(inputs)
