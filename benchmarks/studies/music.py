"""Music: likelihood beside an n-gram model's, how samples hold their key and beat, and how much they copy."""

import tarfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from benchmarks.studies.kneser_ney import probabilities
from benchmarks.studies.run import Run
from rnnkit.tasks.metrics.bootstrap import confidence_interval
from rnnkit.tasks.music.events import PITCH, SIZES
from rnnkit.tasks.music.pieces import Piece

_SPLITS = "train", "valid", "test"
_LONGEST_HISTORY = 48
_SAMPLES, _NOTES = 30, 200
_LONG_SAMPLES, _LONG_NOTES = 100, 400
_MAJOR_SCALES = (np.arange(12)[:, None] + [0, 2, 4, 5, 7, 9, 11]) % 12


def chorales(run: Run) -> dict:
    """Nats a step."""
    folder = run.data / "jsb-chorales"
    model = run.train("music", folder / "train.json", valid=folder / "valid.json")
    return {split: model.evaluate(folder / f"{split}.json")["nll"] for split in _SPLITS[1:]}


def jazz(run: Run) -> dict:
    """Nats a note."""
    return _midi(run, "weimar-jazz")


def nottingham(run: Run) -> dict:
    """Nats a note."""
    return _midi(run, "nottingham")


def pop909(run: Run) -> dict:
    """Nats a note, after a minute of training."""
    return _midi(run, "pop909", minutes=1)


def _midi(run: Run, name: str, **options: float) -> dict:
    folders = {split: _unpacked(run, name, split) for split in _SPLITS}
    model = run.train("music", folders["train"], valid=folders["valid"], **options)
    features = model.task.features
    pieces = {split: model.examples(folder) for split, folder in folders.items()}
    pieces["samples"] = model.sample(_SAMPLES, length=_NOTES, seed=run.seed)
    pieces["samples"][0].save(run.work / f"{name}.mid")
    pieces["samples"][0].draw(run.work / f"{name}.png")
    events = {
        split: [np.array(features.preprocessor.events(piece)) for piece in each] for split, each in pieces.items()
    }
    assessed = {split: model.assess(pieces[split]) for split in _SPLITS[1:]}
    baseline, costs = _kneser_ney([events[split] for split in _SPLITS], features.note_fields)
    results = assessed["test"][0]
    gains = costs + [result.log_prob for result in results]
    return {
        **{split: scores["nll"] for split, (_, scores) in assessed.items()},
        "kneser_ney": baseline,
        "test_gain": confidence_interval("nll", [gains, [result.length for result in results]], np.divide),
        "test_pieces_won": f"{(gains > 0).sum()} of {len(gains)}",
        "steadiness_of_samples": _steadiness(model.sample(_LONG_SAMPLES, length=_LONG_NOTES, seed=run.seed)),
        "steadiness_of_test_pieces": _steadiness(pieces["test"]),
        "copied_by_samples": _copied(events["samples"], events["train"]),
        "copied_by_test_pieces": _copied([piece[:_NOTES] for piece in events["test"][:_SAMPLES]], events["train"]),
    }


def _steadiness(pieces: Sequence[Piece]) -> dict:
    """The mean share of a piece's first notes in one major scale, and their mean alignment to a grid of sixteenths."""
    openings = [piece.notes[:_LONG_NOTES] for piece in pieces]
    in_key = [max(np.isin(notes["pitch"] % 12, scale).mean() for scale in _MAJOR_SCALES) for notes in openings]
    aligned = [abs(np.exp(8j * np.pi * notes["start"]).mean()) for notes in openings]
    return {"in_key": float(np.mean(in_key)), "alignment": float(np.mean(aligned))}


def _unpacked(run: Run, name: str, split: str) -> Path:
    folder = run.folder(name)
    if not (folder / split).exists():
        with tarfile.open(run.data / name / f"{split}.tar.xz") as archive:
            archive.extractall(folder, filter="data")
    return folder / split


def _kneser_ney(splits: Sequence[Sequence[np.ndarray]], fields: list[int]) -> tuple[dict, np.ndarray]:
    """The n-gram model's figures, and its cost for each test piece.

    Each field has a model of its own. Validation picks its order, and whether its history has all fields or its own.
    """
    pieces = [piece[:, fields] for split in splits for piece in split]
    events, width = np.concatenate(pieces), len(fields)
    split_of = np.repeat(range(len(splits)), [sum(map(len, split)) for split in splits])
    places = np.concatenate([np.arange(len(piece)) for piece in pieces])

    def before(number: int, back: int) -> np.ndarray:
        """The value so many fields before field `number` of each event; 0 stands for the start of a piece."""
        notes, field = divmod(number - back, width)
        return np.where(places >= -notes, np.roll(events[:, field], -notes) + 1, 0)

    chosen = []
    for number, field in enumerate(fields):
        models = []
        for name, stride in ("all fields", 1), ("own field", width):
            history = (before(number, stride * back) for back in range(1, _LONGEST_HISTORY + 1))
            for order, each in enumerate(probabilities(events[:, number], SIZES[field], history, split_of == 0), 1):
                models.append((-np.log(each[split_of == 1]).mean(), f"{order}, {name}", -np.log(each[split_of == 2])))
        chosen.append(min(models))
    valid, orders, costs = zip(*chosen, strict=True)
    figures = {"valid": sum(valid), "test": sum(costs).mean(), "orders": orders}
    return figures, np.add.reduceat(sum(costs), np.flatnonzero(places[split_of == 2] == 0))


def _copied(pieces: Sequence[np.ndarray], training: Sequence[np.ndarray]) -> dict:
    """The longest run of notes in any of the pieces, and in the median piece, that is also in a training piece."""
    letters: dict[tuple, str] = {}
    spellings = {
        "notes": lambda piece: "".join(letters.setdefault(tuple(row), chr(len(letters) + 1)) for row in piece.tolist()),
        "pitches in any key": lambda piece: "".join(map(chr, np.diff(piece[:, PITCH]) + 128)),
    }
    found = {}
    for extra, (name, spell) in enumerate(spellings.items()):  # n intervals join n + 1 notes
        corpus = "\0".join(map(spell, training))
        runs = [_longest_run(spell(piece), corpus) + extra for piece in pieces]
        found[name] = {"longest": max(runs), "median": float(np.median(runs))}
    return found


def _longest_run(text: str, corpus: str) -> int:
    longest = 0
    for start in range(len(text)):
        while start + longest < len(text) and text[start : start + longest + 1] in corpus:
            longest += 1
    return longest
