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
from rnnkit.tasks.music.notes import as_notes, normalize_notes, notes_of_roll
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
        prefix = one_piece(options.prefix, "--prefix") if options.prefix else Piece(as_notes([]), features.tempo)
        beats = len(prefix.roll()) if features.preprocessor.rolls else 0
        pieces = []
        for events in self._continuations(prefix, options):
            if features.preprocessor.rolls:
                pitches = events[:, ev.PITCH]
                steps = np.split(pitches, np.flatnonzero(pitches == ev.NONE) + 1)[:-1]
                notes = notes_of_roll([*[()] * beats, *(step[:-1] for step in steps)])
            else:
                notes = features.notes(events, prefix.notes)
            length = beats + options.length if features.preprocessor.rolls else None
            notes = normalize_notes(np.concatenate([prefix.notes, notes]))
            pieces.append(Piece(notes, prefix.tempo, length, given=len(prefix.notes)))
        return pieces

    def _continuations(self, prefix: Piece, options: Sampling) -> list[Array]:
        """Sample the new events (count, all fields) of each piece."""
        preprocessor, random = self._features.preprocessor, np.random.default_rng(options.seed)
        rule = SamplingRule(options.temperature, options.top_k, options.top_p)
        prefix_rows, context = preprocessor.rows_and_context(prefix)
        state = None
        if len(prefix_rows):
            _, state = self._backend.step(self._features.encode([prefix_rows]))
            state = select_rows(state, np.zeros(options.n, np.int64))
        contexts = [context.copy() for _ in range(options.n)]
        # The first event may not add a note to the last chord of the prefix.
        first_mask = self._logit_mask(options.unknown, chords=not len(prefix_rows))
        mask = self._logit_mask(options.unknown, chords=not self._features.monophonic)

        default_event = tuple(self._features.counts.argmax(axis=1).tolist())  # for the fields that are not sampled
        added = np.zeros(options.n, np.int64)
        while (unfinished := added < options.length).any():
            rows = np.array([default_event + each.columns for each in contexts])
            output, state = self._backend.step(Rows.singles(self._features.inputs(rows)), state)
            self._sample_fields(rows, output, mask if added.any() else first_mask, rule, random)
            for item in np.flatnonzero(unfinished).tolist():
                contexts[item].append(tuple(rows[item, : ev.LAST].tolist()))
            added += unfinished & (rows[:, ev.PITCH] == ev.NONE if preprocessor.rolls else True)
        return [np.array(each.events[len(prefix_rows) :], np.int64).reshape(-1, ev.LAST) for each in contexts]

    def _sample_fields(
        self, rows: Array, output: StepOutputs, mask: Array, rule: SamplingRule, random: np.random.Generator
    ) -> None:
        """Sample an event into each row, in place, one field at a time."""
        reference_values = self._features.reference_values(rows)
        for field in self._features.fields:
            previous_fields = self._features.previous_fields(rows)
            log_probs = output(f"{ev.FIELDS[field]}_log_probs", guides=reference_values, clues=previous_fields)
            rows[:, field] = self._backend.choose(log_probs + mask[field, : ev.SIZES[field]], rule, random)

    def _logit_mask(self, unknown: bool, chords: bool) -> Array:
        """Build an additive mask (all fields, values) that forbids values unseen in training, unless `unknown`.

        Any pitch within the training range is allowed. Without `chords`, a wait of 0 is forbidden.
        """
        mask = (self._features.counts == 0) & (not unknown)
        lowest, highest = self._features.range
        mask[ev.PITCH, lowest:highest] = False
        mask[ev.WAIT, 0] |= not chords
        return mask * np.float32(ev.MASKED_LOGIT)
