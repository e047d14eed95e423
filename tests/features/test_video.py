import av
import numpy as np
import pytest
from PIL import Image

from rnnkit.errors import DataError
from rnnkit.features.pixels import Shape
from rnnkit.features.video import Clips, Pictures

GREYS = np.arange(20, 220, 10, dtype=np.uint8)
CLIP = np.broadcast_to(GREYS[:, None, None], (20, 48, 64))


def encode(path, frames, rate, codec="libx264"):
    with av.open(path, "w") as file:
        stream = file.add_stream(codec, rate, height=frames.shape[1], width=frames.shape[2], pix_fmt="yuv420p")
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), "gray")))
        file.mux(stream.encode())
    return path


@pytest.mark.parametrize(("name", "codec"), [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.avi", "mpeg4")])
def test_a_container_gives_the_frames_of_its_array(tmp_path, name, codec):
    path = encode(tmp_path / name, CLIP, 30, codec)
    framer = Clips.fit([tmp_path / "missing.mp4", path])
    assert framer == Clips(Shape(48, 64, 1), pytest.approx(30), 1)
    np.testing.assert_allclose(framer.frames(path), framer.frames(CLIP), atol=4)


@pytest.mark.parametrize(
    ("rate", "every", "expected"), [(20, 1, GREYS), (10, 1, GREYS[::2]), (40, 1, GREYS.repeat(2)), (20, 3, GREYS[::3])]
)
def test_a_video_is_brought_to_the_models_clock(tmp_path, rate, every, expected):
    frames = Clips(Shape(32, 32, 1), rate, every).frames(encode(tmp_path / "a.mp4", CLIP, 20))
    np.testing.assert_allclose(frames[:, 5, 5, 0], expected, atol=4)


def test_every_form_of_a_picture_gives_the_same_frame(tmp_path):
    picture = np.random.default_rng(0).integers(256, size=(32, 48, 3), dtype=np.uint8)
    Image.fromarray(picture).convert("RGBA").save(tmp_path / "a.png")
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(np.rot90(picture)).save(tmp_path / "turned.png", exif=turned)
    np.save(tmp_path / "a.npy", picture)
    framer = Pictures.fit([picture])
    arrays = [picture / 255, picture.astype(int), picture.astype(np.uint16) * 257, picture.transpose(2, 0, 1)]
    for form in (*tmp_path.iterdir(), *arrays):
        np.testing.assert_array_equal(framer.frames(form), picture[None])


@pytest.mark.parametrize(("framer", "name"), [(Clips, "a.mp4"), (Clips, "a.npz"), (Pictures, "a.png")])
@pytest.mark.parametrize("content", [b"", b"\x89PNG\r\n\x1a\n and no more", None])
def test_a_broken_or_missing_file_is_named(tmp_path, framer, name, content):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=f"{name}: cannot be read"):
        framer.fit([tmp_path / name])


def test_pixels_out_of_range_are_refused():
    with pytest.raises(DataError, match="expected pixels from 0 to 1 or from 0 to 255"):
        Clips.fit([CLIP - 100.0])
