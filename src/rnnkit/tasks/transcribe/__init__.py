"""The task `transcribe`: speech recognition, with the time of each word."""

from dataclasses import dataclass
from typing import Any

from rnnkit.options import BeamDecoding, option


@dataclass(frozen=True)
class TranscribeDecoding(BeamDecoding):
    """The prediction options of `transcribe`."""

    lm: Any = option(None, "Decoding", "An rnnkit language model to use in the beam search.", model_for="lm")
    lm_weight: float | None = option(
        None, "Decoding", "Weight of --lm, or else of the training words; 0 uses neither. Default: tuned.", ge=0
    )
