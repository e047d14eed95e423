"""Follows where a piece is in a cycle: its key in the cycle of 12 pitch classes, or its place in the cycle of a bar.

A profile says how often the notes of each kind fall on each place of a cycle. Profiles are learned from the training
pieces, so no scale or metre is built in. A hypothesis is a profile with an origin, such as a tonic or a bar line. Its
score is the log-likelihood ratio of the notes so far, in which older notes count for less.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import Annotated, Self

import numpy as np
from msgspec import Meta
from msgspec.structs import replace

from rnnkit.batch import Array, starts_of
from rnnkit.storage.schema import Saved, expect, expect_array
from rnnkit.tasks.music import events as ev
from rnnkit.tasks.music.events import KINDS, LOG_BUCKETS

_DECAY = 0.99  # per event, so that a new key or a shifted beat takes over within about 70 events
_BLOCK = 256  # events that are scored at once
_ITERATIONS = 3
_SMOOTHING = 0.02  # the share of each profile that is uniform, besides one made-up note on each place
_LENGTH_PENALTY = 0.02  # nats per note for each factor of e in a period, since more places fit by chance
_MIN_SHARE = 0.02  # a profile that fewer of the pieces choose is dropped
_MAX_PIECES = 2000  # to learn the profiles from
_LAST_PITCH = ev.LAST + ev.PITCH
_TIE_BREAK = 1e-7


class Cycle(Saved):
    """Learned profiles of one or more periods. Their places, and the hypotheses, are numbered end to end."""

    periods: Annotated[list[Annotated[int, Meta(ge=1, le=256)]], Meta(min_length=1, max_length=16)]
    profiles: Array
    """(kinds of note, places): the log of how much more often than by chance such a note falls on that place."""
    prior: Array
    """The log prior probability of each hypothesis, up to a constant."""

    def __post_init__(self) -> None:
        expect_array(self.profiles, np.float32, KINDS, sum(self.periods), low=-100, high=100)
        expect_array(self.prior, np.float32, sum(self.periods), low=-100, high=100)

    @classmethod
    def fit(cls, pieces: Sequence[tuple[Array, Array]], seeds: Sequence[Array]) -> Self:
        """Learn profiles by hard expectation maximisation: align each piece to its best profile, then count again.

        A piece is the (values, kinds) of its notes. `seeds` has a first guess at the profile of each possible period.
        """
        counts = [np.stack([_histogram(*piece, len(seed)) for piece in pieces]) for seed in seeds]
        profiles = [np.tile(seed - np.log(np.exp(seed).mean()), (KINDS, 1)) for seed in seeds]
        for _ in range(_ITERATIONS):  # each period first learns from all pieces, so that no guess rules one out
            fits = list(map(_mean_scores, counts, profiles, strict=True))
            profiles = [_profile(each, fit.argmax(1)) for each, fit in zip(counts, fits, strict=True)]
        for _ in range(_ITERATIONS):
            fits = list(map(_mean_scores, counts, profiles, strict=True))
            chosen = np.argmax([fit.max(1) - _LENGTH_PENALTY * np.log(fit.shape[1]) for fit in fits], 0)
            kept = [each for each in range(len(fits)) if (chosen == each).mean() >= _MIN_SHARE]
            origins = [fits[each][chosen == each].argmax(1) for each in kept]
            profiles = [_profile(counts[each][chosen == each], at) for each, at in zip(kept, origins, strict=True)]
            counts = [counts[each] for each in kept]
        periods = [profile.shape[1] for profile in profiles]
        prior = [np.log(np.bincount(at, minlength=size) + 0.5) for at, size in zip(origins, periods, strict=True)]
        return cls(periods, np.concatenate(profiles, 1).astype(np.float32), np.concatenate(prior).astype(np.float32))

    @property
    def size(self) -> int:
        """The number of places, which is also that of hypotheses."""
        return len(self.prior)

    def advance(self, places: Array, steps: Array) -> Array:
        """Return the places that lie `steps` after `places`, each in its own cycle."""
        first, period = (each[places] for each in self._spans)
        return first + (places - first + steps) % period

    def follow(self, values: Array, kinds: Array, scores: Array) -> tuple[Array, Array]:
        """Take in notes (time, pieces), after those that gave the hypotheses their `scores` (pieces, hypotheses).

        Returns three numbers for each note, and the new scores. The numbers are the note's place under the best
        hypothesis so far, and log-scaled buckets of that hypothesis's score and of its lead over the next best.
        """
        found = np.empty((*values.shape, 3), np.int16)
        for start in range(0, len(values), _BLOCK):
            block = slice(start, start + _BLOCK)
            evidence = np.concatenate([each[kinds[block], values[block] % len(each[0])] for each in self._evidence], 2)
            decays = _DECAY ** np.arange(1, len(evidence) + 1)[:, None, None]
            running = (scores + (evidence / decays).cumsum(0)) * decays
            scores, totals = running[-1], running + (self.prior - _TIE_BREAK * np.arange(self.size))
            best = totals.argmax(2, keepdims=True)
            top = np.take_along_axis(totals, best, 2)[..., 0]
            np.put_along_axis(totals, best, -np.inf, 2)
            first, period = (each[best[..., 0]] for each in self._spans)
            place = first + (values[block] - best[..., 0] + first) % period
            found[block] = np.stack([place, _bucket(top), _bucket(top - totals.max(2))], 2)
        return found, scores

    @cached_property
    def _spans(self) -> tuple[Array, Array]:
        """For each place, the first place of its cycle and that cycle's period."""
        periods = np.array(self.periods)
        return starts_of(periods).repeat(periods), periods.repeat(periods)

    @cached_property
    def _evidence(self) -> list[Array]:
        """For each profile, what a note adds to each origin's score: (kinds, the note's value, origins)."""
        return list(map(_rotations, np.split(self.profiles.astype(np.float64), np.cumsum(self.periods)[:-1], 1)))


