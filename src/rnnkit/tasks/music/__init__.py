"""The task `music`: a model of MIDI notes or of piano rolls, which scores pieces and samples new ones."""

from dataclasses import dataclass

from rnnkit.options import WindowOptions, option


@dataclass(frozen=True)
class MusicOptions(WindowOptions):
    """The training options of `music`."""

    transpose: int = option(0, "Training", "Augment the music by shifts of up to this many semitones.", ge=0, le=24)
    repeats: bool = option(True, "Network", "Tell the network what followed when the latest notes were last heard.")
