from dataclasses import dataclass

from rnnkit.options import FeatureOptions, option


@dataclass(frozen=True)
class TagOptions(FeatureOptions):
    """The training options of `tag`."""

    neighbours: bool = option(
        False, "Network", "Add the words on either side to a word's features. Default: if many words are rare."
    )
    recall_bias: float | None = option(
        None, "Training", "Lowers the score of the tag O, to find more spans. Default: chosen on validation data."
    )
