"""The options that suit a set of questions."""

from typing import Any

from rnnkit.inputs.base import Tokenized
from rnnkit.tasks.answer.features import lines_of
from rnnkit.tasks.defaults import OptionValues, schedule

_FEW_WORDS = 500
"""Texts with no more distinct words than this are taken for regular stories, and others for prose."""


def answer_defaults(tokenized: Tokenized, overrides: OptionValues) -> OptionValues:
    """A reader often learns suddenly, after a plateau, so a run without a time budget is not stopped early."""
    chosen = {"cell": "gru", "weight_decay": 0.1, "embedding_rate": 1.0}
    chosen |= _for_text(tokenized) if tokenized.preprocessor.kind == "text" else _for_media(tokenized)
    return chosen if "minutes" in overrides else chosen | {"patience": overrides.get("epochs", chosen["epochs"])}


def _for_text(tokenized: Tokenized) -> dict[str, Any]:
    chosen = {"hidden": 32, "embedding": 32, "hops": 3, "learning_rate": 0.005, "dropout": 0.0}
    if len({word for line in lines_of(tokenized.sequences) for word in line.words}) <= _FEW_WORDS:
        sentences = sum(len(asked.context.sentences) for asked in tokenized.sequences) / len(tokenized.sequences)
        steps = round(24_000 / (15 + sentences))  # about the same time, however long the stories are
    elif all(asked.choices for asked in tokenized.sequences):
        steps = 150  # choices in prose are soon learned by heart, and the linear model needs no steps
        chosen |= {"dropout": 0.3}
    else:
        steps = 1200
        chosen |= {
            "hidden": 64,
            "embedding": 64,
            "hops": 2,
            "learning_rate": 0.01,
            "dropout": 0.2,
            "embedding_rate": 3.0,
        }
    return chosen | schedule(tokenized, batch_tokens=1, updates=steps, epochs=(6, 100), batch_items=32)


def _for_media(tokenized: Tokenized) -> dict[str, Any]:
    if tokenized.preprocessor.kind == "audio":
        chosen, steps, items = {"hidden": 64, "embedding": 96, "dropout": 0.1}, 3500, 36
    else:
        chosen, steps, items = {"hidden": 48, "embedding": 48, "dropout": 0.0}, 6000, 120
    chosen |= {"hops": 1, "learning_rate": 0.003}
    return chosen | schedule(tokenized, batch_tokens=1, updates=steps, epochs=(4, 150), batch_items=items)
