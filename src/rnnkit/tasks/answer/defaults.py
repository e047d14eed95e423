"""Default hyperparameters for `answer`."""

from typing import Any

from rnnkit.inputs.base import Tokenized
from rnnkit.tasks.answer.features import distinct_lines
from rnnkit.tasks.defaults import OptionValues, between, ramp, schedule

_STORIES = {"hidden": 32, "hops": 3, "learning_rate": 0.005, "embedding_rate": 1.0, "dropout": 0.0}
_OPEN_PROSE = {"hidden": 64, "hops": 2, "learning_rate": 0.01, "embedding_rate": 3.0, "dropout": 0.2, "updates": 1200}
# The network soon overfits choices in prose, and the linear model needs no updates.
_CHOICES_IN_PROSE = _STORIES | {"dropout": 0.3, "updates": 150}


def answer_defaults(tokenized: Tokenized, overrides: OptionValues) -> OptionValues:
    """Choose hyperparameters for these questions.

    The loss often drops suddenly after a plateau, so early stopping is off unless there is a time budget.
    """
    options = {"cell": "gru", "weight_decay": 0.1, "embedding_rate": 1.0}
    options |= _for_text(tokenized, overrides) if tokenized.preprocessor.kind == "text" else _for_media(tokenized)
    return options if "minutes" in overrides else options | {"patience": overrides.get("epochs", options["epochs"])}


def _for_text(tokenized: Tokenized, overrides: OptionValues) -> dict[str, Any]:
    """Move from the settings for regular stories to those for prose, as the number of distinct words grows."""
    questions = tokenized.sequences
    words = len({word for line in distinct_lines(questions) for word in line.words})
    sentences = sum(len(question.context.sentences) for question in questions) / len(questions)
    stories = _STORIES | {"updates": max(round(24_000 / (15 + sentences)), 1)}  # the same work for any length of story
    prose = between(_OPEN_PROSE, _CHOICES_IN_PROSE, sum(bool(each.choices) for each in questions) / len(questions))
    options = between(stories, prose, ramp(words, 100, 2500))
    # Whether a chain of facts is found, or the stories are only memorised, depends on the first weights.
    options |= between({"attempts": 1 if "epochs" in overrides else 5}, {"attempts": 1}, ramp(words, 100, 1000))
    steps = schedule(tokenized, batch_tokens=1, updates=options.pop("updates"), epochs=(6, 100), batch_items=32)
    return options | steps | {"embedding": options["hidden"], "refit": True}


def _for_media(tokenized: Tokenized) -> dict[str, Any]:
    if tokenized.preprocessor.kind == "audio":
        options, updates, batch_items = {"hidden": 64, "embedding": 96, "dropout": 0.1}, 3500, 36
    else:
        options, updates, batch_items = {"hidden": 48, "embedding": 48, "dropout": 0.0}, 6000, 120
    options |= {"hops": 1, "learning_rate": 0.003}
    return options | schedule(tokenized, batch_tokens=1, updates=updates, epochs=(4, 150), batch_items=batch_items)
