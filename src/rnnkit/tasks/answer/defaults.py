"""Default hyperparameters for `answer`."""

from typing import Any

from rnnkit.inputs.base import Tokenized
from rnnkit.tasks.answer.features import distinct_lines
from rnnkit.tasks.defaults import OptionValues, schedule

_SMALL_VOCABULARY = 500
"""Text with at most this many distinct words is treated as templated stories like bAbI, and any other as prose."""


def answer_defaults(tokenized: Tokenized, overrides: OptionValues) -> OptionValues:
    """Choose hyperparameters for these questions.

    The loss often drops suddenly after a plateau, so early stopping is off unless there is a time budget.
    """
    options = {"cell": "gru", "weight_decay": 0.1, "embedding_rate": 1.0}
    options |= _for_text(tokenized) if tokenized.preprocessor.kind == "text" else _for_media(tokenized)
    return options if "minutes" in overrides else options | {"patience": overrides.get("epochs", options["epochs"])}


def _for_text(tokenized: Tokenized) -> dict[str, Any]:
    options = {"hidden": 32, "embedding": 32, "hops": 3, "learning_rate": 0.005, "dropout": 0.0}
    if len({word for line in distinct_lines(tokenized.sequences) for word in line.words}) <= _SMALL_VOCABULARY:
        sentences = sum(len(question.context.sentences) for question in tokenized.sequences) / len(tokenized.sequences)
        updates = round(24_000 / (15 + sentences))  # takes about the same time for any length of story
    elif all(question.choices for question in tokenized.sequences):
        updates = 150  # the network soon overfits choices in prose, and the linear model needs no updates
        options |= {"dropout": 0.3}
    else:
        updates = 1200
        options |= {"hidden": 64, "embedding": 64, "hops": 2}
        options |= {"learning_rate": 0.01, "embedding_rate": 3.0, "dropout": 0.2}
    return options | schedule(tokenized, batch_tokens=1, updates=updates, epochs=(6, 100), batch_items=32)


def _for_media(tokenized: Tokenized) -> dict[str, Any]:
    if tokenized.preprocessor.kind == "audio":
        options, updates, batch_items = {"hidden": 64, "embedding": 96, "dropout": 0.1}, 3500, 36
    else:
        options, updates, batch_items = {"hidden": 48, "embedding": 48, "dropout": 0.0}, 6000, 120
    options |= {"hops": 1, "learning_rate": 0.003}
    return options | schedule(tokenized, batch_tokens=1, updates=updates, epochs=(4, 150), batch_items=batch_items)
