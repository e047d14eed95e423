import os

import numpy as np
import pytest
import soundfile

from rnnkit import limits
from rnnkit.data import audio
from rnnkit.data.audio import mono, read_audio, stream_audio
from rnnkit.errors import DataError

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
        (np.append(TONE, np.nan), "found nan"),
        (np.zeros(9, np.int64), "found int64"),
        (np.zeros((100, 100)), "shape"),
        ((TONE, 0), "samples a second"),
        ((TONE, "fast"), "samples a second"),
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
    reasons = {"empty": "as WAV", "text": "as WAV", "header": "no samples", "long": "limit", "slow": "a second"}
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
