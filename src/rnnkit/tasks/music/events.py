"""Represents music as a sequence of note events, each with features of the music before it.

An event is a note with five quantised fields: the wait since the previous note, pitch, duration, velocity and
instrument. In a piano roll it is one pitch of a step, from the highest down, or the `NONE` that ends the step. A sixth
field says whether the piece ends with this event.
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

TICKS_PER_BEAT = 24
"""The time resolution of note events, which is enough for triplets, thirty-second notes and swing."""
TIMES = np.r_[0:48, 48:96:3, 96:192:6, 192:384:12, 384:769:24]
"""The values, in ticks, that note durations and gaps between onsets are rounded to. Exact up to 2 beats."""
NONE = PITCHES
"""The pitch value, one past the MIDI range, that means "no pitch". In a piano roll it ends a chord."""
VELOCITY_BIN, PROGRAM_BIN = 4, 8
"""Bin widths that quantise MIDI velocities and MIDI programs (instruments) into a note event's fields."""

MASKED_LOGIT = -1e9
"""The logit given to a forbidden value, so that its probability after softmax is exactly 0."""

FIELDS = ("wait", "pitch", "duration", "velocity", "instrument", "end")
SIZES = len(TIMES), PITCHES + 1, len(TIMES), 128 // VELOCITY_BIN, 128 // PROGRAM_BIN, 2
WAIT, PITCH, DURATION, VELOCITY, INSTRUMENT, END = range(len(FIELDS))

# A row has the fields of its event, then those of the last event, then those of the repeat prediction, and then the
# other columns that `MusicContext` computes. `LAST + PITCH`, for example, is the column of the last event's pitch.
LAST, REPEAT, _OTHERS = len(FIELDS), 2 * len(FIELDS), 3 * len(FIELDS)
MATCH_LENGTH, MATCH_DISTANCE, MATCH_ALIGNMENT = range(_OTHERS, _OTHERS + 3)
SECOND_LAST_PITCH, VOICE_PITCH, CLOCK, POSITION, TEMPO, ELAPSED, LAST_GAP, KIND = range(_OTHERS + 3, _OTHERS + 11)
CONTEXT_COLUMNS = KIND + 1
# `NoteFeatures.follow` adds these: the tonic's pitch class, the last event's place in its bar, and how sure each is.
KEY, KEY_FIT, KEY_LEAD, BAR_PLACE, BAR_FIT, BAR_LEAD = range(CONTEXT_COLUMNS, CONTEXT_COLUMNS + 6)
PITCH_COLUMNS = [PITCH, LAST + PITCH, REPEAT + PITCH, SECOND_LAST_PITCH, VOICE_PITCH]
BAR_LENGTHS = 3, 4, 5, 7
"""The lengths in beats that training may find. A bar of 2 to 8 quarters or eighths fits one, or is twice as long."""
CLOCK_PERIOD = math.lcm(*BAR_LENGTHS) * TICKS_PER_BEAT
"""The period in ticks of `CLOCK`, the time since the start of the piece."""
KINDS = 6
"""The values of `KIND`: 0 for no note, then notes by octaves of duration, or in a roll held and new pitches."""
LOG_BUCKETS = 24
"""The number of embedding buckets for each log-scaled feature, such as tempo or the length of a repeat."""

Event = tuple[int, ...]

_NO_EVENT = (0, NONE, 0, 0, 0, 0)
_NGRAMS = [(size, (1 << 8 * size) - 1) for size in (24, 12, 6, 3)]  # lengths, and bit masks at one byte per pitch
_TIMES = TIMES.tolist()
_DURATION_KINDS = (1 + np.searchsorted([8, 16, 32, 64], TIMES)).tolist()
_BEAT_TOLERANCE = 0.125


