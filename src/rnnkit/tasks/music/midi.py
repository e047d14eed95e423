"""Reads and writes Standard MIDI Files."""

import io
from collections import Counter
from collections.abc import Iterable
from functools import cache
from pathlib import Path

import numpy as np

from rnnkit import limits
from rnnkit.errors import DataError, require
from rnnkit.tasks.music.midi_playback import DRUM_CHANNEL, TimedMessage, play, timed_messages
from rnnkit.tasks.music.notes import SOFTWARE_TAG, TEMPO, TEMPO_RANGE, Notes, as_notes, normalize_notes

SUFFIXES = (".mid", ".midi", ".kar", ".smf")
_TICKS_PER_BEAT = 960  # in the files that are written
_CHANNELS = [channel for channel in range(16) if channel != DRUM_CHANNEL]
_MAX_DELTA_TICKS = 2**35  # a variable-length quantity of five bytes, where the standard allows four
_CONTINUATION_BITS = bytes(byte >> 7 for byte in range(256))  # the top bit of a variable-length byte
_ENDLESS_NUMBER = b"\1" * 10_000


@cache
def _register_unknown_meta_events() -> None:
    """Register every unknown MIDI meta event type with mido, once per process.

    mido drops the delta time before an event of a type that it does not know, which would make later notes early.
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
    """Return the notes of all tracks, and the mean tempo in BPM. `changes` counts what was dropped or repaired."""
    mido = require("mido", "music")
    _register_unknown_meta_events()
    if (size := path.stat().st_size) > limits.MIDI_BYTES:
        raise DataError(f"{path}: expected a MIDI file of at most {limits.MIDI_BYTES:,} bytes, found {size:,}")
    try:
        content = _without_unknown_chunks(path.read_bytes())
        if _ENDLESS_NUMBER in content.translate(_CONTINUATION_BITS):  # mido would take quadratic time
            raise ValueError("it holds a number that does not end")
        file = mido.MidiFile(file=io.BytesIO(content), clip=True)
        if any(message.time > _MAX_DELTA_TICKS for track in file.tracks for message in track):
            raise ValueError("it holds a wait that is longer than the format allows")
    except (OSError, EOFError, ValueError, LookupError, TypeError, mido.KeySignatureError) as error:
        raise DataError(f"{path}: cannot be read as MIDI: {str(error) or 'it ends too soon'}") from error
    if file.type not in (0, 1):
        raise DataError(f"{path}: expected MIDI of type 0 or 1, found type {file.type}; export it as type 1")
    if file.ticks_per_beat <= 0:
        raise DataError(f"{path}: expected MIDI timed in beats, found timecode (SMPTE); export it with a tempo")

    messages = list(timed_messages(file.tracks))
    notes = as_notes(play(messages, changes))
    end = (notes["start"] + notes["duration"]).max(initial=0)
    if end > limits.BEATS * file.ticks_per_beat:
        raise DataError(f"{path}: expected at most {limits.BEATS:,} beats, found {end / file.ticks_per_beat:,.0f}")
    notes = normalize_notes(notes, changes)
    notes["start"] /= file.ticks_per_beat
    notes["duration"] /= file.ticks_per_beat
    return notes, _mean_tempo(messages, end)


def _without_unknown_chunks(content: bytes) -> bytes:
    """Strip from a MIDI file all chunks but the header and tracks. The standard allows others, but mido fails."""
    kept, start = [], 0
    while start < len(content):
        end = start + 8 + int.from_bytes(content[start + 4 : start + 8])
        if not start or content.startswith(b"MTrk", start):
            kept.append(content[start:end])
        start = end
    return b"".join(kept)


def _mean_tempo(messages: Iterable[TimedMessage], end: float) -> float:
    """Return the mean tempo in BPM of the first `end` ticks: the constant one that gives the same duration."""
    tempo_changes = [(0, 60e6 / TEMPO)]  # (tick, microseconds per beat)
    tempo_changes += [(now, each.tempo) for now, _, _, each in messages if each.type == "set_tempo" and now < end]
    ticks, beats = np.array(sorted(tempo_changes, key=lambda change: change[0])).T
    beat = np.average(beats, weights=np.diff(ticks, append=max(end, 1)))
    return round(float(np.clip(60e6 / max(beat, 1), *TEMPO_RANGE)), 2)


def midi_bytes(notes: Notes, tempo: float) -> bytes:
    """Encode notes as a MIDI file of type 1, with a track and a channel for each instrument."""
    mido = require("mido", "music")
    ticks = notes.copy()
    ends = (notes["start"] + notes["duration"]) * _TICKS_PER_BEAT
    ticks["start"] = (notes["start"] * _TICKS_PER_BEAT).round()
    ticks["duration"] = (ends.round() - ticks["start"]).clip(min=1)
    ticks = normalize_notes(ticks)
    tracks = [[mido.MetaMessage("text", text=SOFTWARE_TAG), mido.MetaMessage("set_tempo", tempo=mido.bpm2tempo(tempo))]]
    for number, program in enumerate(np.unique(ticks["program"]).tolist()):
        port, channel = number // len(_CHANNELS), _CHANNELS[number % len(_CHANNELS)]
        program_notes = ticks[ticks["program"] == program].tolist()
        presses = [(int(start), velocity, pitch) for start, _, pitch, velocity, _ in program_notes]
        releases = [(int(start + duration), 0, pitch) for start, duration, pitch, _, _ in program_notes]
        track = [mido.MetaMessage("midi_port", port=port)] if port else []
        track.append(mido.Message("program_change", channel=channel, program=program))
        now = 0
        for tick, velocity, pitch in sorted(presses + releases):  # within a tick, releases come first
            kind = "note_on" if velocity else "note_off"
            track.append(mido.Message(kind, channel=channel, note=pitch, velocity=velocity, time=tick - now))
            now = tick
        tracks.append(track)
    stream = io.BytesIO()
    mido.MidiFile(ticks_per_beat=_TICKS_PER_BEAT, tracks=list(map(mido.MidiTrack, tracks))).save(file=stream)
    return stream.getvalue()
