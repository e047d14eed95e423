"""Turns arrays of note events into the music network's inputs and targets, and cuts them into training batches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
from msgspec import Meta

from rnnkit.batch import Array, Batch, Rows, concatenated_ranges, lengths_of, starts_of
from rnnkit.inputs.base import Features
from rnnkit.storage.schema import expect, expect_array
from rnnkit.tasks.music import events as ev
from rnnkit.tasks.music.notes import NOTE, TEMPO_RANGE, Notes
from rnnkit.tasks.music.pieces import Piece

if TYPE_CHECKING:
    from rnnkit.network.base import Encoder

MAX_SHIFT = 24
MAX_INTERVAL = 24
"""The largest pitch interval, in semitones up or down, with its own id. Larger ones are clipped to it."""
NUM_INTERVALS = 2 * MAX_INTERVAL + 2

_PITCHES = np.arange(ev.NONE + 1)
INTERVAL_IDS = np.clip(_PITCHES - _PITCHES[:, None], -MAX_INTERVAL, MAX_INTERVAL) + MAX_INTERVAL
"""Table of interval ids: [a, b] is for the clipped interval from pitch a to b, or the last id if either is `NONE`."""
INTERVAL_IDS[ev.NONE, :] = INTERVAL_IDS[:, ev.NONE] = NUM_INTERVALS - 1
INTERVAL_REFERENCES = [[ev.LAST + ev.DURATION], [ev.LAST + ev.PITCH, ev.VOICE_PITCH], [], [ev.LAST + ev.VELOCITY], []]
"""For each note field, the earlier values (as columns) from which the head also scores it as a difference.

