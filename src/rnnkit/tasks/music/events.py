"""Music as a sequence of events, each with what a listener knows just before it.

An event is a note: the wait since the note before, its pitch, duration, velocity and instrument, each a small number.
In a piano roll it is one pitch of a step, from the highest down, or the `NONE` that closes the step.
"""

import copy
import math
from collections.abc import Iterable, Sequence
from typing import Self

import numpy as np

from rnnkit.batch import Array
from rnnkit.errors import DataError
from rnnkit.inputs.base import START_LABEL, Preprocessor
from rnnkit.tasks.music.notes import PITCHES, pitch_name
from rnnkit.tasks.music.pieces import Piece

TICKS = 24
"""In a beat: enough for triplets, thirty-second notes and swing."""
TIMES = np.r_[0:48, 48:96:3, 96:192:6, 192:384:12, 384:769:24]
"""The waits and durations that there are, in ticks: every one up to 2 beats, then ever fewer up to 32."""
NONE = PITCHES
LEVEL, FAMILY = 4, 8
"""So many of MIDI's velocities are one level, and so many of its programs are one family of instruments."""

IMPOSSIBLE = -1e9
"""A logit whose probability is exactly 0."""

FIELDS = ("wait", "pitch", "duration", "velocity", "instrument")
SIZES = len(TIMES), PITCHES + 1, len(TIMES), 128 // LEVEL, 128 // FAMILY
WAIT, PITCH, DURATION, VELOCITY, INSTRUMENT = range(len(FIELDS))

# The columns of a row: the fields of its event, of the last event and of the echo, and then the rest of what is known.
LAST, ECHO = len(FIELDS), 2 * len(FIELDS)
MATCH, DISTANCE, FIT, BEFORE, VOICE, CLOCK, AGE, TEMPO = range(3 * len(FIELDS), 3 * len(FIELDS) + 8)
PITCH_COLUMNS = [PITCH, LAST + PITCH, ECHO + PITCH, BEFORE, VOICE]
CYCLE = 12 * TICKS
"""The clock counts ticks round a whole number of bars, whether they have 2, 3 or 4 beats."""
GRADES = 24
"""`MATCH`, `DISTANCE`, `FIT`, `AGE` (the number of events so far) and `TEMPO` are logarithms below this."""

Event = tuple[int, ...]

_SILENCE = (0, NONE, 0, 0, 0)
_RUNS = [(size, (1 << 8 * size) - 1) for size in (24, 12, 6, 3)]  # lengths, and masks for a byte a pitch
_TIMES = TIMES.tolist()
_OFF_BEAT = 0.125


