"""New pieces from a model of music."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnnkit import limits
from rnnkit.data.music import one_piece
from rnnkit.data.notes import as_notes, notes_of_roll, tidy
from rnnkit.data.pieces import Piece
from rnnkit.errors import OptionError
from rnnkit.features import events as ev
from rnnkit.features.batch import Array, Rows
from rnnkit.kernels.precision import Precision
from rnnkit.networks.heads.notes import IMPOSSIBLE, NoteHead
from rnnkit.networks.network import Network
from rnnkit.nn import Ragged
from rnnkit.nn.sampler import Choice, choose
from rnnkit.options import Sampling
from rnnkit.tasks.music import Music


class Composer:
    """Draws an event at a time, for all the pieces at once. Each has a listener, as each piece had in training."""

    def __init__(self, task: Music, network: Network, precision: Precision) -> None:
        assert isinstance(network.head, NoteHead)
        self._features, self._network, self._head = task.features, network, network.head
        self._stack = None if network.stack is None else network.stack.freeze(precision)

    def __call__(self, options: Sampling) -> list[Piece]:
        if options.only_new:
            raise OptionError("--only-new is for a language model, not for music")
        if options.length > limits.BEATS or options.n * options.length > limits.SAMPLED_NOTES:
            raise OptionError(
                f"--length can be at most {limits.BEATS:,}, and -n times --length {limits.SAMPLED_NOTES:,}"
            )
        features = self._features
        opening = one_piece(options.prefix, "--prefix") if options.prefix else Piece(as_notes([]), features.tempo)
        beats = len(opening.roll()) if features.notation.rolls else 0
        pieces = []
        for events in self._continuations(opening, options):
            if features.notation.rolls:
                pitches = events[:, ev.PITCH]
                steps = np.split(pitches, np.flatnonzero(pitches == ev.NONE) + 1)[:-1]
                notes = notes_of_roll([*[()] * beats, *(step[:-1] for step in steps)])
            else:
                notes = features.notes(events, opening.notes)
            length = beats + options.length if features.notation.rolls else None
            notes = tidy(np.concatenate([opening.notes, notes]))
            pieces.append(Piece(notes, opening.tempo, length, given=len(opening.notes)))
        return pieces

    @torch.inference_mode()
    def _continuations(self, opening: Piece, options: Sampling) -> list[Array]:
        """The events (count, all fields) of each."""
        notation, random = self._features.notation, np.random.default_rng(options.seed)
        choice = Choice(options.temperature, options.top_k, options.top_p)
        heard, listener = notation.follow(opening)
        state = self._read(heard, 1, None)[1] if len(heard) else None
        state = state and [tuple(each.repeat(options.n, 1) for each in layer) for layer in state]
        listeners = [listener.copy() for _ in range(options.n)]
        barred_first = self._barred(options.unknown, chords=not len(heard))  # the opening's last chord gains no notes
        barred = self._barred(options.unknown, chords=not self._features.monophonic)

        usual = tuple(self._features.counts.argmax(axis=1).tolist())  # for the fields that are not drawn
        added = np.zeros(options.n, np.int64)
        while (going := added < options.length).any():
            rows = np.array([usual + each.known for each in listeners])
            states, state = self._read(rows, options.n, state)
            self._draw(rows, states, barred if added.any() else barred_first, choice, random)
            for at in np.flatnonzero(going).tolist():
                listeners[at].hear(tuple(rows[at, : ev.LAST].tolist()))
            added += going & (rows[:, ev.PITCH] == ev.NONE if notation.rolls else True)
        return [np.array(each.events[len(heard) :], np.int64).reshape(-1, ev.LAST) for each in listeners]

    def _read(self, rows: Array, pieces: int, state: Any) -> tuple[Tensor, Any]:
        """What the head reads before each of the rows, which are shared evenly among the pieces, and the new state."""
        encoded = self._network.encoder(Rows(self._features.inputs(rows), np.full(pieces, len(rows) // pieces)))
        steps: Ragged = encoded.steps
        if self._stack is not None:
            steps, state = self._stack(steps, state)
        return self._network.finish(steps, encoded).states.data, state

    def _draw(self, rows: Array, states: Tensor, barred: Tensor, choice: Choice, random: np.random.Generator) -> None:
        """Fill in the rows' events, a field at a time."""
        guides = torch.as_tensor(self._features.guides(rows))
        for number, field in enumerate(self._features.fields):
            logits = self._head.logits(number, states, guides, torch.as_tensor(self._features.clues(rows)))
            rows[:, field] = choose(logits + barred[field, : ev.SIZES[field]], choice, random)

    def _barred(self, unknown: bool, chords: bool) -> Tensor:
        """(all fields, values), to add to the logits. Without `unknown`, a value must be one that training had."""
        barred = (self._features.counts == 0) & (not unknown)
        lowest, highest = self._features.range
        barred[ev.PITCH, lowest:highest] = False
        barred[ev.WAIT, 0] |= not chords
        return torch.as_tensor(barred) * IMPOSSIBLE
