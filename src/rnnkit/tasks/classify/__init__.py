"""The task `classify`: a label, or several, for a whole item."""

from dataclasses import dataclass

from rnnkit.options import FeatureOptions, option


@dataclass(frozen=True)
class ClassifyOptions(FeatureOptions):
    balance: bool = option(False, "Training", "Give every class the same total weight in the loss.")
