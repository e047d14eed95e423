"""The encoder of each kind of media."""

from rnnkit.features.frames import FrameFeatures
from rnnkit.networks.parts import Encoder


def media_encoder(features: FrameFeatures, size: int) -> Encoder:
    if features.framer.kind == "audio":
        from rnnkit.networks.encoders.audio import AudioEncoder

        return AudioEncoder(features, size)
    if features.framer.kind == "series":
        from rnnkit.networks.encoders.series import SeriesEncoder

        return SeriesEncoder(features, size)
    from rnnkit.networks.encoders.frames import ImageEncoder, VideoEncoder

    return (VideoEncoder if features.framer.kind == "video" else ImageEncoder)(features, size)
