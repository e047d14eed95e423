import io
import os

import av
import numpy as np
import pytest
import soundfile

from rnnkit import limits
from rnnkit.errors import DataError
from rnnkit.io import audio
from rnnkit.io.audio import mono, read_audio, stream_audio

TONE = (0.5 * np.sin(np.arange(8000) * 0.2)).astype(np.float32)


def _read(recording):
    pieces, rates = zip(*read_audio(recording, 16_000), strict=True)
    return np.concatenate(pieces), set(rates)


@pytest.mark.parametrize(
    ("format", "subtype", "error"),
    [
        ("WAV", "PCM_U8", 0.01),
        ("WAV", "PCM_16", 1e-4),
        ("WAV", "PCM_32", 1e-6),
        ("WAV", "DOUBLE", 1e-6),
        ("WAVEX", "PCM_24", 1e-6),
        ("FLAC", "PCM_16", 1e-4),
        ("OGG", "VORBIS", 0.02),
        ("MP3", "MPEG_LAYER_III", 0.02),
    ],
)
def test_each_format_gives_the_mean_of_its_channels_whatever_its_name(format, subtype, error, tmp_path):
    soundfile.write(
        path := tmp_path / "声音.raw", np.stack([1.5 * TONE, 0.5 * TONE], 1), 22_050, subtype, format=format
    )
    samples, rates = _read(path)
    assert (samples.dtype, rates) == (np.float32, {22_050})
    assert np.abs(samples - TONE).mean() < error


def test_a_long_file_comes_in_pieces(tmp_path, monkeypatch):
    monkeypatch.setattr(audio, "_VALUES_AT_ONCE", 3000)
    soundfile.write(path := tmp_path / "a.wav", TONE, 8000, "FLOAT")
    assert [len(samples) for samples, _ in stream_audio(path)] == [3000, 3000, 2000]
    np.testing.assert_array_equal(_read(path)[0], TONE)


@pytest.mark.parametrize("raw", [False, True])
def test_a_pipe_is_read_before_it_ends(raw, tmp_path):
    soundfile.write(path := tmp_path / "a", TONE, 8000, "PCM_16", format="RAW" if raw else "WAV")
    source, sink = os.pipe()
    os.write(sink, path.read_bytes()[:4000])
    samples, rate = next(stream_audio(source, 8000 if raw else None))
    os.close(source), os.close(sink)
    assert rate == 8000
    np.testing.assert_allclose(samples, TONE[:800], atol=1e-4)


@pytest.mark.parametrize(
    "array",
    [
        TONE.astype(np.float64),
        (TONE * 2**15).astype(np.int16),
        (TONE * 2**31).astype(np.int32),
        (TONE * 128 + 128).astype(np.uint8),
        np.stack([TONE, TONE], 1),
        np.stack([TONE, TONE]),
    ],
)
def test_arrays_as_libraries_give_them(array):
    np.testing.assert_allclose(mono(array), TONE, atol=0.01)
    assert (_read(array)[1], _read((array, 8000))[1]) == ({16_000}, {8000})


@pytest.mark.parametrize(
    ("recording", "message"),
    [
        (TONE * 2**15, "between -1 and 1"),
        (np.append(TONE, np.float32("nan")), "found nan"),
        (np.zeros(9, np.int64), "found int64"),
        (np.zeros((100, 100)), "shape"),
        ((TONE, 0), "samples per second"),
        ((TONE, "fast"), "samples per second"),
    ],
)
def test_a_bad_array_is_refused(recording, message):
    with pytest.raises(DataError, match=message):
        _read(recording)


def test_a_bad_file_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "AUDIO_HOURS", 2 / 3600)
    (tmp_path / "empty.wav").touch()
    (tmp_path / "text.wav").write_text("not sound")
    soundfile.write(tmp_path / "header.wav", TONE[:0], 8000)
    soundfile.write(tmp_path / "long.wav", TONE, 2000)
    soundfile.write(tmp_path / "slow.wav", TONE, 10)
    reasons = {"empty": "as WAV", "text": "as WAV", "header": "no samples", "long": "limit", "slow": "per second"}
    for name, reason in (reasons | {"missing": "No such file"}).items():
        with pytest.raises(DataError, match=f"{name}.wav: .*{reason}"):
            _read(tmp_path / f"{name}.wav")


