"""The task `answer`: question answering, open or multiple-choice, about a text, a recording or an image."""

from dataclasses import dataclass
from typing import Any

from rnnkit.options import FeatureOptions, TopDecoding, option

_TRANSCRIBER = "For answer: a transcribe model that turns spoken passages into text."


@dataclass(frozen=True)
class AnswerOptions(FeatureOptions):
    """The training options of `answer`."""

    hops: int = option(3, "Network", "Passes of the reader over the context. Default: 3 for text, else 1.", ge=1, le=16)
    transcriber: Any = option(None, "Training", _TRANSCRIBER, model_for="transcribe", saved=False)


@dataclass(frozen=True)
class AnswerDecoding(TopDecoding):
    """The prediction options of `answer`."""

    transcriber: Any = option(None, "Decoding", _TRANSCRIBER, model_for="transcribe")
