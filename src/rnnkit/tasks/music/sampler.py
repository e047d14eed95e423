"""Samples new pieces from a model of music."""

import numpy as np

from rnnkit import limits
from rnnkit.batch import Array, Rows
from rnnkit.decoding import SamplingRule
from rnnkit.errors import OptionError
from rnnkit.options import Sampling
from rnnkit.tasks.backend import Backend, select_rows
from rnnkit.tasks.music import events as ev
from rnnkit.tasks.music.features import NoteFeatures
from rnnkit.tasks.music.notes import as_notes, normalize_notes, notes_of_roll
from rnnkit.tasks.music.pieces import Piece
from rnnkit.tasks.music.reader import one_piece


def sample_pieces(features: NoteFeatures, backend: Backend, options: Sampling) -> list[Piece]:
    """Generate `options.n` pieces of music, each continuing the music in `options.prefix` if that is set."""
    if options.only_new:
        raise OptionError("--only-new is for a language model, not for music")
    if options.until_end and ev.END not in features.fields:
        raise OptionError("--until-end needs a model that learned where pieces end; train this one anew")
    if options.length > limits.BEATS or options.n * options.length > limits.SAMPLED_NOTES:
        raise OptionError(f"--length can be at most {limits.BEATS:,}, and -n times --length {limits.SAMPLED_NOTES:,}")
    prefix = one_piece(options.prefix, "--prefix") if options.prefix else Piece(as_notes([]), features.tempo)
    beats = len(prefix.roll()) if features.preprocessor.rolls else 0
    pieces = []
    for events in _continuations(features, backend, prefix, options):
        if features.preprocessor.rolls:
            pitches = events[:, ev.PITCH]
            steps = np.split(pitches, np.flatnonzero(pitches == ev.NONE) + 1)[:-1]
            notes, length = notes_of_roll([*[()] * beats, *(step[:-1] for step in steps)]), beats + len(steps)
        else:
            notes, length = features.notes(events, prefix.notes), None
        notes = normalize_notes(np.concatenate([prefix.notes, notes]))
        pieces.append(Piece(notes, prefix.tempo, length, given=len(prefix.notes)))
    return pieces


def _continuations(features: NoteFeatures, backend: Backend, prefix: Piece, options: Sampling) -> list[Array]:
    """Sample the note events that continue `prefix`, as an array (events, fields) for each of `options.n` samples."""
    preprocessor, random = features.preprocessor, np.random.default_rng(options.seed)
    rule = SamplingRule(options.temperature, options.top_k, options.top_p)
    prefix_rows, context = preprocessor.rows_and_context(prefix)
    state, scores = None, None
    if len(prefix_rows):
        followed, scores = features.follow(prefix_rows[:, None])
        _, state = backend.step(Rows(features.inputs(followed[:, 0]), np.array([len(followed)])))
        state = select_rows(state, np.zeros(options.n, np.int64))
    contexts = [context.copy() for _ in range(options.n)]
    # The first event may not add a note to the last chord of the prefix.
    first_mask = _logit_mask(features, options.unknown, chords=not len(prefix_rows))
    later_mask = _logit_mask(features, options.unknown, chords=not features.monophonic)

    default_event = (*features.counts[: ev.END].argmax(axis=1).tolist(), 0)  # for the fields that are not sampled
    added, ended = np.zeros(options.n, np.int64), np.zeros(options.n, bool)
    while (unfinished := (added < options.length) & ~ended).any():
        (rows,), scores = features.follow(np.array([[default_event + each.columns for each in contexts]]), scores)
        output, state = backend.step(Rows.singles(features.inputs(rows)), state)
        mask = later_mask if added.any() else first_mask
        for field in features.fields if options.until_end else features.note_fields:
            given = {"guides": features.reference_values(rows), "clues": features.previous_fields(rows)}
            log_probs = output(f"{ev.FIELDS[field]}_log_probs", **given)
            rows[:, field] = backend.choose(log_probs + mask[field, : ev.SIZES[field]], rule, random)
        for item in np.flatnonzero(unfinished).tolist():
            contexts[item].append((*rows[item, : ev.END].tolist(), 0))
        complete = unfinished & (rows[:, ev.PITCH] == ev.NONE if preprocessor.rolls else True)
        added += complete
        ended |= complete & (rows[:, ev.END] == 1)
    return [np.array(each.events[len(prefix_rows) :], np.int64).reshape(-1, ev.LAST) for each in contexts]


def _logit_mask(features: NoteFeatures, unknown: bool, chords: bool) -> Array:
    """Build an additive logit mask (note fields, values) that forbids values unseen in training, unless `unknown`.

    Any pitch within the training range is allowed. Without `chords`, a wait of 0 is forbidden.
    """
    mask = (features.counts == 0) & (not unknown)
    lowest, highest = features.range
    mask[ev.PITCH, lowest:highest] = False
    mask[ev.WAIT, 0] |= not chords
    return mask * np.float32(ev.MASKED_LOGIT)
