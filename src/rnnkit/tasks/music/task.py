"""The `Task` class of `music`."""

import json
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from msgspec.structs import replace

from rnnkit.batch import Batch, Rows, lengths_of
from rnnkit.errors import OptionError
from rnnkit.inputs.base import Tokenized
from rnnkit.io.examples import Dataset, ReadOptions
from rnnkit.options import Decoding
from rnnkit.storage.schema import Count, Positive
from rnnkit.tasks.backend import Backend, Outputs
from rnnkit.tasks.base import Scores
from rnnkit.tasks.defaults import OptionValues
from rnnkit.tasks.generative import GenerativeTask, Likelihood
from rnnkit.tasks.metrics.bootstrap import confidence_interval
from rnnkit.tasks.music import MusicOptions
from rnnkit.tasks.music.events import FIELDS, NONE, PITCH, MusicPreprocessor
from rnnkit.tasks.music.features import Excerpts, NoteFeatures
from rnnkit.tasks.music.midi import SUFFIXES, midi_bytes
from rnnkit.tasks.music.notes import pitch_name
from rnnkit.tasks.music.piano_roll import picture_bytes
from rnnkit.tasks.music.pieces import Piece
from rnnkit.tasks.music.reader import check_pieces, piece_inputs, read_pieces
from rnnkit.tasks.music.sampler import sample_pieces

if TYPE_CHECKING:
    from rnnkit.backends.onnx_runtime import OnnxBackend
    from rnnkit.cells import CellFactory
    from rnnkit.network.base import Encoder, Head


