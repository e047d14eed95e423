"""What is fuzzed: for each parser, its seed files and the readers that lead to it.

A reader may return anything or raise an `rnnkit.Error`. Any other exception, and any warning, is a failure.
"""

import json
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np

import rnnkit
from fuzz.repairs import REPAIRS
from rnnkit.inputs.text.vectors import read_vectors
from rnnkit.io import inputs, readers
from rnnkit.io.examples import ReadOptions
from rnnkit.io.formats import load_series
from rnnkit.io.schemes import Scheme
from rnnkit.storage.schema import from_state, to_state
from rnnkit.tasks.answer import reader as questions
from rnnkit.tasks.forecast.reader import read_series
from rnnkit.tasks.music import reader as music
from rnnkit.tasks.music.midi import midi_bytes
from rnnkit.tasks.tag.offsets import read_tagged_text
from rnnkit.tasks.transcribe import reader as transcripts
from rnnkit.tasks.translate import reader as pairs

Reader = Callable[[Path], object]

WORDS = [
    *(word.encode() for word in "\t\r\n,;|:\"'\\#>+-=?~/.()[]{}\0\ufeff\xa0\x85\u2028²٣−é中"),
    *(b"\n\n", b"\xff", b"\\ud800", b"\\u0000", b"[]", b"{}", b'""', b"[[1]]", b"['a']", b"null", b"true", b"NaN"),
    *(b"nan", b"inf", b"-1", b"0", b"1e38", b"-3e38", b"1e39", b"1e999", b"1e-320", b"9" * 25, b"0001-01-01"),
    *(b"text", b"label", b"tags", b"id", b"time", b"value", b"audio", b"series", b".wav", b".npy", b".csv"),
]
"""Pieces that mutations insert."""

_SEEDS = Path(__file__).parent / "seeds"
_MODELS = Path(__file__).parent.parent / "tests" / "fixtures"
_LARGEST_SEED = 45_000


class Target:
    """A case is three bytes, which pick a file name, a reader and whether to repair, and then a file's content."""

    def __init__(self, folder: Path, *readers: Reader, pattern: str = "*") -> None:
        self.readers = readers
        self.seeds = sorted(path for path in folder.glob(pattern) if path.stat().st_size <= _LARGEST_SEED)

    @cached_property
    def cases(self) -> list[bytes]:
        """Each seed file, for each reader."""
        picks = [(seed, reader) for seed in range(len(self.seeds)) for reader in range(len(self.readers))]
        return [bytes([seed, reader, 1]) + self.seeds[seed].read_bytes() for seed, reader in picks]

    def read(self, case: bytes, folder: Path) -> None:
        """Write a case's file in `folder`, and read it."""
        seed, reader, repair = case[:3].ljust(3, b"\0")
        path = folder / self.seeds[seed % len(self.seeds)].name
        path.unlink(missing_ok=True)  # overwriting makes some file systems flush
        path.write_bytes(case[3:])
        if repair % 4 and path.suffix in REPAIRS:
            with warnings.catch_warnings(action="ignore"):
                REPAIRS[path.suffix](path)
        with warnings.catch_warnings(action="error"):
            warnings.filterwarnings("ignore", ".*created on Python 2")  # NumPy's, and true
            self.readers[reader % len(self.readers)](path)

    def run(self, case: bytes, folder: Path) -> None:
        with suppress(rnnkit.Error):
            self.read(case, folder)


def _training(read: Callable[..., Any], **options: Any) -> Reader:
    """Also prints what was understood, as `train` does."""
    return lambda path: "\n".join(read(path, ReadOptions(**options)).summary()).encode()


def _predicting(read: Callable[..., Any], **options: Any) -> Reader:
    """In parts of two lines, so that a small file is read as a long one is."""
    return patch.object(inputs, "PART_LINES", 2)(lambda path: list(read([path], ReadOptions(**options))))


def _tags(path: Path, **options: Any) -> None:
    """Spans written in the scheme that was detected are read back as the same spans."""
    sequences = [example.tags for example in readers.read_tagged(path, ReadOptions(**options)).examples]
    scheme = Scheme.detect(sequences)
    for tags in sequences:
        spans = scheme.spans(tags)
        rewritten = scheme.tags(spans, len(tags))
        assert scheme.spans(rewritten) == spans


def _pieces(path: Path) -> None:
    """What is read can be written."""
    for piece in music.read_pieces(path).examples:
        assert (piece.notes["duration"] > 0).all()
        json.dumps([piece.describe(), piece.notes.tolist()], allow_nan=False)
        midi_bytes(piece.notes, piece.tempo)


def _vectors(path: Path) -> None:
    vectors = read_vectors(path)
    assert vectors.size
    assert np.isfinite(vectors.table).all()
    from_state(to_state(vectors), type(vectors)).embed(["the", ""])


@cache
def _model_inputs() -> dict[str, Any]:
    from tests.model_fixtures import cases

    return {name: case["inputs"][:1] for name, case in cases().items()}


def _model(path: Path) -> None:
    model = rnnkit.load(path)  # imports PyTorch
    with warnings.catch_warnings(action="ignore"):  # altered weights may overflow
        model.predict(_model_inputs()[path.name])


_labelled, _scored = partial(_training, readers.read_labelled), partial(_training, readers.read_scored)
_tagged, _inputs = partial(_training, read_tagged_text), partial(_predicting, inputs.read_inputs)
_COLUMNS = {"text_column": "2", "label_column": "1"}
_OF_ANY_TABLE = (
    *(_labelled(), _labelled(label_separator="|"), _labelled(**_COLUMNS), _scored(), _inputs(), _inputs(kind="audio")),
    *map(_training, (readers.read_keyworded, readers.read_items, pairs.read_pairs, transcripts.read_utterances)),
)
_OF_SERIES = _labelled(), _scored(), _tagged(), _labelled(kind="series"), _inputs(kind="series")

TARGETS = {
    "tables": Target(_SEEDS / "tables", *_OF_ANY_TABLE),
    "conll": Target(_SEEDS / "conll", _tagged(), _tags, partial(_tags, **_COLUMNS), _inputs()),
    "records": Target(_SEEDS / "records", *_OF_ANY_TABLE, _tagged(), _inputs(kind="series")),
    "fasta": Target(_SEEDS / "fasta", _labelled(), _scored(), _tagged(), _inputs(), _training(readers.read_stream)),
    "uea": Target(_SEEDS / "uea", _labelled(), _scored(), _inputs(kind="series")),
    "series": Target(_SEEDS / "series", *_OF_SERIES, load_series),
    "timelines": Target(_SEEDS / "timelines", _training(read_series), _training(read_series, date_order="dmy")),
    "questions": Target(
        _SEEDS / "questions",
        _training(questions.read_questions),
        _training(questions.read_questions, label_separator="|"),
        _predicting(questions.question_inputs),
    ),
    "music": Target(_SEEDS / "music", _pieces, _predicting(music.piece_inputs)),
    "vectors": Target(_SEEDS / "vectors", _vectors),
    "model": Target(_MODELS, _model, pattern="*/*.rnn"),
}
