"""The framer of each kind of media."""

from rnnkit.data.examples import Kind
from rnnkit.features.audio import LogMel
from rnnkit.features.frames import Framer
from rnnkit.features.series import Series
from rnnkit.features.video import Clips, Pictures

FRAMERS: dict[Kind, type[Framer]] = {"audio": LogMel, "series": Series, "video": Clips, "image": Pictures}