class MusicContext:
    """Follows a piece, in training and in sampling alike. `known` is the part of a row that precedes its event.

    Music repeats itself over longer spans than a state can hold. So the listener finds the latest place where the
    last few pitches were heard before, and offers the event that followed there as the echo.
    """

    def __init__(self, rolls: bool, tempo: float) -> None:
        self._rolls = rolls
        self._tempo = round(2 * math.log2(tempo))
        self.events: list[Event] = []
        self._clocks: list[int] = []
        self._places: list[dict[int, int]] = [{} for _ in _RUNS]
        self._recent = self._match = self._clock = 0
        self._echo = -1
        self._chord: list[int] = []
        self._chord_before: list[int] = []
        self.known: tuple[int, ...] = (*_SILENCE, *_SILENCE, 0, 0, 0, NONE, NONE, 0, 0, self._tempo)

    def copy(self) -> Self:
        """One that can go on differently."""
        other = copy.copy(self)
        other.events, other._clocks, other._chord = [*self.events], [*self._clocks], [*self._chord]
        other._places = list(map(dict, self._places))
        return other

    def hear(self, event: Event) -> None:
        events, pitch = self.events, event[PITCH]
        before = events[-1][PITCH] if events else NONE
        events.append(event)
        echo = self._follow(pitch)
        voice = self._advance(event[WAIT], pitch)
        self._clocks.append(self._clock)
        age = min(len(events).bit_length(), 8)
        self.known = (*event, *echo, *self._trust(), before, voice, self._clock % CYCLE, age, self._tempo)

    def _trust(self) -> tuple[int, int, int]:
        """How long the echo has been right, how many beats back it is, and how often 2 divides that number.

        Going round a short loop again earns no more trust, or samples would be caught in one.
        """
        if self._echo < 0:
            return 0, 0, 0
        match = min(self._match, len(self.events) - self._echo, 100)
        beats, ticks = divmod(self._clock - self._clocks[self._echo - 1], TICKS)
        fit = 0 if ticks else min((beats & -beats).bit_length(), 7)
        return (match * match).bit_length(), min((beats * beats).bit_length(), 16), fit

    def _follow(self, pitch: int) -> Event:
        """The echo. After a wrong one the place is kept until a better is found, as a varied repeat often goes on."""
        if self._echo >= 0:
            self._match = self._match + 1 if self.events[self._echo][PITCH] == pitch else 0
            self._echo += 1
        recent = self._recent = (self._recent << 8 | pitch + 1) & _RUNS[0][1]
        for (size, mask), places in zip(_RUNS, self._places, strict=True):
            run = recent & mask
            if size > self._match and run in places:
                self._match, self._echo = size, places[run]
            places[run] = len(self.events)
        return self.events[self._echo] if self._echo >= 0 else _SILENCE

    def _advance(self, wait: int, pitch: int) -> int:
        """Moves the clock. Returns the pitch that the next event may lead on from, if it is not the last one."""
        if wait or pitch == NONE:
            self._clock += _TIMES[wait] or TICKS
            self._chord_before, self._chord = self._chord, []
        if pitch != NONE:
            self._chord.append(pitch)
        voices = self._chord_before[len(self._chord) :] if self._rolls else self._chord
        return voices[0] if voices else NONE


class MusicPreprocessor(Preprocessor):
    """Cuts a piece into rows, one for each event."""

    rolls: bool

    kind = "music"
    unit = "event"

    def split_all(self, inputs: Sequence[Piece], broken: dict[int, str] | None = None) -> list[Array]:
        for piece in inputs:
            starts = piece.notes["start"]
            if self.rolls and len(off := starts[abs(starts - starts.round()) > _OFF_BEAT]):
                raise DataError(
                    f"{piece.name}: a note starts at beat {off[0]:g}, but this model learned piano rolls, whose notes "
                    "start on whole beats; train one on MIDI files"
                )
        return [self.follow(piece)[0] for piece in inputs]

    def follow(self, piece: Piece) -> tuple[Array, MusicContext]:
        """The rows of a piece, and a listener who has heard it."""
        context, rows = MusicContext(self.rolls, piece.tempo), []
        for event in self.events(piece):
            rows.append(event + context.known)
            context.hear(event)
        return np.array(rows, np.int16).reshape(-1, TEMPO + 1), context

    def events(self, piece: Piece) -> list[Event]:
        if self.rolls:
            return [(0, pitch, 0, 0, 0) for step in piece.roll() for pitch in [*step[::-1], NONE]]
        ticks = np.rint(piece.notes["start"] * TICKS)
        order = np.lexsort((-piece.notes["pitch"], ticks))
        notes, ticks = piece.notes[order], ticks[order]
        waits, ends = np.diff(ticks, prepend=0), np.rint((notes["start"] + notes["duration"]) * TICKS)
        durations = np.maximum(_nearest_time(ends - ticks), 1)
        fields = _nearest_time(waits), notes["pitch"], durations, notes["velocity"] // LEVEL, notes["program"] // FAMILY
        return list(zip(*(field.tolist() for field in fields), strict=True))

    def step_labels(self, sequence: Array, count: int) -> Iterable[str]:
        return [START_LABEL, *("|" if pitch == NONE else pitch_name(pitch) for pitch in sequence[:-1, PITCH].tolist())]


def _nearest_time(ticks: Array) -> Array:
    return np.searchsorted((TIMES[:-1] + TIMES[1:]) / 2, ticks)
