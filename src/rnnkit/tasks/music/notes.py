"""Notes as structured arrays, and their conversion to and from piano rolls."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

NOTE = np.dtype([("start", "f8"), ("duration", "f8"), ("pitch", "i2"), ("velocity", "i2"), ("program", "i2")])
"""The NumPy dtype of a note: start and duration in beats, and MIDI pitch, velocity and program (instrument)."""

type Notes = NDArray[Any]
"""A one-dimensional structured array of musical notes, with the dtype `NOTE`."""

PITCHES = 128
VELOCITY = 80
TEMPO = 120.0
TEMPO_RANGE = 4.0, 2000.0  # beats per minute; MIDI cannot write a tempo below 3.6
SOFTWARE_TAG = "rnnkit"
"""The marker in each MIDI file and picture that rnnkit writes, which shows that the file may be overwritten."""


def as_notes(rows: Iterable[Sequence[float]]) -> Notes:
    return np.array(list(map(tuple, rows)), NOTE)


def normalize_notes(notes: Notes, changes: Counter[str] | None = None) -> Notes:
    """Sort notes by start and then by falling pitch, and remove overlaps of one pitch on one instrument.

    Of duplicates that start together the longest is kept, and a note ends when it is struck again. `changes` counts
    both repairs.
    """
    changes = Counter() if changes is None else changes
    keys = notes["program"] * PITCHES + notes["pitch"]
    order = np.lexsort((-notes["duration"], notes["start"], keys))
    notes, keys = notes[order], keys[order]
    kept = (np.diff(keys, prepend=-1) != 0) | (np.diff(notes["start"], prepend=-1) != 0)
    notes, keys = notes[kept], keys[kept]
    until_restruck = np.where(np.diff(keys, append=-1) == 0, np.diff(notes["start"], append=0), np.inf)
    overlapping = notes["duration"] > until_restruck + 1e-9
    notes["duration"][overlapping] = until_restruck[overlapping]
    changes += {"doubled notes merged": int((~kept).sum()), "notes ended by being struck again": int(overlapping.sum())}
    return notes[np.lexsort((notes["program"], -notes["pitch"], notes["start"]))]


def notes_of_roll(steps: Sequence[Iterable[int]]) -> Notes:
    """Convert a piano roll to notes. A step lasts one beat, and a pitch in consecutive steps is one held note."""
    sounding = np.zeros((PITCHES, len(steps) + 2), np.int8)
    for beat, step in enumerate(steps, 1):
        sounding[list(step), beat] = 1
    edges = np.diff(sounding)
    (pitches, starts), (_, ends) = np.nonzero(edges > 0), np.nonzero(edges < 0)
    notes = np.zeros(len(starts), NOTE)
    notes["start"], notes["duration"], notes["pitch"], notes["velocity"] = starts, ends - starts, pitches, VELOCITY
    return normalize_notes(notes)


def roll_of_notes(notes: Notes, beats: int = 0) -> list[list[int]]:
    """Convert notes to a piano roll of at least `beats` steps. A note is rounded to whole beats, at least one."""
    releases = notes["start"] + notes["duration"]
    starts, ends = notes["start"].round().astype(int), releases.round().astype(int)
    ends = np.maximum(ends, starts + 1)
    sounding = np.zeros((ends.max(initial=beats), PITCHES), bool)
    for start, end, pitch in zip(starts.tolist(), ends.tolist(), notes["pitch"].tolist(), strict=True):
        sounding[start:end, pitch] = True
    return [np.flatnonzero(step).tolist() for step in sounding]


def pitch_name(pitch: int) -> str:
    """Return the name of a MIDI pitch with its octave, such as "C4" for 60 (middle C)."""
    return f"{['C', 'C#', 'D', 'Eb', 'E', 'F', 'F#', 'G', 'Ab', 'A', 'Bb', 'B'][pitch % 12]}{pitch // 12 - 1}"