The wait is scored relative to the last duration, because most notes start as the last one ends.
"""
_PITCH_CLASS = np.append(_PITCHES[:-1] % 12, 12)
_TIME_BUCKET = np.rint(2 * np.log2(ev.TIMES + 1)).astype(np.int64)  # similar times share an embedding
_BINNED_FIELDS = "velocity", "program"
_NO_ROWS = np.zeros((0, ev.TEMPO + 1), np.int64)

_Columns = list[tuple[Array, int]]
"""Categorical features: for each, its value in every row, and its number of possible values."""


class NoteFeatures(Features):
    """Statistics of the training pieces, and the conversions from events to network inputs and back to notes."""

    preprocessor: ev.MusicPreprocessor
    fields: list[int]
    """Indices of the note attributes (wait, pitch, ...) that the network predicts. The others are held constant."""
    counts: Array
    """How often each value of each note attribute (wait, pitch, ...) occurred in training: (attributes, values)."""
    velocities: Array
    """For each velocity bin, the MIDI velocity that sampled notes get: the bin's most frequent in training."""
    programs: Array
    """For each instrument bin, the MIDI program that sampled notes get: the bin's most frequent in training."""
    tempo: Annotated[float, Meta(ge=TEMPO_RANGE[0], le=TEMPO_RANGE[1])]
    monophonic: bool
    """Whether fewer than 1% of the training notes overlapped the next note."""

    @classmethod
    def fit(cls, preprocessor: ev.MusicPreprocessor, pieces: Sequence[Piece], sequences: Sequence[Array]) -> Self:
        counts = np.zeros((len(ev.FIELDS), max(ev.SIZES)), np.int64)
        for rows in sequences:
            np.add.at(counts, (np.arange(len(ev.FIELDS)), rows[:, : ev.LAST]), 1)
        varied = [field for field in (ev.VELOCITY, ev.INSTRUMENT) if np.count_nonzero(counts[field]) > 1]
        fields = [ev.PITCH] if preprocessor.rolls else [ev.WAIT, ev.PITCH, ev.DURATION, *varied]
        velocities, programs = (np.concatenate([each.notes[name] for each in pieces]) for name in _BINNED_FIELDS)
        tempo = float(np.median([piece.tempo for piece in pieces]))
        overlaps = sum(int((rows[1:, ev.WAIT] < rows[:-1, ev.DURATION]).sum()) for rows in sequences)
        monophonic = not preprocessor.rolls and overlaps < 0.01 * len(programs)
        numbers = _mode_per_bin(velocities, ev.VELOCITY_BIN), _mode_per_bin(programs, ev.PROGRAM_BIN)
        return cls(preprocessor, fields, counts, *numbers, tempo, monophonic)

    def __post_init__(self) -> None:
        in_order = [field for field in range(len(ev.FIELDS)) if field in self.fields]
        expect(self.fields == in_order and ev.PITCH in self.fields, "the pitch and other fields, in order")
        expect_array(self.counts, np.integer, len(ev.FIELDS), max(ev.SIZES))
        expect(self.counts[ev.PITCH, : ev.NONE].any(), "at least one note")
        expect_array(self.velocities, np.integer, 128 // ev.VELOCITY_BIN, high=127)
        expect_array(self.programs, np.integer, 128 // ev.PROGRAM_BIN, high=127)

    def encoder(self, size: int, linear_outputs: int = 1) -> Encoder:
        from rnnkit.tasks.music.head import NoteEncoder

        return NoteEncoder(self, size)

    @property
    def range(self) -> tuple[int, int]:
        """The lowest and the highest pitch in training."""
        pitches = np.flatnonzero(self.counts[ev.PITCH, : ev.NONE])
        return int(pitches[0]), int(pitches[-1])

    def encode(self, sequences: Sequence[Any]) -> Rows:
        return Rows(self.inputs(np.concatenate(sequences)), lengths_of(sequences))

    def batch(self, rows: Rows, shifts: Array | int = 0) -> Batch:
        """Build the network's inputs and targets from note events that are already transposed by `shifts` semitones."""
        values = rows.values.astype(np.int64)
        targets = {  # the keys are also the names of an exported graph's inputs
            "events": values[:, self.fields],
            "guides": self.reference_values(values),
            "clues": self.previous_fields(values),
        }
        inputs = Rows(self.inputs(values, shifts), rows.lengths)
        return Batch(inputs, {name: Rows(each, rows.lengths) for name, each in targets.items()})

    def inputs(self, rows: Array, shifts: Array | int = 0) -> Array:
        """Return the embedding ids (events, features) that describe the music before each note event."""
        return _embedding_ids(self._input_columns(rows, shifts))

    def reference_values(self, rows: Array) -> Array:
        """Return, per note event, the earlier values that its fields are scored against, such as the last pitch."""
        return rows[:, [column for field in self.fields for column in (ev.REPEAT + field, *INTERVAL_REFERENCES[field])]]

    def previous_fields(self, rows: Array) -> Array:
        """Return embedding ids of each note's own fields, so that later ones (pitch) can depend on earlier (wait)."""
        columns = [column for field in self.fields for column in self._previous_field_columns(rows, field)]
        return _embedding_ids(columns) if columns else np.zeros((len(rows), 0), np.int64)

    @cached_property
    def num_input_embeddings(self) -> int:
        return sum(size for _, size in self._input_columns(_NO_ROWS, 0))

    @cached_property
    def previous_field_sizes(self) -> list[list[int]]:
        """For each predicted note field, the embedding table sizes of its features in `previous_fields`."""
        return [[size for _, size in self._previous_field_columns(_NO_ROWS, field)] for field in self.fields]

    def _input_columns(self, rows: Array, shifts: Array | int) -> _Columns:
        """List each categorical input feature as (values, cardinality). One is the transposition, to reveal the key."""
        last, repeat, voice = rows[:, ev.LAST + ev.PITCH], rows[:, ev.REPEAT + ev.PITCH], rows[:, ev.VOICE_PITCH]
        log_scaled = ev.MATCH_LENGTH, ev.MATCH_DISTANCE, ev.MATCH_ALIGNMENT, ev.POSITION, ev.TEMPO
        return [
            *((rows[:, event + field], ev.SIZES[field]) for event in (ev.LAST, ev.REPEAT) for field in self.fields),
            *((_TIME_BUCKET[rows[:, ev.LAST + field]], ev.LOG_BUCKETS) for field in (ev.WAIT, ev.DURATION)),
            *((_PITCH_CLASS[pitch], 13) for pitch in (last, repeat, voice)),
            *((INTERVAL_IDS[pitch, last], NUM_INTERVALS) for pitch in (rows[:, ev.SECOND_LAST_PITCH], repeat, voice)),
            *((rows[:, column], ev.LOG_BUCKETS) for column in log_scaled),
            *_metre_columns(rows[:, ev.CLOCK]),
            (np.full(len(rows), MAX_SHIFT) + shifts, 2 * MAX_SHIFT + 1),
        ]

    def _previous_field_columns(self, rows: Array, field: int) -> _Columns:
        if field == self.fields[-1]:
            return []
        values = rows[:, field]
        columns = [(values, ev.SIZES[field]), (values == rows[:, ev.REPEAT + field], 2)]
        if field == ev.WAIT:
            columns += [(_TIME_BUCKET[values], ev.LOG_BUCKETS), *_metre_columns(rows[:, ev.CLOCK] + ev.TIMES[values])]
        if field == ev.PITCH:
            columns.append((INTERVAL_IDS[rows[:, ev.LAST + ev.PITCH], values], NUM_INTERVALS))
        return columns

    def notes(self, events: Array, prefix: Notes) -> Notes:
        """Convert sampled events to notes that continue `prefix`, reusing its MIDI programs where possible."""
        programs = self.programs.copy()
        if ev.INSTRUMENT in self.fields:
            programs[prefix["program"] // ev.PROGRAM_BIN] = prefix["program"]
        notes = np.zeros(len(events), NOTE)
        ticks = np.rint(prefix["start"].max(initial=0) * ev.TICKS_PER_BEAT) + ev.TIMES[events[:, ev.WAIT]].cumsum()
        notes["start"] = ticks / ev.TICKS_PER_BEAT
        notes["duration"] = ev.TIMES[events[:, ev.DURATION]] / ev.TICKS_PER_BEAT
        if self.monophonic:
            until_next = np.diff(notes["start"], append=np.inf)
            notes["duration"] = notes["duration"].clip(max=until_next)
        notes["pitch"], notes["velocity"] = events[:, ev.PITCH], self.velocities[events[:, ev.VELOCITY]]
        notes["program"] = programs[events[:, ev.INSTRUMENT]]
        for field, name in zip((ev.VELOCITY, ev.INSTRUMENT), _BINNED_FIELDS, strict=True):
            if field not in self.fields and len(prefix):  # a field that is not predicted follows the prefix
                notes[name] = np.bincount(prefix[name]).argmax()
        return notes


@dataclass
class Excerpts(Batch):
    """The music training set, which each epoch cuts into excerpts at new offsets and randomly transposes.

    A batch thus has many sequences from many pieces, however long those are. Scoring always reads whole pieces.
    """

    inputs: Rows
    features: NoteFeatures
    window: int
    transpose: int

    def groups(self, tokens: int, random: np.random.Generator | None = None) -> list[Array]:
        """Cut the music into excerpts, and group those into minibatches of (start, length, transposition) rows."""
        random = random or np.random.default_rng(0)
        rows, size = self.inputs, len(self.inputs.values)
        window = min(self.window, tokens, size)
        starts = np.union1d(rows.starts, np.arange(random.integers(window), size, window))
        pitches, row_ids = rows.values[:, ev.PITCH], rows.starts.searchsorted(starts, "right") - 1
        down = np.minimum(np.minimum.reduceat(pitches, rows.starts), self.transpose)
        up = np.minimum(ev.NONE - 1 - np.maximum.reduceat(pitches % ev.NONE, rows.starts), self.transpose)
        shifts = random.integers(-down[row_ids], up[row_ids], endpoint=True)
        excerpts = random.permutation(np.stack([starts, np.diff(starts, append=size), shifts], axis=1))
        return np.array_split(excerpts, max(size // tokens, 1))

    def take(self, items: Array) -> Batch:
        starts, lengths, shifts = items.T
        values = self.inputs.values[concatenated_ranges(starts, lengths)]
        pitches, shifts = values[:, ev.PITCH_COLUMNS], shifts.repeat(lengths)
        values[:, ev.PITCH_COLUMNS] = pitches + shifts[:, None] * (pitches != ev.NONE)
        return self.features.batch(Rows(values, np.ascontiguousarray(lengths)), shifts)

    def parts(self, tokens: int) -> Iterable[Batch]:
        return (self.features.batch(self.inputs.take(items)) for items in super().groups(tokens))


def _mode_per_bin(numbers: Array, bin_size: int) -> Array:
    """For each bin of the MIDI values 0 to 127, its most frequent value in `numbers`, or its middle if it has none."""
    counts = np.bincount(numbers, minlength=128).reshape(-1, bin_size)
    return np.arange(0, 128, bin_size) + np.where(counts.any(axis=1), counts.argmax(axis=1), bin_size // 2)


def _metre_columns(clock: Array) -> _Columns:
    """Return metrical position features: the tick within the beat, and the half beat within a 4/4 and a 3/4 bar."""
    halves = clock // (ev.TICKS_PER_BEAT // 2)
    return [(clock % ev.TICKS_PER_BEAT, ev.TICKS_PER_BEAT), (halves % 8, 8), (halves % 6, 6)]


def _embedding_ids(columns: _Columns) -> Array:
    """Stack categorical features as (rows, features) of ids, offset so that all index one embedding table."""
    values, sizes = zip(*columns, strict=True)
    return np.stack(values, axis=1) + starts_of(np.array(sizes))
