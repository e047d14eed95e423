"""Turns arrays of note events into the music network's inputs and targets, and cuts them into training batches."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Annotated, Any, Literal, NamedTuple, Self

import numpy as np
from msgspec import Meta
from msgspec import field as default

from rnnkit.batch import Array, Batch, Rows, concatenated_ranges, lengths_of, starts_of
from rnnkit.inputs.base import Features
from rnnkit.storage.schema import expect, expect_array
from rnnkit.tasks.music import events as ev
from rnnkit.tasks.music.cycles import KeysAndBars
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
_INTERVAL_REFERENCES = {
    ev.WAIT: [ev.LAST + ev.DURATION],  # because most notes start as the last one ends
    ev.PITCH: [ev.LAST + ev.PITCH, ev.VOICE_PITCH],
    ev.VELOCITY: [ev.LAST + ev.VELOCITY],
}
"""For a note field, the earlier values (as columns) from which the head also scores it as a difference."""
_DEGREES = np.where(_PITCHES == ev.NONE, 12, (_PITCHES - np.arange(12)[:, None]) % 12)
"""[key, pitch] is the number of semitones from the tonic up to the pitch, or 12 for `NONE`."""
_SIXTEENTH = ev.TICKS_PER_BEAT // 4
_PITCH_CLASS = np.append(_PITCHES[:-1] % 12, 12)
_TIME_BUCKET = np.rint(2 * np.log2(ev.TIMES + 1)).astype(np.int64)  # similar times share an embedding
_BINNED_FIELDS = "velocity", "program"
_NO_ROWS = np.zeros((0, ev.BAR_LEAD + 1), np.int64)

_Columns = list[tuple[Array, int]]
"""Categorical features: for each, its value in every row, and its number of possible values."""


class Reference(NamedTuple):
    """An earlier value that a note field is scored against, such as the last pitch, or the key."""

    values: Array
    """Its value in every row."""
    relations: Array
    """[its value, the field's value] is the id of their relation, such as an interval or a degree of the scale."""
    size: int
    """The number of such ids."""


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
    bars: Annotated[list[Literal[3, 4, 5, 7]], Meta(max_length=8)] = default(default_factory=lambda: [4, 3])
    """The lengths in beats of the bars that are counted from the start of a piece."""
    cycles: KeysAndBars | None = None
    """The profiles by which a piece's key and its bars are followed. Models of format 1 have none."""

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
        cycles = KeysAndBars.fit(sequences)
        bars: Any = [period // ev.TICKS_PER_BEAT for period in cycles.bars.periods if period > 1]
        return cls(preprocessor, [*fields, ev.END], counts, *numbers, tempo, monophonic, bars, cycles)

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

    @property
    def note_fields(self) -> list[int]:
        """The predicted fields but for the end of the piece. They make up a piece's `log_prob`."""
        return [field for field in self.fields if field != ev.END]

    def encode(self, sequences: Sequence[Any]) -> Rows:
        rows = self.followed(sequences)
        return Rows(self.inputs(rows.values), rows.lengths)

    def followed(self, sequences: Sequence[Any]) -> Rows:
        """Join the rows of whole pieces, with the columns of `follow`."""
        return Rows(np.concatenate([self.follow(rows[:, None])[0][:, 0] for rows in sequences]), lengths_of(sequences))

    def follow(self, rows: Array, scores: Sequence[Array] | None = None) -> tuple[Array, Sequence[Array]]:
        """Add the key and the place in the bar to rows (time, pieces, columns). `scores` carries on an earlier call."""
        if not self.cycles:
            return np.pad(rows, [(0, 0), (0, 0), (0, _NO_ROWS.shape[1] - rows.shape[2])]), []
        return self.cycles.follow(rows, scores)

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
        columns = []
        for field in self.fields:
            columns += [rows[:, ev.REPEAT + field], *(each.values for each in self.references(field, rows))]
        return np.stack(columns, 1)

    def references(self, field: int, rows: Array = _NO_ROWS) -> list[Reference]:
        """List what a note field is scored against, besides the repeat prediction."""
        intervals = INTERVAL_IDS[:, : ev.SIZES[field]]
        found = [Reference(rows[:, column], intervals, NUM_INTERVALS) for column in _INTERVAL_REFERENCES.get(field, [])]
        if self.cycles and field == ev.PITCH:
            found.append(Reference(rows[:, ev.KEY], _DEGREES, 13))
        if self.cycles and field == ev.WAIT:
            found.append(Reference(rows[:, ev.LAST_GAP], intervals, NUM_INTERVALS))
        if self.cycles and field in (ev.WAIT, ev.DURATION):
            places = rows[:, ev.BAR_PLACE] if field == ev.WAIT else self._onset_places(rows)
            found += [Reference(places, *each) for each in self._landings]
        return found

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
        columns = [
            *((rows[:, at + field], ev.SIZES[field]) for at in (ev.LAST, ev.REPEAT) for field in self.note_fields),
            *((_TIME_BUCKET[rows[:, ev.LAST + field]], ev.LOG_BUCKETS) for field in (ev.WAIT, ev.DURATION)),
            *((_PITCH_CLASS[pitch], 13) for pitch in (last, repeat, voice)),
            *((INTERVAL_IDS[pitch, last], NUM_INTERVALS) for pitch in (rows[:, ev.SECOND_LAST_PITCH], repeat, voice)),
            *((rows[:, column], ev.LOG_BUCKETS) for column in log_scaled),
            *self._clock_columns(rows[:, ev.CLOCK]),
            (np.full(len(rows), MAX_SHIFT) + shifts, 2 * MAX_SHIFT + 1),
        ]
        if self.cycles:
            fits = ev.KEY_FIT, ev.KEY_LEAD, ev.BAR_FIT, ev.BAR_LEAD
            columns += [(rows[:, column], ev.LOG_BUCKETS) for column in fits]
            columns += [(_DEGREES[rows[:, ev.KEY], pitch], 13) for pitch in (last, repeat, voice)]
            columns += self._place_columns(rows[:, ev.BAR_PLACE])
        return columns

    def _previous_field_columns(self, rows: Array, field: int) -> _Columns:
        if field == self.fields[-1]:
            return []
        values = rows[:, field]
        columns = [(values, ev.SIZES[field]), (values == rows[:, ev.REPEAT + field], 2)]
        if field == ev.WAIT:
            columns += [
                (_TIME_BUCKET[values], ev.LOG_BUCKETS),
                *self._clock_columns(rows[:, ev.CLOCK] + ev.TIMES[values]),
            ]
        if field == ev.PITCH:
            columns.append((INTERVAL_IDS[rows[:, ev.LAST + ev.PITCH], values], NUM_INTERVALS))
        if self.cycles and field == ev.WAIT:
            columns += self._place_columns(self._onset_places(rows))
        if self.cycles and field == ev.PITCH:
            columns.append((_DEGREES[rows[:, ev.KEY], values], 13))
        if self.cycles and field == self.note_fields[-1]:  # only for the end: it would help the rest to memorise pieces
            columns.append((rows[:, ev.ELAPSED], ev.LOG_BUCKETS))
        return columns

    def _clock_columns(self, clock: Array) -> _Columns:
        """Return a time's tick within the file's beat, and its half beat within each of `bars`."""
        halves = clock // (ev.TICKS_PER_BEAT // 2)
        return [(clock % ev.TICKS_PER_BEAT, ev.TICKS_PER_BEAT), *((halves % (2 * bar), 2 * bar) for bar in self.bars)]

    def _place_columns(self, places: Array) -> _Columns:
        """Return the tick within the beat, and the nearest sixteenth within the bar, of places that were followed."""
        assert self.cycles
        bars = self.cycles.bars
        sixteenths = bars.advance(places, np.array(_SIXTEENTH // 2)) // _SIXTEENTH
        return [(places % ev.TICKS_PER_BEAT, ev.TICKS_PER_BEAT), (sixteenths, -(-bars.size // _SIXTEENTH))]

    def _onset_places(self, rows: Array) -> Array:
        assert self.cycles
        return self.cycles.bars.advance(rows[:, ev.BAR_PLACE], ev.TIMES[rows[:, ev.WAIT]])

    @cached_property
    def _landings(self) -> _Columns:
        """The `_place_columns` of where each time leads from each place. No time at all has an id of its own."""
        assert self.cycles
        places = self.cycles.bars.advance(np.arange(self.cycles.bars.size)[:, None], ev.TIMES)
        return [(np.where(ev.TIMES > 0, ids, size), size + 1) for ids, size in self._place_columns(places)]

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
        values[:, ev.KEY] = (values[:, ev.KEY] + shifts) % 12
        return self.features.batch(Rows(values, np.ascontiguousarray(lengths)), shifts)

    def parts(self, tokens: int) -> Iterable[Batch]:
        return (self.features.batch(self.inputs.take(items)) for items in super().groups(tokens))


def _mode_per_bin(numbers: Array, bin_size: int) -> Array:
    """For each bin of the MIDI values 0 to 127, its most frequent value in `numbers`, or its middle if it has none."""
    counts = np.bincount(numbers, minlength=128).reshape(-1, bin_size)
    return np.arange(0, 128, bin_size) + np.where(counts.any(axis=1), counts.argmax(axis=1), bin_size // 2)


def _embedding_ids(columns: _Columns) -> Array:
    """Stack categorical features as (rows, features) of ids, offset so that all index one embedding table."""
    values, sizes = zip(*columns, strict=True)
    return np.stack(values, axis=1) + starts_of(np.array(sizes))