@pytest.mark.parametrize("suffix", ["wav", "flac"])
def test_a_file_that_is_cut_short_is_refused(suffix, tmp_path):
    soundfile.write(path := tmp_path / f"a.{suffix}", TONE, 8000)
    path.write_bytes(path.read_bytes()[: path.stat().st_size * 2 // 3])
    with pytest.raises(DataError, match=f"a.{suffix}: "):
        _read(path)


def test_a_wav_file_that_was_written_to_a_pipe_is_whole(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", TONE, 8000)
    path.write_bytes(path.read_bytes()[:40] + (0x7FFFF000).to_bytes(4, "little") + path.read_bytes()[44:])
    assert len(_read(path)[0]) == len(TONE)


def _encode(path, samples, format, codec, **options):
    with av.open(path, "w", format, options) as file:
        stream = file.add_stream(codec, 16_000, {"flags": "+qscale", "global_quality": "200"}, layout="mono")  # VBR
        frame = av.AudioFrame.from_ndarray(samples[None].astype(np.float32), "fltp", "mono")
        frame.sample_rate = 16_000
        file.mux([*stream.encode(frame), *stream.encode()])
    return path


@pytest.mark.parametrize("tag", ["0", "4"])
def test_a_variable_bitrate_mp3_without_a_xing_header_is_read_whole(tag, tmp_path):
    samples = np.concatenate([np.random.default_rng(0).uniform(-0.5, 0.5, 8000), np.zeros(64_000), TONE])
    found, _ = _read(_encode(tmp_path / "a.mp3", samples, "mp3", "libmp3lame", write_xing="0", id3v2_version=tag))
    assert len(found) == pytest.approx(len(samples), abs=2000)
    assert found[-5000:-2000].std() == pytest.approx(TONE.std(), rel=0.1)


@pytest.mark.parametrize(("format", "name"), [("ipod", "a.m4a"), ("adts", "a.aac")])
def test_aac_is_read(format, name, tmp_path):
    samples, rates = _read(_encode(tmp_path / name, TONE, format, "aac"))
    assert (len(samples), rates) == (pytest.approx(len(TONE), abs=2048), {16_000})
    assert samples[2000:6000].std() == pytest.approx(TONE.std(), rel=0.1)


@pytest.mark.parametrize(
    ("format", "subtypes"), [("OGG", ["VORBIS", "VORBIS"]), ("OGG", ["OPUS", "VORBIS"]), ("MP3", [None, None])]
)
@pytest.mark.parametrize(("rate", "channels"), [(8000, 1), (24_000, 2)])
def test_every_part_of_a_chained_file_is_read_at_the_first_rate(format, subtypes, rate, channels, tmp_path):
    first, second = io.BytesIO(), io.BytesIO()
    soundfile.write(first, TONE, 8000, subtypes[0], format=format)
    soundfile.write(second, np.tile(TONE.repeat(rate // 8000)[:, None] / 2, channels), rate, subtypes[1], format=format)
    (path := tmp_path / "chain").write_bytes(first.getvalue() + second.getvalue())
    samples, rates = _read(path)
    assert (len(samples), rates) == (pytest.approx(16_000, abs=3000 if format == "MP3" else 0), {8000})
    assert samples[-5000:-2000].std() == pytest.approx(TONE.std() / 2, rel=0.1)


def test_channels_in_opposite_phase_do_not_cancel(tmp_path):
    soundfile.write(path := tmp_path / "a.wav", stereo := np.stack([TONE, -TONE], 1), 8000)
    for recording in (path, stereo, np.stack([TONE, -0.8 * TONE, -1.2 * TONE])):
        np.testing.assert_allclose(_read(recording)[0], TONE, atol=1e-4)


def test_unrelated_channels_are_averaged():
    stereo = np.random.default_rng(0).uniform(-1, 1, (20, 500, 2))
    np.testing.assert_allclose([mono(each) for each in stereo], stereo.mean(2), atol=1e-6)


def test_16_bit_values_in_a_32_bit_array_keep_their_loudness():
    np.testing.assert_allclose(mono((TONE * 2**15).astype(np.int32)), TONE, atol=1e-4)
    np.testing.assert_allclose(mono((TONE * 2**15 + 2**15).astype(np.uint32)), TONE, atol=1e-4)
    assert np.abs(mono(np.array([256, -512, 0], np.int32))).max() < 1e-6  # the noise floor of padded 24-bit audio
