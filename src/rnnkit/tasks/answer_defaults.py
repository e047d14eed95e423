"""The options that suit a set of questions."""

from typing import Any

from rnnkit.features.questions import lines_of
from rnnkit.tasks.base import Split, schedule

_FEW_WORDS = 500
"""Stories with no more words than this call for reasoning. With more, a small set is soon learned by heart."""


def answer_defaults(split: Split, given: dict[str, Any]) -> dict[str, Any]:
    """Reasoning over several hops is found suddenly, after a plateau, so a short run is never stopped early."""
    chosen = _text_defaults(split) if split.splitter.kind == "text" else _media_defaults(split)
    return (
        {"cell": "gru", "weight_decay": 0.1, "embedding_rate": 1.0}
        | chosen
        | ({} if "minutes" in given else {"patience": given.get("epochs", chosen["epochs"])})
    )


def _text_defaults(split: Split) -> dict[str, Any]:
    is_prose = len({word for line in lines_of(split.steps) for word in line.words}) > _FEW_WORDS
    sentences = sum(len(asked.context.sentences) for asked in split.steps) / len(split.steps)
    steps = 150 if is_prose else round(24_000 / (15 + sentences))
    return {
        **schedule(split, batch_tokens=1, steps=steps, epochs=(6, 100), batch_items=32),
        "hidden": 32,
        "embedding": 32,
        "hops": 3,
        "learning_rate": 0.005,
        "dropout": 0.3 if is_prose else 0.0,
    }


def _media_defaults(split: Split) -> dict[str, Any]:
    if split.splitter.kind == "audio":
        sizes = {"hidden": 64, "embedding": 96, "dropout": 0.1}
        sizes |= schedule(split, batch_tokens=1, steps=3500, epochs=(4, 150), batch_items=36)
    else:
        sizes = {"hidden": 48, "embedding": 48, "dropout": 0.0}
        sizes |= schedule(split, batch_tokens=1, steps=6000, epochs=(4, 150), batch_items=120)
    return sizes | {"hops": 1, "learning_rate": 0.003}
