"""Notes, as arrays that MIDI can hold exactly."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

NOTE = np.dtype([("start", "f8"), ("duration", "f8"), ("pitch", "i2"), ("velocity", "i2"), ("program", "i2")])
"""Times are in beats (quarter notes). The others are MIDI's numbers; the program is the instrument."""

type Notes = NDArray[Any]
"""A vector of `NOTE`."""

PITCHES = 128
VELOCITY = 80
TEMPO = 120.0
TEMPI = 4.0, 2000.0  # beats a minute; MIDI cannot write a tempo below 3.6
MARK = "rnnkit"
"""Stands near the start of each MIDI file and picture that rnnkit writes."""


def as_notes(rows: Iterable[Sequence[float]]) -> Notes:
    return np.array(list(map(tuple, rows)), NOTE)


def tidy(notes: Notes, changes: Counter[str] | None = None) -> Notes:
    """The notes by start, and from the highest down, with no instrument sounding one pitch twice at once.

    Of notes struck together the longest stays, and a note ends when it is struck again. `changes` counts both.
    """
    changes = Counter() if changes is None else changes
    keys = notes["program"] * PITCHES + notes["pitch"]
    order = np.lexsort((-notes["duration"], notes["start"], keys))
    notes, keys = notes[order], keys[order]
    kept = (np.diff(keys, prepend=-1) != 0) | (np.diff(notes["start"], prepend=-1) != 0)
    notes, keys = notes[kept], keys[kept]
    room = np.where(np.diff(keys, append=-1) == 0, np.diff(notes["start"], append=0), np.inf)
    overlapping = notes["duration"] > room + 1e-9
    notes["duration"][overlapping] = room[overlapping]
    changes += {"doubled notes merged": int((~kept).sum()), "notes ended by being struck again": int(overlapping.sum())}
    return notes[np.lexsort((notes["program"], -notes["pitch"], notes["start"]))]


def notes_of_roll(steps: Sequence[Iterable[int]]) -> Notes:
    """A step is a beat, and a pitch that is in several steps running is one held note."""
    sounding = np.zeros((PITCHES, len(steps) + 2), np.int8)
    for beat, step in enumerate(steps, 1):
        sounding[list(step), beat] = 1
    edges = np.diff(sounding)
    (pitches, starts), (_, ends) = np.nonzero(edges > 0), np.nonzero(edges < 0)
    notes = np.zeros(len(starts), NOTE)
    notes["start"], notes["duration"], notes["pitch"], notes["velocity"] = starts, ends - starts, pitches, VELOCITY
    return tidy(notes)


def roll_of_notes(notes: Notes, beats: int = 0) -> list[list[int]]:
    """The pitches of each of at least `beats` beats. A note starts and ends on the nearest, and lasts one or more."""
    starts = np.rint(notes["start"]).astype(int)
    ends = np.maximum(np.rint(notes["start"] + notes["duration"]).astype(int), starts + 1)
    sounding = np.zeros((ends.max(initial=beats), PITCHES), bool)
    for start, end, pitch in zip(starts.tolist(), ends.tolist(), notes["pitch"].tolist(), strict=True):
        sounding[start:end, pitch] = True
    return [np.flatnonzero(step).tolist() for step in sounding]


def pitch_name(pitch: int) -> str:
    """Middle C, MIDI's 60, is C4."""
    return f"{['C', 'C#', 'D', 'Eb', 'E', 'F', 'F#', 'G', 'Ab', 'A', 'Bb', 'B'][pitch % 12]}{pitch // 12 - 1}"
