"""The task `translate`: sequence-to-sequence from text or audio to text, such as translation or pronunciation."""

from dataclasses import dataclass

from rnnkit.options import BeamDecoding, DecoderOptions, Unit, option


@dataclass(frozen=True)
class TranslateOptions(DecoderOptions):
    """The training options of `translate`."""

    target_unit: Unit | None = option(None, "Network", "How to split the output text into tokens.")
    attention: bool = option(True, "Network", "Let the decoder attend to each time step of the input.")


@dataclass(frozen=True)
class TranslateDecoding(BeamDecoding):
    """The prediction options of `translate`."""

    n_best: int = option(1, "Decoding", "Give this many translations.", ge=1, le=1000)
    length_penalty: float = option(0.6, "Decoding", "Rank by log probability / length to this power.", ge=0, le=4)
