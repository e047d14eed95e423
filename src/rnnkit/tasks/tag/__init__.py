from dataclasses import dataclass

from rnnkit.options import FeatureOptions, option


@dataclass(frozen=True)
class TagOptions(FeatureOptions):
    """The training options of `tag`."""

    swap_spans: float = option(
        0.0, "Training", "The probability that training replaces a span by another of its type.", ge=0, le=1
    )
    recall_bias: float | None = option(
        None, "Training", "Lowers the score of the tag O, to find more spans. Default: chosen on validation data."
    )