class MusicContext:
    """Tracks a piece of music note by note, and computes the features from which its next note is predicted.

    `columns` holds those features. Music repeats over longer spans than a recurrent state can hold, so they include a
    repeat prediction: the event that followed the most recent earlier occurrence of the last few pitches.
    """

    def __init__(self, rolls: bool, tempo: float, repeats: bool = True) -> None:
        self._rolls, self._repeats = rolls, repeats
        self._tempo = round(2 * math.log2(tempo))
        self.events: list[Event] = []
        self._clocks: list[int] = []
        self._ngram_ends: list[dict[int, int]] = [{} for _ in _NGRAMS]
        self._recent_pitches = self._match_length = self._clock = self._last_gap = 0
        self._repeat_index = -1
        self._chord: list[int] = []
        self._previous_chord: list[int] = []
        self.columns: tuple[int, ...] = (*_NO_EVENT, *_NO_EVENT, 0, 0, 0, NONE, NONE, 0, 0, self._tempo, 0, 0, 0)

    def copy(self) -> Self:
        """Return a copy that can be continued independently."""
        other = copy.copy(self)
        other.events, other._clocks, other._chord = [*self.events], [*self._clocks], [*self._chord]
        other._ngram_ends = list(map(dict, self._ngram_ends))
        return other

    def append(self, event: Event) -> None:
        """Add a note event to the history, and update `columns`, the features for predicting the next one."""
        events, pitch = self.events, event[PITCH]
        second_last = events[-1][PITCH] if events else NONE
        events.append(event)
        repeat_prediction = self._predict_repeat(pitch) if self._repeats else _NO_EVENT
        voice = self._advance(event[WAIT], pitch)
        self._clocks.append(self._clock)
        position = min(len(events).bit_length(), 8)
        elapsed = min(((self._clock // TICKS_PER_BEAT) ** 2).bit_length(), LOG_BUCKETS - 1)
        self._last_gap = event[WAIT] or self._last_gap
        kind = (
            (pitch != NONE) * (1 + (pitch in self._previous_chord)) if self._rolls else _DURATION_KINDS[event[DURATION]]
        )
        timing = self._clock % CLOCK_PERIOD, position, self._tempo, elapsed, self._last_gap, kind
        self.columns = (*event, *repeat_prediction, *self._match_features(), second_last, voice, *timing)

    def _match_features(self) -> tuple[int, int, int]:
        """Return three log-scaled features of the earlier passage that the latest notes seem to repeat.

        They are the length of the match, its distance in beats, and the largest power of 2 that divides the distance.
        The length is capped at the distance in events, or else samples would get stuck in short loops.
        """
        if self._repeat_index < 0:
            return 0, 0, 0
        match = min(self._match_length, len(self.events) - self._repeat_index, 100)
        beats, ticks = divmod(self._clock - self._clocks[self._repeat_index - 1], TICKS_PER_BEAT)
        alignment = 0 if ticks else min((beats & -beats).bit_length(), 7)
        return (match * match).bit_length(), min((beats * beats).bit_length(), 16), alignment

    def _predict_repeat(self, pitch: int) -> Event:
        """Guess the next note event: the one that followed the longest earlier match of the latest pitches.

        After a wrong prediction the match is followed until a better one is found, as a varied repeat often resumes.
        """
        if self._repeat_index >= 0:
            self._match_length = self._match_length + 1 if self.events[self._repeat_index][PITCH] == pitch else 0
            self._repeat_index += 1
        recent = self._recent_pitches = (self._recent_pitches << 8 | pitch + 1) & _NGRAMS[0][1]
        for (size, mask), ends in zip(_NGRAMS, self._ngram_ends, strict=True):
            ngram = recent & mask
            if size > self._match_length and ngram in ends:
                self._match_length, self._repeat_index = size, ends[ngram]
            ends[ngram] = len(self.events)
        return self.events[self._repeat_index] if self._repeat_index >= 0 else _NO_EVENT

    def _advance(self, wait: int, pitch: int) -> int:
        """Advance the clock, and return a reference pitch for voice leading, or `NONE`.

        In a piano roll that is the next voice's pitch in the previous chord, and otherwise the top of this chord.
        """
        if wait or pitch == NONE:
            self._clock += _TIMES[wait] or TICKS_PER_BEAT
            self._previous_chord, self._chord = self._chord, []
        if pitch != NONE:
            self._chord.append(pitch)
        voices = self._previous_chord[len(self._chord) :] if self._rolls else self._chord
        return voices[0] if voices else NONE


class MusicPreprocessor(Preprocessor):
    """Converts a piece of music to an integer array with a row per note event: its fields, then context features."""

    rolls: bool
    """Whether pieces are read as piano rolls instead of notes."""
    repeats: bool = True
    """Whether the features include a repeat prediction."""
    own_grid: bool = False
    """Whether times are rounded to the ticks that suit the piece best, which may lie between those of its file."""

    kind = "music"
    unit = "event"

    def split_all(self, inputs: Sequence[Piece], broken: dict[int, str] | None = None) -> list[Array]:
        for piece in inputs:
            starts = piece.notes["start"]
            if self.rolls and len(off_beat := starts[abs(starts - starts.round()) > _BEAT_TOLERANCE]):
                raise DataError(
                    f"{piece.name}: a note starts at beat {off_beat[0]:g}, but this model learned piano rolls, "
                    "whose notes start on whole beats; train one on MIDI files"
                )
        return [self.rows_and_context(piece)[0] for piece in inputs]

    def rows_and_context(self, piece: Piece) -> tuple[Array, MusicContext]:
        """Encode a piece of music as a row per note event, and also return the `MusicContext` to continue it from."""
        context, rows = MusicContext(self.rolls, piece.tempo, self.repeats), []
        for event in self.events(piece):
            rows.append(event + context.columns)
            context.append(event)
        array = np.array(rows, np.int16).reshape(-1, CONTEXT_COLUMNS)
        array[-1:, END] = 1
        return array, context

    def events(self, piece: Piece) -> list[Event]:
        if self.rolls:
            return [(0, pitch, 0, 0, 0, 0) for step in piece.roll() for pitch in [*step[::-1], NONE]]
        starts = piece.notes["start"] * TICKS_PER_BEAT
        # Notes that all lie half a tick off would otherwise be rounded now up and now down.
        offset = np.angle(np.exp(2j * np.pi * starts).sum()) / (2 * np.pi) if self.own_grid else 0.0
        ticks = np.rint(starts - offset).clip(min=0)
        order = np.lexsort((-piece.notes["pitch"], ticks))
        notes, ticks = piece.notes[order], ticks[order]
        waits = np.diff(ticks, prepend=0)
        ends = np.rint((notes["start"] + notes["duration"]) * TICKS_PER_BEAT - offset)
        durations = np.maximum(_nearest_time(ends - ticks), 1)
        velocities, instruments = notes["velocity"] // VELOCITY_BIN, notes["program"] // PROGRAM_BIN
        fields = _nearest_time(waits), notes["pitch"], durations, velocities, instruments, np.zeros_like(durations)
        return list(zip(*(field.tolist() for field in fields), strict=True))

    def step_labels(self, sequence: Array, count: int) -> Iterable[str]:
        return [START_LABEL, *("|" if pitch == NONE else pitch_name(pitch) for pitch in sequence[:-1, PITCH].tolist())]


def _nearest_time(ticks: Array) -> Array:
    return np.searchsorted((TIMES[:-1] + TIMES[1:]) / 2, ticks)
