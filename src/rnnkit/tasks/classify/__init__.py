"""The task `classify`: single-label or multi-label classification of a text, recording, series, image or video."""

from dataclasses import dataclass

from rnnkit.options import FeatureOptions, option


@dataclass(frozen=True)
class ClassifyOptions(FeatureOptions):
    """The training options of `classify`."""

    balance: bool = option(False, "Training", "Give every class the same total weight in the loss.")
