import struct

import av
import numpy as np
import pytest
from msgspec.structs import astuple
from PIL import Image

import rnnkit
from rnnkit.errors import DataError
from rnnkit.inputs.vision.features import ImagePreprocessor, VideoPreprocessor
from rnnkit.inputs.vision.pixels import Shape
from rnnkit.io.media import kind_of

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
    preprocessor = VideoPreprocessor.fit([tmp_path / "missing.mp4", path])
    assert astuple(preprocessor) == (Shape(48, 64, 1), 8, pytest.approx(30), 1, 48)
    np.testing.assert_allclose(preprocessor.frames(path), preprocessor.frames(CLIP), atol=4)


@pytest.mark.parametrize(
    ("rate", "every", "expected"), [(20, 1, GREYS), (10, 1, GREYS[::2]), (40, 1, GREYS.repeat(2)), (20, 3, GREYS[::3])]
)
def test_a_video_is_brought_to_the_models_clock(tmp_path, rate, every, expected):
    frames = VideoPreprocessor(Shape(32, 32, 1), 8, rate, every).frames(encode(tmp_path / "a.mp4", CLIP, 20))
    np.testing.assert_allclose(frames[:, 5, 5, 0], expected, atol=4)


def test_every_form_of_a_picture_gives_the_same_frame(tmp_path):
    picture = np.random.default_rng(0).integers(256, size=(32, 48, 3), dtype=np.uint8)
    Image.fromarray(picture).convert("RGBA").save(tmp_path / "a.png")
    turned = Image.Exif()
    turned[0x0112] = 6
    Image.fromarray(np.rot90(picture)).save(tmp_path / "turned.png", exif=turned)
    np.save(tmp_path / "a.npy", picture)
    preprocessor = ImagePreprocessor.fit([picture])
    arrays = [picture / 255, picture.astype(int), picture.astype(np.uint16) * 257, picture.transpose(2, 0, 1)]
    for form in (*tmp_path.iterdir(), *arrays):
        np.testing.assert_array_equal(preprocessor.frames(form), picture[None])


@pytest.mark.parametrize(
    ("preprocessor", "name"), [(VideoPreprocessor, "a.mp4"), (VideoPreprocessor, "a.npz"), (ImagePreprocessor, "a.png")]
)
@pytest.mark.parametrize("content", [b"", b"\x89PNG\r\n\x1a\n and no more", None])
def test_a_broken_or_missing_file_is_named(tmp_path, preprocessor, name, content):
    if content is not None:
        (tmp_path / name).write_bytes(content)
    with pytest.raises(DataError, match=f"{name}: cannot be read"):
        preprocessor.fit([tmp_path / name])


def test_pixels_out_of_range_are_refused():
    with pytest.raises(DataError, match="expected pixels from 0 to 1 or from 0 to 255"):
        VideoPreprocessor.fit([CLIP - 100.0])


RAMP = np.arange(32 * 32 * 3).reshape(32, 32, 3) * 7 % 256


def encode_losslessly(path, frames, codec, pixel_format, source_format, **options):
    with av.open(path, "w") as file:
        stream = file.add_stream(codec, 10, options, height=32, width=32, pix_fmt=pixel_format)
        for frame in frames:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), source_format)))
        file.mux(stream.encode())
    return path


@pytest.mark.parametrize("bits", [10, 12, 16])
def test_16_bit_pictures_keep_their_levels_at_any_depth(tmp_path, bits):
    colour = (RAMP << (bits - 8)).astype(np.uint16)
    Image.fromarray(colour[..., 0]).save(tmp_path / "grey.png")
    for grey in (tmp_path / "grey.png", colour[..., 0]):
        np.testing.assert_array_equal(ImagePreprocessor.fit([grey]).frames(grey)[0], RAMP[..., :1])
    files = [encode_losslessly(tmp_path / "a.png", [colour], "png", "rgb48be", "rgb48le")] + [
        encode_losslessly(tmp_path / f"{name}.tif", [colour], "tiff", "rgb48le", "rgb48le", compression_algo=name)
        for name in ("raw", "deflate")
    ]
    for form in (colour, *files):
        np.testing.assert_array_equal(ImagePreprocessor.fit([form]).frames(form)[0], RAMP)


