"""Classifiers and taggers on further sets of text: many labels, several labels, tweets, offsets, columns and genes."""

from pathlib import Path
from typing import Any

from benchmarks.studies.run import Run

_VECTORS = "sentence-transformers/all-MiniLM-L6-v2"


def banking77(run: Run, **options: Any) -> dict:
    return _scores(run, "classify", "banking77", "accuracy", **options)


def banking77_with_vectors(run: Run) -> dict:
    return banking77(run, vectors=_VECTORS)


def nlupp(run: Run) -> dict:
    return _scores(run, "classify", "nlupp-banking", "micro_f1")


def clothing(run: Run) -> dict:
    return _scores(run, "classify", "clothing", "accuracy", feature_column=["Age", "Rating", "PositiveFeedbackCount"])


def genes(run: Run) -> dict:
    return _scores(run, "classify", "chimp-genes", "accuracy")


def wnut17(run: Run, **options: Any) -> dict:
    return _scores(run, "tag", "wnut17", "f1", **options)


def wnut17_with_vectors(run: Run) -> dict:
    return wnut17(run, vectors=_VECTORS)


def restaurants(run: Run) -> dict:
    return _scores(run, "tag", "restaurants-8k", "f1")


def _scores(run: Run, task: str, folder: str, metric: str, **options: Any) -> dict:
    def path(split: str) -> Path:
        return next((run.data / folder).glob(f"{split}.*"))

    model = run.train(task, path("train"), valid=path("valid"), quiet=True, **options)
    return {split: model.evaluate(path(split))[metric] for split in ("valid", "test")}
