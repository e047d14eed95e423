"""Standard MIDI files, to and from notes."""

import io
from collections import Counter
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from rnnkit import limits
from rnnkit.errors import DataError, require
from rnnkit.tasks.music.midi_playback import DRUM_CHANNEL, play
from rnnkit.tasks.music.notes import MARK, TEMPI, TEMPO, Notes, as_notes, tidy

SUFFIXES = (".mid", ".midi", ".kar", ".smf")
_TICKS = 960  # a beat, in the files that are written
_CHANNELS = [channel for channel in range(16) if channel != DRUM_CHANNEL]
_LONGEST_WAIT = 2**35  # ticks in five bytes: one more than the standard allows
_TOP_BITS = bytes(byte >> 7 for byte in range(256))  # a number goes on while the top bit is set
_ENDLESS_NUMBER = b"\1" * 10_000


@cache
def _keep_all_times() -> None:
    """mido drops the time before a meta event of a type that it does not know, such as a program's name.

    Every later note of the track would come early, so those types are declared to it.
    """
    meta = require("mido.midifiles.meta", "music")
    methods = {
        "decode": lambda _, message, data: setattr(message, "data", tuple(data)),
        "encode": lambda _, message: list(message.data),
    }
    for byte in range(256):
        if meta.build_meta_message(byte, [0] * 5).type == "unknown_meta":
            fields = {"type_byte": byte, "attributes": ["data"], "defaults": [()]}
            meta.add_meta_spec(type(f"MetaSpec_unknown_{byte}", (meta.MetaSpec,), fields | methods))


def read_midi(path: Path, changes: Counter[str]) -> tuple[Notes, float]:
    """The notes of all tracks, and the mean tempo in beats a minute. `changes` counts what was dropped or mended."""
    mido = require("mido", "music")
    _keep_all_times()
    if (size := path.stat().st_size) > limits.MIDI_BYTES:
        raise DataError(f"{path}: expected a MIDI file of at most {limits.MIDI_BYTES:,} bytes, found {size:,}")
    try:
        content = _without_unknown_chunks(path.read_bytes())
        if _ENDLESS_NUMBER in content.translate(_TOP_BITS):  # mido takes quadratic time over one
            raise ValueError("it holds a number that does not end")
        file = mido.MidiFile(file=io.BytesIO(content), clip=True)
        if any(message.time > _LONGEST_WAIT for track in file.tracks for message in track):
            raise ValueError("it holds a wait that is longer than the format allows")
    except (OSError, EOFError, ValueError, LookupError, TypeError, mido.KeySignatureError) as error:
        raise DataError(f"{path}: cannot be read as MIDI: {str(error) or 'it ends too soon'}") from error
    if file.type not in (0, 1):
        raise DataError(f"{path}: expected MIDI of type 0 or 1, found type {file.type}; export it as type 1")
    if file.ticks_per_beat <= 0:
        raise DataError(f"{path}: expected MIDI timed in beats, found timecode (SMPTE); export it with a tempo")

    notes = as_notes(play(file.tracks, changes))
    end = (notes["start"] + notes["duration"]).max(initial=0)
    if end > limits.BEATS * file.ticks_per_beat:
        raise DataError(f"{path}: expected at most {limits.BEATS:,} beats, found {end / file.ticks_per_beat:,.0f}")
    notes = tidy(notes, changes)
    notes["start"] /= file.ticks_per_beat
    notes["duration"] /= file.ticks_per_beat
    return notes, _mean_tempo(file.tracks, end)


def _without_unknown_chunks(content: bytes) -> bytes:
    """The standard tells a reader to skip chunks of other types than header and track, but mido refuses them."""
    kept, start = [], 0
    while start < len(content):
        end = start + 8 + int.from_bytes(content[start + 4 : start + 8])
        if not start or content.startswith(b"MTrk", start):
            kept.append(content[start:end])
        start = end
    return b"".join(kept)


def _mean_tempo(tracks: Iterable[Any], end: float) -> float:
    """The steady tempo at which the first `end` ticks would last as long as they do."""
    marks = [(0, 60e6 / TEMPO)]  # microseconds a beat
    for track in tracks:
        now = 0
        for message in track:
            now += message.time
            if message.type == "set_tempo" and now < end:
                marks.append((now, message.tempo))
    ticks, beats = np.array(sorted(marks, key=lambda mark: mark[0])).T
    beat = np.average(beats, weights=np.diff(ticks, append=max(end, 1)))
    return round(float(np.clip(60e6 / max(beat, 1), *TEMPI)), 2)


def midi_bytes(notes: Notes, tempo: float) -> bytes:
    """A file of type 1, with a track and a channel for each instrument."""
    mido = require("mido", "music")
    ticks = notes.copy()
    ticks["start"] = np.rint(notes["start"] * _TICKS)
    ticks["duration"] = np.maximum(np.rint((notes["start"] + notes["duration"]) * _TICKS) - ticks["start"], 1)
    ticks = tidy(ticks)
    tracks = [[mido.MetaMessage("text", text=MARK), mido.MetaMessage("set_tempo", tempo=mido.bpm2tempo(tempo))]]
    for number, program in enumerate(np.unique(ticks["program"]).tolist()):
        port, channel = number // len(_CHANNELS), _CHANNELS[number % len(_CHANNELS)]
        own = ticks[ticks["program"] == program].tolist()
        presses = [(int(start), velocity, pitch) for start, _, pitch, velocity, _ in own]
        releases = [(int(start + duration), 0, pitch) for start, duration, pitch, _, _ in own]
        track = [mido.MetaMessage("midi_port", port=port)] if port else []
        track.append(mido.Message("program_change", channel=channel, program=program))
        now = 0
        for tick, velocity, pitch in sorted(presses + releases):  # within a tick, releases come first
            kind = "note_on" if velocity else "note_off"
            track.append(mido.Message(kind, channel=channel, note=pitch, velocity=velocity, time=tick - now))
            now = tick
        tracks.append(track)
    stream = io.BytesIO()
    mido.MidiFile(ticks_per_beat=_TICKS, tracks=list(map(mido.MidiTrack, tracks))).save(file=stream)
    return stream.getvalue()
