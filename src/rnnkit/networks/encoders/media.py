"""The encoder of each kind of media."""

from collections.abc import Callable

from rnnkit.data.examples import Kind
from rnnkit.features.frames import FrameFeatures
from rnnkit.networks.encoders.audio import AudioEncoder
from rnnkit.networks.encoders.frames import ImageEncoder, VideoEncoder
from rnnkit.networks.encoders.series import SeriesEncoder
from rnnkit.networks.parts import Encoder

_ENCODERS: dict[Kind, Callable[[FrameFeatures, int], Encoder]] = {
    "audio": AudioEncoder,
    "series": SeriesEncoder,
    "video": VideoEncoder,
    "image": ImageEncoder,
}


def media_encoder(features: FrameFeatures, size: int) -> Encoder:
    return _ENCODERS[features.framer.kind](features, size)