class KeysAndBars(Saved):
    """The two cycles of a model of music: that of the pitch classes, and that of the ticks in a bar."""

    keys: Cycle
    bars: Cycle

    def __post_init__(self) -> None:
        expect(self.keys.periods == [12], "a cycle of 12 pitch classes")

    @classmethod
    def fit(cls, sequences: Sequence[Array]) -> Self:
        """Learn from the rows of pieces. The first guesses are a note with its fifth, and a beat that is halved."""
        sample = sequences[:: len(sequences) // _MAX_PIECES + 1]
        pitches, clocks = ([(rows[:, at], rows[:, ev.KIND]) for rows in sample] for at in (_LAST_PITCH, ev.CLOCK))
        keys = Cycle.fit(pitches, [np.isin(np.arange(12), (0, 7)) * 1.0])
        ticks = [np.arange(bar * ev.TICKS_PER_BEAT) for bar in ev.BAR_LENGTHS]
        seeds = [sum(each % span == 0 for span in (6, 12, 24)) + (each == 0) * 1.0 for each in ticks]
        bars = Cycle.fit(clocks, [*seeds, np.zeros(1)])  # a period of 1 is for notes that ignore their file's beats
        # Unless most pieces are like that, it is left out: a sample that strayed into it would not find the beat again.
        if bars.periods[-1] == 1 and np.exp(bars.prior[-1]) < len(sample) / 2:
            bars = Cycle.fit(clocks, seeds)
        # Without a prior, the key of a transposed piece is the transposed key.
        return cls(replace(keys, prior=np.zeros_like(keys.prior)), bars)

    def follow(self, rows: Array, scores: Sequence[Array] | None) -> tuple[Array, Sequence[Array]]:
        """Add the columns from `KEY` to `BAR_LEAD` to rows (time, pieces, columns), and return the new scores too."""
        key_scores, bar_scores = scores or (np.zeros((1, self.keys.size)), np.zeros((1, self.bars.size)))
        pitches, kinds = rows[..., _LAST_PITCH], rows[..., ev.KIND]
        key, key_scores = self.keys.follow(pitches, kinds, key_scores)
        bar, bar_scores = self.bars.follow(rows[..., ev.CLOCK], kinds, bar_scores)
        key[..., 0] = (pitches - key[..., 0]) % 12  # from the last pitch's degree to the tonic
        return np.concatenate([rows, key, bar], 2), (key_scores, bar_scores)


def _histogram(values: Array, kinds: Array, period: int) -> Array:
    """Count a piece's notes as (kinds, places). Kind 0 is an event that is no note."""
    cells = (kinds.astype(np.int64) * period + values % period)[kinds > 0]
    return np.bincount(cells, minlength=KINDS * period).reshape(KINDS, period)


def _rotations(profile: Array) -> Array:
    places = np.arange(profile.shape[1])
    return profile[:, (places[:, None] - places) % len(places)]


def _mean_scores(counts: Array, profile: Array) -> Array:
    """The mean log-likelihood ratio of each piece's notes under each origin: (pieces, origins)."""
    return np.tensordot(counts, _rotations(profile), 2) / counts.sum((1, 2))[:, None].clip(min=1)


def _profile(counts: Array, origins: Array) -> Array:
    total = 1 + np.sum([np.roll(each, -origin, 1) for each, origin in zip(counts, origins, strict=True)], 0)
    return np.log(_SMOOTHING + (1 - _SMOOTHING) * total / total.mean(1, keepdims=True))


def _bucket(scores: Array) -> Array:
    return np.rint(2.5 * np.log2(1 + scores.clip(min=0))).clip(max=LOG_BUCKETS - 1)
