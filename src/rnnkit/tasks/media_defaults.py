"""The options that suit classify, regress and tag where the input is not text. They were fitted on validation data."""

from typing import Any

from rnnkit.tasks.base import Split, schedule

_FEW_ITEMS = 1000


def media_defaults(split: Split) -> dict[str, Any]:
    """A small set keeps its last weights: a few validation items pick the best epoch worse than the schedule does."""
    shared = {"cell": "gru", "weight_decay": 0.1, "keep": "last" if len(split.steps) < _FEW_ITEMS else "best"}
    return shared | _BY_KIND[split.splitter.kind](split)


def _audio(split: Split) -> dict[str, Any]:
    steps = schedule(split, batch_tokens=1400, steps=1500, epochs=(8, 100), batch_items=16)
    return steps | {"embedding": 128, "hidden": 96, "dropout": 0.15}


def _series(split: Split) -> dict[str, Any]:
    steps = schedule(split, batch_tokens=256, steps=1200, epochs=(8, 150), batch_items=16)
    return steps | {"embedding": 128, "hidden": 96, "dropout": 0.4}


def _video(split: Split) -> dict[str, Any]:
    steps = schedule(split, batch_tokens=256, steps=900, epochs=(8, 120), batch_items=6)
    return steps | {"embedding": 64, "hidden": 64, "dropout": 0.1, "learning_rate": 0.005}


def _images(split: Split) -> dict[str, Any]:
    steps = schedule(split, batch_tokens=32, steps=1500, epochs=(8, 60))
    return steps | {"embedding": 64, "hidden": 48, "dropout": 0.1}


_BY_KIND = {"audio": _audio, "series": _series, "video": _video, "image": _images}
