"""The framer of each kind of media."""

from contextlib import suppress

from rnnkit.data.examples import Kind
from rnnkit.features.frames import Framer

FRAMERS: dict[Kind, type[Framer]] = {}

with suppress(ImportError):
    from rnnkit.features.audio import LogMel

    FRAMERS["audio"] = LogMel
with suppress(ImportError):
    from rnnkit.features.series import Series

    FRAMERS["series"] = Series
with suppress(ImportError):
    from rnnkit.features.video import Clips, Pictures

    FRAMERS["video"], FRAMERS["image"] = Clips, Pictures