def test_a_dark_12_bit_picture_or_frame_stays_dark(tmp_path):
    bright = (RAMP[..., 0] << 4).astype(np.uint16)
    clip, expected = np.stack([bright, bright // 16]), np.stack([RAMP[..., :1], RAMP[..., :1] // 16])
    np.testing.assert_array_equal(ImagePreprocessor.fit(list(clip)).frames(clip[1])[0], expected[1])
    for form in (clip, encode_losslessly(tmp_path / "a.mkv", clip, "ffv1", "gray16le", "gray16le")):
        np.testing.assert_allclose(VideoPreprocessor.fit([form]).frames(form), expected, atol=1)


@pytest.mark.parametrize("transposed", [False, True])
@pytest.mark.parametrize("signs", [(1, 1), (1, -1), (-1, 1), (-1, -1)])
def test_a_video_is_shown_as_its_display_matrix_says(tmp_path, transposed, signs):
    def packed(a, b, c, d):
        return struct.pack(">9i", a << 16, b << 16, 0, c << 16, d << 16, 0, 0, 0, 1 << 30)

    matrix = np.diag(signs)[:: -1 if transposed else 1]
    frames = np.zeros((2, 32, 32), np.uint8)
    frames[:, 2:6, 8:12] = 255  # centred on x = -6, y = -12 from the middle
    path = encode(tmp_path / "a.mp4", frames, 10)
    before, _, after = path.read_bytes().rpartition(packed(1, 0, 0, 1))  # the track's matrix follows the movie's
    path.write_bytes(before + packed(*matrix.ravel().tolist()) + after)
    y, x = np.argwhere(VideoPreprocessor.fit([path]).frames(path)[0, ..., 0] > 128).mean(0) - 15.5
    assert [x, y] == ([-6, -12] @ matrix).tolist()


def save_frames(path, frames, **options):
    path.parent.mkdir(exist_ok=True)
    first, *others = map(Image.fromarray, frames)
    first.save(path, save_all=True, append_images=others, lossless=True, **options)
    return path


@pytest.mark.parametrize(("suffix", "rate"), [("tiff", None), ("webp", 20), ("png", 20)])
def test_an_image_of_several_frames_is_a_video(tmp_path, suffix, rate):
    paths = [
        save_frames(tmp_path / label / f"{number}.{suffix}", frames, duration=50)
        for label, frames in (("up", CLIP), ("down", CLIP[::-1]))
        for number in range(3)
    ]
    save_frames(tmp_path / "up" / "thumbnail.png", CLIP[:1])
    model = rnnkit.train("classify", tmp_path, epochs=1, hidden=8, quiet=True)
    preprocessor = model.task.features.preprocessor
    assert (preprocessor.kind, len(model.examples(tmp_path)), len(model.predict(paths))) == ("video", 6, 6)
    assert preprocessor.rate == pytest.approx(rate)
    np.testing.assert_array_equal(preprocessor.frames(paths[0])[..., 0], CLIP)
    with pytest.raises(DataError, match="expected one image, found several frames"):
        ImagePreprocessor.fit(paths)


def test_an_animation_keeps_its_timing(tmp_path):
    path = save_frames(tmp_path / "a.webp", CLIP[:3], duration=[100, 300, 200])
    assert VideoPreprocessor(Shape(32, 32, 1), 8, 10, 1).frames(path)[:, 0, 0, 0].tolist() == [20, 30, 30, 30, 40, 40]


def test_a_tiff_with_a_thumbnail_is_one_image(tmp_path):
    path = save_frames(tmp_path / "a.tif", [CLIP[0], CLIP[1, :12, :16]])
    assert kind_of("", [path], ["text", "video", "image"]) == "image"
    np.testing.assert_array_equal(ImagePreprocessor.fit([path]).frames(path)[..., 0], CLIP[:1])


@pytest.mark.parametrize(
    ("name", "lengths", "kind"),
    [("", [3, 3], "image"), ("", [1, 1], "image"), ("", [3, 5], "video"), ("video", [3, 3], "video")],
)
def test_arrays_with_channels_first_are_images(name, lengths, kind):
    assert kind_of(name, [CLIP[:length] for length in lengths], ["text", "video", "image"]) == kind
