"""music: a model of MIDI notes or of piano rolls, which scores pieces and writes new ones."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from rnnkit.data.examples import Dataset, FilePath, ReadOptions
from rnnkit.data.music import check_pieces, piece_inputs, read_pieces
from rnnkit.data.notes import pitch_name
from rnnkit.data.pieces import Piece
from rnnkit.errors import OptionError
from rnnkit.features.batch import Batch, Rows, lengths_of
from rnnkit.features.events import FIELDS, NONE, PITCH, Notation
from rnnkit.features.excerpts import Excerpts
from rnnkit.features.notes import NoteFeatures
from rnnkit.options import Options
from rnnkit.tasks.base import Outputs, Scores, Split, Task
from rnnkit.tasks.lm import Likelihood
from rnnkit.tasks.metrics.bootstrap import confidence_interval

_EVENTS_A_MINUTE = 5e6  # that two recent cores train on


@dataclass
class Music(Task[Piece, Likelihood]):
    """A piece's probability is that of its notes or steps, given its tempo and its length."""

    features: NoteFeatures
    window: int
    transpose: int

    name = "music"
    headline = "nll"
    lower_is_better = True
    read = staticmethod(read_pieces)

    @staticmethod
    def input_of(example: Piece) -> Piece:
        return example

    @classmethod
    def splitter(cls, data: Dataset[Piece], inputs: Sequence[Piece], given: dict[str, Any]) -> Notation:
        if "unit" in given:
            raise OptionError("--unit is for text; music is always read as notes")
        return Notation(rolls=all(piece.steps is not None for piece in inputs))

    @staticmethod
    def defaults(split: Split, given: dict[str, Any]) -> dict[str, Any]:
        """Rules on the number of events, fitted on validation data. They plan under a minute's work on two cores."""
        events, minutes = split.size, given.get("minutes", 1.0)
        widest = min(192 * (events / 100_000) ** 0.2, 256 * minutes**0.25)
        hidden = given.get("hidden", 32 * max(round(widest / 32), 2))
        passes = epochs = min(max(round(20 * (70_000 / events) ** 0.5), 2), 30)
        if "minutes" in given:
            epochs = max(3 * epochs, 30)
            passes = min(max(minutes * _EVENTS_A_MINUTE / events, 1), epochs)
        # A network overfits as it has more weights for each event, and sees each event more often.
        exposure = given.get("epochs", passes) * 8 * hidden**2 / events
        return {
            "bidirectional": False,
            "embedding": 64,
            "hidden": hidden,
            "precision": "bfloat16" if hidden >= 128 else "float32",
            "epochs": epochs,
            "patience": max(given.get("epochs", epochs) // 2, 3),
            "window": 96,
            "batch_tokens": max(min(round(4 * events**0.5), events // 8, 1024), 1),
            "learning_rate": 0.008,
            "weight_decay": 0.15,
            "dropout": round(min(max(0.05 * math.log2(exposure / 3), 0.0), 0.35), 2),
            "transpose": 3 if exposure > 20 else 1,
        }

    @classmethod
    def fit(cls, data: Dataset[Piece], split: Split, options: Options, earlier: Self | None) -> Self:
        if options.bidirectional:
            raise OptionError("a model of music cannot be --bidirectional: it would see the note that it predicts")
        assert isinstance(split.splitter, Notation)
        features = NoteFeatures.fit(split.splitter, split.inputs, split.steps)
        if earlier:
            features = replace(features, fields=earlier.features.fields)
        return cls(features, options.window, options.transpose)

    def check_inputs(self, batch: Iterable[Any]) -> list[Piece]:
        return check_pieces(batch)

    def read_inputs(self, paths: Sequence[FilePath], options: ReadOptions) -> Iterator[list[Piece]]:
        return piece_inputs(paths, options)

    def targets(self, examples: Sequence[Piece], split: Split) -> dict[str, Rows]:
        return self.batch(split).targets

    def batch(self, split: Split, examples: Sequence[Piece] | None = None) -> Batch:
        rows = Rows(np.concatenate(split.steps), lengths_of(split.steps))
        if examples is None:
            return self.features.batch(rows)
        return Excerpts.of(rows, self.features, self.window, self.transpose)

    def results(self, split: Split, outputs: Outputs) -> list[Likelihood]:
        totals = Rows(outputs["log_probs"].astype(np.float64), lengths_of(split.steps)).sums()
        rolls = self.features.notation.rolls
        lengths = [int((rows[:, PITCH] == NONE).sum()) if rolls else len(rows) for rows in split.steps]
        return list(map(Likelihood, totals.tolist(), lengths))

    def scores(self, examples: Sequence[Piece], results: Sequence[Likelihood], interval: bool = True) -> Scores:
        losses, lengths = [-result.log_prob for result in results], [result.length for result in results]
        return {
            "nll": sum(losses) / max(sum(lengths), 1),
            "items": len(results),
            "steps" if self.features.notation.rolls else "notes": sum(lengths),
            "interval": confidence_interval("nll", np.array([losses, lengths]), np.divide) if interval else None,
        }

    def describe(self) -> dict[str, Any]:
        features = self.features
        fields = ", ".join(FIELDS[field] for field in features.fields)
        return {
            "predicts": "the pitches of each step" if features.notation.rolls else f"each note's {fields}",
            "range": " to ".join(map(pitch_name, features.range)),
        }
