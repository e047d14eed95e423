"""The task `embed`: a vector for a text or a recording, learned by a sequence auto-encoder (Dai and Le 2015)."""

from dataclasses import dataclass

from rnnkit.options import BeamDecoding, option


@dataclass(frozen=True)
class EmbedDecoding(BeamDecoding):
    """The prediction options of `embed`."""

    reconstruct: bool = option(False, "Decoding", "Also decode each vector back to text or frames.")
