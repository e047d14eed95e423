"""The task `lm`: a language model, which scores text and samples new text."""

from dataclasses import dataclass

from rnnkit.options import WindowOptions, option


@dataclass(frozen=True)
class LanguageModelOptions(WindowOptions):
    """The training options of `lm`."""

    tied: bool = option(False, "Network", "Tie the output weights to the token embeddings.")
    stream: bool = option(False, "Network", "Read the data as one running text, not as one item per line.")