class Music(GenerativeTask[Piece, MusicOptions, Piece]):
    """An autoregressive model of a piece's notes or piano roll steps, given its tempo and its length."""

    features: NoteFeatures  # type: ignore[assignment]
    window: Positive
    transpose: Count

    name = "music"
    options_class = MusicOptions
    command_sampling: ClassVar = {"n": 1}
    sampling_hint = "for a file that you can play, add -o piece.mid"
    read = staticmethod(read_pieces)
    check_inputs = staticmethod(check_pieces)
    read_inputs = staticmethod(piece_inputs)

    @classmethod
    def fit_preprocessor(
        cls, data: Dataset[Piece], inputs: Sequence[Piece], overrides: OptionValues
    ) -> MusicPreprocessor:
        if "unit" in overrides:
            raise OptionError("--unit is for text; music is always read as notes")
        return MusicPreprocessor(
            all(piece.steps is not None for piece in inputs), overrides.get("repeats", True), own_grid=True
        )

    @staticmethod
    def defaults(tokenized: Tokenized, overrides: OptionValues) -> OptionValues:
        """Choose hyperparameters from the number of events, by rules that were fitted on validation data.

        A time budget in minutes multiplies the planned epochs. The clock and validation decide how many are run.
        """
        events, minutes = tokenized.size, overrides.get("minutes", 1.0)
        max_hidden = min(192 * (events / 100_000) ** 0.2, 256 * minutes**0.25)
        hidden = overrides.get("hidden", 32 * max(round(max_hidden / 32), 2))
        passes = min(max(round(20 * (70_000 / events) ** 0.5 * minutes), 2), round(30 * max(minutes, 1) ** 0.5))
        epochs = 3 * passes if "minutes" in overrides else passes
        # Overfitting grows with the weights per event and with the number of passes.
        exposure = overrides.get("epochs", passes) * 8 * hidden**2 / events
        return {
            "bidirectional": False,
            "embedding": 64,
            "hidden": hidden,
            "precision": "bfloat16" if hidden >= 128 else "float32",
            "epochs": epochs,
            "patience": max(overrides.get("epochs", epochs) // 2, 3),
            "window": 96,
            "batch_tokens": max(min(round(4 * events**0.5), events // 8, 1024), 1),
            "learning_rate": 0.008,
            "weight_decay": 0.15,
            "dropout": round(min(max(0.185 * math.log2(exposure / 14), 0.05), 0.35), 2),
            "transpose": 3 if exposure > 20 else 1,
        }

    @classmethod
    def fit(cls, data: Dataset[Piece], tokenized: Tokenized, options: MusicOptions, initial: Self | None) -> Self:
        if options.bidirectional:
            raise OptionError("a model of music cannot be --bidirectional: it would see the note that it predicts")
        assert isinstance(tokenized.preprocessor, MusicPreprocessor)
        features = NoteFeatures.fit(tokenized.preprocessor, tokenized.inputs, tokenized.sequences)
        if initial:
            old = initial.features
            features = replace(features, fields=old.fields, bars=old.bars, cycles=old.cycles)
        return cls(features, options.window, options.transpose)

    def targets(self, examples: Sequence[Piece], tokenized: Tokenized) -> dict[str, Rows]:
        return self.batch(tokenized).targets

    def batch(self, tokenized: Tokenized, examples: Sequence[Piece] | None = None) -> Batch:
        rows = self.features.followed(tokenized.sequences)
        if examples is None:
            return self.features.batch(rows)
        return Excerpts(rows, {}, self.features, self.window, self.transpose)

    def predict_exported(self, graph: OnnxBackend, batch: Batch, decoding: Decoding) -> Outputs:
        return graph.outputs(batch, ["log_probs"])

    def results(self, tokenized: Tokenized, outputs: Outputs) -> list[Likelihood]:
        totals = Rows(outputs["log_probs"].astype(np.float64), lengths_of(tokenized.sequences)).sums()
        rolls = self.features.preprocessor.rolls
        lengths = [int((rows[:, PITCH] == NONE).sum()) if rolls else len(rows) for rows in tokenized.sequences]
        return list(map(Likelihood, totals.tolist(), lengths, strict=True))

    def scores(self, examples: Sequence[Piece], results: Sequence[Likelihood], interval: bool = True) -> Scores:
        losses, lengths = [-result.log_prob for result in results], [result.length for result in results]
        return {
            "nll": sum(losses) / max(sum(lengths), 1),
            "items": len(results),
            "steps" if self.features.preprocessor.rolls else "notes": sum(lengths),
            "interval": confidence_interval("nll", np.array([losses, lengths]), np.divide) if interval else None,
        }

    def describe(self) -> dict[str, Any]:
        features = self.features
        fields = ", ".join(FIELDS[field] for field in features.note_fields)
        return {
            "predicts": "the pitches of each step" if features.preprocessor.rolls else f"each note's {fields}",
            "range": " to ".join(map(pitch_name, features.range)),
            "bars": f"of {' or '.join(map(str, features.bars))} beats" if features.bars else "none found",
            "repeats": "suggested to the network" if features.preprocessor.repeats else "not suggested",
        }

    def head(self, size: int, options: MusicOptions, encoder: Encoder, cell: CellFactory) -> Head:
        from rnnkit.tasks.music.head import NoteHead

        return NoteHead(self.features, size)

    def table_inputs(self, table: Any, options: ReadOptions) -> list[Piece]:
        return check_pieces(table)

    def input_path(self, input: Piece) -> Path:
        return Path(input.name)

    def cost(self, example: Piece, result: Likelihood) -> tuple[float, str]:
        unit = "step" if self.features.preprocessor.rolls else "note"
        return -result.log_prob / max(result.length, 1), f"nats per {unit}"

    def sampler(self, backend: Backend) -> partial[list[Piece]]:
        return partial(sample_pieces, self.features, backend)

    def sample_lines(self, samples: Sequence[Piece]) -> list[str]:
        return [json.dumps(piece.as_json()) for piece in samples]

    def sample_files(self, samples: Sequence[Piece], path: Path) -> dict[Path, bytes]:
        """Return the files to write for sampled music, by path: a MIDI file and a PNG for each piece, or one JSONL."""
        if path.suffix.lower() == ".jsonl":
            return super().sample_files(samples, path)
        if path.suffix.lower() not in SUFFIXES:
            raise OptionError(f"-o {path}: expected a name that ends in .mid, or in .jsonl for the notes as text")
        files, digits = {}, len(str(len(samples)))
        for number, piece in enumerate(samples, 1):
            file = path.with_stem(f"{path.stem}-{number:0{digits}}") if len(samples) > 1 else path
            files[file] = midi_bytes(piece.notes, piece.tempo)
            files[file.with_suffix(".png")] = picture_bytes(piece.notes, piece.given)
        return files
