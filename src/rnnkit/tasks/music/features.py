"""The rows of music's events, as the numbers of the vectors that a network adds up."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
from msgspec import Meta

from rnnkit.batch import Array, Batch, Rows, lengths_of, starts_of
from rnnkit.inputs.base import Features
from rnnkit.storage.schema import expect, expect_array
from rnnkit.tasks.music import events as ev
from rnnkit.tasks.music.notes import NOTE, TEMPI, Notes
from rnnkit.tasks.music.pieces import Piece

if TYPE_CHECKING:
    from rnnkit.network.base import Encoder

MOST_SHIFT = 24
REACH = 24
"""Wider intervals are not told apart."""
INTERVALS = 2 * REACH + 2

_PITCHES = np.arange(ev.NONE + 1)
INTERVAL = np.clip(_PITCHES - _PITCHES[:, None], -REACH, REACH) + REACH
"""The number of the interval from one pitch to another; the last number, if either is `NONE`."""
INTERVAL[ev.NONE, :] = INTERVAL[:, ev.NONE] = INTERVALS - 1
ANCHORS = [[ev.LAST + ev.DURATION], [ev.LAST + ev.PITCH, ev.VOICE], [], [ev.LAST + ev.VELOCITY], []]
"""For each field, the columns from which it is also scored as an interval. Most notes start as the last one ends."""
_CLASS = np.append(_PITCHES[:-1] % 12, 12)
_COARSE = np.rint(2 * np.log2(ev.TIMES + 1)).astype(np.int64)  # similar times share a vector
_NUMBERS = "velocity", "program"
_NO_ROWS = np.zeros((0, ev.TEMPO + 1), np.int64)

_Columns = list[tuple[Array, int]]
"""Each has a value for each row, and the number of values that it can have."""


class NoteFeatures(Features):
    """`fields` are those that the network predicts. Any other had one value throughout training."""

    preprocessor: ev.MusicPreprocessor
    fields: list[int]
    counts: Array
    """(all fields, values): how often each occurred in training."""
    velocities: Array
    """MIDI's number for each level: the commonest in training. `programs` are the same for each family."""
    programs: Array
    tempo: Annotated[float, Meta(ge=TEMPI[0], le=TEMPI[1])]
    monophonic: bool
    """Whether next to no note in training sounded with another."""

    @classmethod
    def fit(cls, preprocessor: ev.MusicPreprocessor, pieces: Sequence[Piece], steps: Sequence[Array]) -> Self:
        counts = np.zeros((len(ev.FIELDS), max(ev.SIZES)), np.int64)
        for rows in steps:
            np.add.at(counts, (np.arange(len(ev.FIELDS)), rows[:, : ev.LAST]), 1)
        varied = [field for field in (ev.VELOCITY, ev.INSTRUMENT) if np.count_nonzero(counts[field]) > 1]
        fields = [ev.PITCH] if preprocessor.rolls else [ev.WAIT, ev.PITCH, ev.DURATION, *varied]
        velocities, programs = (np.concatenate([each.notes[name] for each in pieces]) for name in _NUMBERS)
        tempo = float(np.median([piece.tempo for piece in pieces]))
        overlaps = sum(int((rows[1:, ev.WAIT] < rows[:-1, ev.DURATION]).sum()) for rows in steps)
        monophonic = not preprocessor.rolls and overlaps < 0.01 * len(programs)
        numbers = _commonest(velocities, ev.LEVEL), _commonest(programs, ev.FAMILY)
        return cls(preprocessor, fields, counts, *numbers, tempo, monophonic)

    def __post_init__(self) -> None:
        in_order = [field for field in range(len(ev.FIELDS)) if field in self.fields]
        expect(self.fields == in_order and ev.PITCH in self.fields, "the pitch and other fields, in order")
        expect_array(self.counts, np.integer, len(ev.FIELDS), max(ev.SIZES))
        expect(self.counts[ev.PITCH, : ev.NONE].any(), "at least one note")
        expect_array(self.velocities, np.integer, 128 // ev.LEVEL, most=127)
        expect_array(self.programs, np.integer, 128 // ev.FAMILY, most=127)

    def encoder(self, size: int, linear_outputs: int = 1) -> Encoder:
        from rnnkit.tasks.music.head import NoteEncoder

        return NoteEncoder(self, size)

    @property
    def range(self) -> tuple[int, int]:
        """The lowest and the highest pitch in training."""
        pitches = np.flatnonzero(self.counts[ev.PITCH, : ev.NONE])
        return int(pitches[0]), int(pitches[-1])

    def encode(self, steps: Sequence[Any]) -> Rows:
        return Rows(self.inputs(np.concatenate(steps)), lengths_of(steps))

    def batch(self, rows: Rows, shifts: Array | int = 0) -> Batch:
        """Inputs and targets, for rows that have been transposed by `shifts`."""
        values = rows.values.astype(np.int64)
        targets = {"events": values[:, self.fields], "guides": self.guides(values), "clues": self.clues(values)}
        inputs = Rows(self.inputs(values, shifts), rows.lengths)
        return Batch(inputs, {name: Rows(each, rows.lengths) for name, each in targets.items()})

    def inputs(self, rows: Array, shifts: Array | int = 0) -> Array:
        """(rows, columns): the vectors for what is known before each event."""
        return _numbered(self._input_columns(rows, shifts))

    def guides(self, rows: Array) -> Array:
        """(rows, columns): for each field in turn, the echo's value and then the field's anchors."""
        return rows[:, [column for field in self.fields for column in (ev.ECHO + field, *ANCHORS[field])]]

    def clues(self, rows: Array) -> Array:
        """(rows, columns): the vectors for what each field tells the fields after it, in the order of the fields."""
        columns = [column for field in self.fields for column in self._clue_columns(rows, field)]
        return _numbered(columns) if columns else np.zeros((len(rows), 0), np.int64)

    @cached_property
    def input_vectors(self) -> int:
        return sum(size for _, size in self._input_columns(_NO_ROWS, 0))

    @cached_property
    def clue_sizes(self) -> list[list[int]]:
        """For each field, the number of vectors in each of its columns."""
        return [[size for _, size in self._clue_columns(_NO_ROWS, field)] for field in self.fields]

    def _input_columns(self, rows: Array, shifts: Array | int) -> _Columns:
        """The transposition is an input, so that the network can learn from every key yet expect the true ones."""
        last, echo, voice = rows[:, ev.LAST + ev.PITCH], rows[:, ev.ECHO + ev.PITCH], rows[:, ev.VOICE]
        return [
            *((rows[:, event + field], ev.SIZES[field]) for event in (ev.LAST, ev.ECHO) for field in self.fields),
            *((_COARSE[rows[:, ev.LAST + field]], ev.GRADES) for field in (ev.WAIT, ev.DURATION)),
            *((_CLASS[pitch], 13) for pitch in (last, echo, voice)),
            *((INTERVAL[pitch, last], INTERVALS) for pitch in (rows[:, ev.BEFORE], echo, voice)),
            *((rows[:, column], ev.GRADES) for column in (ev.MATCH, ev.DISTANCE, ev.FIT, ev.AGE, ev.TEMPO)),
            *_metre(rows[:, ev.CLOCK]),
            (np.full(len(rows), MOST_SHIFT) + shifts, 2 * MOST_SHIFT + 1),
        ]

    def _clue_columns(self, rows: Array, field: int) -> _Columns:
        if field == self.fields[-1]:
            return []
        values = rows[:, field]
        columns = [(values, ev.SIZES[field]), (values == rows[:, ev.ECHO + field], 2)]
        if field == ev.WAIT:
            columns += [(_COARSE[values], ev.GRADES), *_metre(rows[:, ev.CLOCK] + ev.TIMES[values])]
        if field == ev.PITCH:
            columns.append((INTERVAL[rows[:, ev.LAST + ev.PITCH], values], INTERVALS))
        return columns

    def notes(self, events: Array, after: Notes) -> Notes:
        """The notes of events (count, all fields) that continue `after`, on its instruments where it has them."""
        programs = self.programs.copy()
        if ev.INSTRUMENT in self.fields:
            programs[after["program"] // ev.FAMILY] = after["program"]
        notes = np.zeros(len(events), NOTE)
        ticks = np.rint(after["start"].max(initial=0) * ev.TICKS) + ev.TIMES[events[:, ev.WAIT]].cumsum()
        notes["start"], notes["duration"] = ticks / ev.TICKS, ev.TIMES[events[:, ev.DURATION]] / ev.TICKS
        if self.monophonic:
            notes["duration"] = np.minimum(notes["duration"], np.diff(notes["start"], append=np.inf))
        notes["pitch"], notes["velocity"] = events[:, ev.PITCH], self.velocities[events[:, ev.VELOCITY]]
        notes["program"] = programs[events[:, ev.INSTRUMENT]]
        for field, name in zip((ev.VELOCITY, ev.INSTRUMENT), _NUMBERS, strict=True):
            if field not in self.fields and len(after):  # what the model did not learn goes on as in the opening
                notes[name] = np.bincount(after[name]).argmax()
        return notes


def _commonest(numbers: Array, group: int) -> Array:
    """For each group of MIDI's numbers, the commonest among `numbers`, or else its middle one."""
    counts = np.bincount(numbers, minlength=128).reshape(-1, group)
    return np.arange(0, 128, group) + np.where(counts.any(axis=1), counts.argmax(axis=1), group // 2)


def _metre(clock: Array) -> _Columns:
    """The tick within the beat, and the half beat within a bar of four and of three."""
    halves = clock // (ev.TICKS // 2)
    return [(clock % ev.TICKS, ev.TICKS), (halves % 8, 8), (halves % 6, 6)]


def _numbered(columns: _Columns) -> Array:
    """The values of all the columns as rows of one table."""
    values, sizes = zip(*columns, strict=True)
    return np.stack(values, axis=1) + starts_of(np.array(sizes))
