"""Samples new pieces from a model of music."""

import numpy as np

from rnnkit import limits
from rnnkit.batch import Array, Rows
from rnnkit.decoding import SamplingRule
from rnnkit.errors import OptionError
from rnnkit.options import Sampling
from rnnkit.tasks.backend import Backend, StepOutputs, select_rows
from rnnkit.tasks.music import events as ev
from rnnkit.tasks.music.features import NoteFeatures
from rnnkit.tasks.music.notes import as_notes, notes_of_roll, tidy
from rnnkit.tasks.music.pieces import Piece
from rnnkit.tasks.music.reader import one_piece


class MusicSampler:
    """Samples one event at a time, for all the pieces at once. Each piece tracks its own context, as in training."""

    def __init__(self, features: NoteFeatures, backend: Backend) -> None:
        self._features, self._backend = features, backend

    def __call__(self, options: Sampling) -> list[Piece]:
        if options.only_new:
            raise OptionError("--only-new is for a language model, not for music")
        if options.length > limits.BEATS or options.n * options.length > limits.SAMPLED_NOTES:
            raise OptionError(
                f"--length can be at most {limits.BEATS:,}, and -n times --length {limits.SAMPLED_NOTES:,}"
            )
        features = self._features
        opening = one_piece(options.prefix, "--prefix") if options.prefix else Piece(as_notes([]), features.tempo)
        beats = len(opening.roll()) if features.preprocessor.rolls else 0
        pieces = []
        for events in self._continuations(opening, options):
            if features.preprocessor.rolls:
                pitches = events[:, ev.PITCH]
                steps = np.split(pitches, np.flatnonzero(pitches == ev.NONE) + 1)[:-1]
                notes = notes_of_roll([*[()] * beats, *(step[:-1] for step in steps)])
            else:
                notes = features.notes(events, opening.notes)
            length = beats + options.length if features.preprocessor.rolls else None
            notes = tidy(np.concatenate([opening.notes, notes]))
            pieces.append(Piece(notes, opening.tempo, length, given=len(opening.notes)))
        return pieces

    def _continuations(self, opening: Piece, options: Sampling) -> list[Array]:
        """The new events (count, all fields) of each piece."""
        preprocessor, random = self._features.preprocessor, np.random.default_rng(options.seed)
        rule = SamplingRule(options.temperature, options.top_k, options.top_p)
        heard, context = preprocessor.follow(opening)
        state = None
        if len(heard):
            state = select_rows(self._backend.step(self._features.encode([heard]))[1], np.zeros(options.n, np.int64))
        contexts = [context.copy() for _ in range(options.n)]
        barred_first = self._barred(options.unknown, chords=not len(heard))  # the opening's last chord gains no notes
        barred = self._barred(options.unknown, chords=not self._features.monophonic)

        usual = tuple(self._features.counts.argmax(axis=1).tolist())  # for the fields that are not drawn
        added = np.zeros(options.n, np.int64)
        while (going := added < options.length).any():
            rows = np.array([usual + each.known for each in contexts])
            output, state = self._backend.step(Rows.singles(self._features.inputs(rows)), state)
            self._draw(rows, output, barred if added.any() else barred_first, rule, random)
            for at in np.flatnonzero(going).tolist():
                contexts[at].hear(tuple(rows[at, : ev.LAST].tolist()))
            added += going & (rows[:, ev.PITCH] == ev.NONE if preprocessor.rolls else True)
        return [np.array(each.events[len(heard) :], np.int64).reshape(-1, ev.LAST) for each in contexts]

    def _draw(
        self, rows: Array, output: StepOutputs, barred: Array, rule: SamplingRule, random: np.random.Generator
    ) -> None:
        """Fills in the rows' events, one field at a time."""
        guides = self._features.guides(rows)
        for field in self._features.fields:
            log_probs = output(f"{ev.FIELDS[field]}_log_probs", guides=guides, clues=self._features.clues(rows))
            rows[:, field] = self._backend.choose(log_probs + barred[field, : ev.SIZES[field]], rule, random)

    def _barred(self, unknown: bool, chords: bool) -> Array:
        """(all fields, values), to add to the logits. Without `unknown`, a value must be one that training had."""
        barred = (self._features.counts == 0) & (not unknown)
        lowest, highest = self._features.range
        barred[ev.PITCH, lowest:highest] = False
        barred[ev.WAIT, 0] |= not chords
        return barred * np.float32(ev.IMPOSSIBLE)
