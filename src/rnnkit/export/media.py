"""The encoders of audio, series, video and images. Each reads the framer's frames, unscaled."""

from typing import Any

import numpy as np

from rnnkit.export.blocks import Steps, apply, gathered
from rnnkit.export.builder import Value, arange, constant, graph_input, graph_output, op
from rnnkit.features.audio import BANDS, FRAMES_A_STEP, SILENCE
from rnnkit.networks.encoders import series
from rnnkit.networks.encoders.audio import AudioEncoder
from rnnkit.networks.encoders.frames import FrameEncoder, ImageEncoder, VideoEncoder


def media(encoder: Any, framer: Any, streaming: bool = False, items: str = "batch") -> Steps:
    """Declares the inputs `frames` and `lengths`. A `streaming` recording goes on from the call before."""
    pictures = isinstance(encoder, FrameEncoder)
    shape = framer.shape if pictures else encoder.mean.shape
    data = graph_input("frames", "uint8" if pictures else "float32", items, "time", *shape)
    frames = Steps(data, graph_input("lengths", "int64", items))
    if pictures:
        return (_image if isinstance(encoder, ImageEncoder) else _video)(encoder, frames, shape)
    return _audio(encoder, frames, streaming) if isinstance(encoder, AudioEncoder) else _series(encoder, frames)


def _scaled(encoder: Any, frames: Value) -> Value:
    return (frames.astype(np.float32) - encoder.mean) / encoder.deviation


def _strided(frames: Steps, stride: int) -> tuple[Value, Value]:
    """The frames in groups (batch, steps, stride, ...), and each item's number of them."""
    places = arange((frames.data.size(1) + (stride - 1)) // stride)[:, None] * stride + np.arange(stride)
    return gathered(frames, places), (frames.lengths + (stride - 1)) // stride


def _audio(encoder: AudioEncoder, frames: Steps, streaming: bool) -> Steps:
    """The state of a stream is its last step's frames less silence, so that it starts at zero as the others do."""
    size = FRAMES_A_STEP * BANDS
    spare = op.Concat([0] * 4, op.Mod(-frames.data.size(1), FRAMES_A_STEP)[None], [0], axis=0)
    steps = op.Pad(frames.filled(SILENCE) - SILENCE, spare).reshape(0, -1, size)
    lengths = (frames.lengths + (FRAMES_A_STEP - 1)) // FRAMES_A_STEP
    last = (
        graph_input("state_frames", "float32", "batch", size)
        if streaming
        else constant(0.0).expand(steps.size(0), size)
    )
    joined = op.Concat(last[:, None], steps, axis=1)
    if streaming:
        graph_output("next_state_frames", op.GatherND(joined, lengths[:, None], batch_dims=1), ("batch", size))
    windows = op.Concat(joined[:, :-1], steps, axis=2).reshape(0, 0, -1, BANDS)
    vectors = apply(encoder.project, _scaled(encoder, windows + SILENCE).reshape(0, 0, -1))
    return Steps(op.Relu(apply(encoder.norm, vectors)), lengths)


def _series(encoder: series.SeriesEncoder, frames: Steps) -> Steps:
    patches, lengths = _strided(frames, encoder.stride)
    missing = op.IsNaN(patches)
    patches = op.Where(missing, 0.0, op.Clip(_scaled(encoder, patches), -series.FARTHEST, series.FARTHEST))
    levels = patches.mean(2)
    earlier = (arange(levels.size(1))[:, None] - np.array(series.LAGS)).maximum(0)
    parts = [patches, levels[:, :, None] - levels[:, earlier]]
    if encoder.gaps:
        parts.append(missing.astype(np.float32).mean(2, keepdims=True))
    return Steps(op.Relu(apply(encoder.project, op.Concat(*parts, axis=2).reshape(0, 0, -1))), lengths)


def _maps(encoder: FrameEncoder, views: Value, height: int, width: int, channels: int) -> Value:
    """From (batch, time, height, width, channels) to (batch, time, cells, size)."""
    maps = apply(encoder.layers, views.reshape(-1, height, width, channels).transpose(0, 3, 1, 2))
    return maps.transpose(0, 2, 3, 1).reshape(views.size(0), -1, *encoder.positions.shape) + encoder.positions


def _image(encoder: FrameEncoder, frames: Steps, shape: tuple[int, int, int]) -> Steps:
    maps = _maps(encoder, _scaled(encoder, frames.data), *shape)
    return Steps(maps.reshape(0, -1, encoder.output_size), frames.lengths * encoder.cells)


def _video(encoder: VideoEncoder, frames: Steps, shape: tuple[int, int, int]) -> Steps:
    places = arange((frames.data.size(1) + 1) // 2)[:, None] * 2 + np.array([0, 2])
    pairs = gathered(frames, places).astype(np.float32)
    change = pairs[:, :, 1] - pairs[:, :, 0]
    corners, views = [], pairs.transpose(0, 1, 3, 4, 2, 5)  # (batch, time, height, width, 2, channels)
    for other_axis, side, window in zip((3, 2), shape, encoder.window, strict=False):
        weights = (change * change).sum(other_axis, 4).astype(np.float64) + 1.0
        centres = (weights * np.arange(side, dtype=np.float64)).sum(2) / weights.sum(2)
        starts = (centres + (0.75 - window / 2)).astype(np.int64).maximum(0).minimum(side - window)[:, :, None]
        corners.append(starts.astype(np.float32) / float(side))
        views = op.GatherND(views, (starts + np.arange(window))[..., None], batch_dims=2).transpose(0, 1, 3, 2, 4, 5)
    before, after = (_scaled(encoder, views[:, :, :, :, which]) for which in range(2))
    seen = _maps(encoder, op.Concat(before, after - before, axis=4), *encoder.window, 2 * shape[2]).max(2)
    seen = (seen - encoder.running_mean) * (encoder.running_variance + 1e-5).rsqrt()
    return Steps(seen + apply(encoder.where, op.Concat(*corners, axis=2)), (frames.lengths + 1) // 2)
