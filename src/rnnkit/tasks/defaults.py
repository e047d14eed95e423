"""Default hyperparameters that several tasks share. They were fitted on validation data."""

import math
from typing import Any

from rnnkit.inputs.base import Tokenized
from rnnkit.inputs.frames import MediaPreprocessor

OptionValues = dict[str, Any]
"""A dict from option names to values, such as the user's settings or a task's defaults."""

_FEW_ITEMS = 1000
_BASE_TOKENS = 150_000  # the amount of data that the tasks' base widths suit
_ITEM_TOKENS = 200  # a longer item has one label all the same, and so counts as this many tokens
_LONG_BATCH = 20_000  # tokens


def ramp(value: float, low: float, high: float) -> float:
    """Return where `value` lies between `low` and `high` on a logarithmic scale, from 0 to 1."""
    return math.log(min(max(value, low), high) / low) / math.log(high / low)


def between(first: OptionValues, second: OptionValues, share: float) -> OptionValues:
    """Interpolate two sets of numeric options, so that defaults change gradually with the data. `share` is `second`'s.

    Integers are interpolated geometrically, and other numbers linearly.
    """
    return {
        name: round(value * (second[name] / value) ** share)
        if isinstance(value, int)
        else float(f"{value + share * (second[name] - value):.3g}")
        for name, value in first.items()
    }


def widths(
    tokenized: Tokenized, overrides: OptionValues, *, hidden: int, embedding: int, vocabulary: int
) -> OptionValues:
    """Grow a network from these base sizes with the amount of data, and with the time budget if there is one."""
    tokens = sum(min(len(sequence), _ITEM_TOKENS) for sequence in tokenized.sequences)
    growth = max(max(tokens / _BASE_TOKENS, 1) * overrides.get("minutes", 1), 1) ** 0.15
    return {
        "hidden": 16 * round(hidden * growth / 16),
        "embedding": 16 * round(embedding * growth / 16),
        "vocabulary": 1000 * round(vocabulary * growth**2 / 1000),
    }


def schedule(
    tokenized: Tokenized, *, batch_tokens: int, updates: int, epochs: tuple[int, int], batch_items: int = 8
) -> OptionValues:
    """Choose `batch_tokens` and `epochs` so that training makes about `updates` updates, within the `epochs` range.

    A batch holds `batch_items` items or more however long they are, and a small set is cut into several batches.
    """
    size = max(tokenized.size, 1)
    batch_tokens = max(batch_tokens, batch_items * size // len(tokenized.sequences))
    batch_tokens = max(min(batch_tokens, size // 8), 1)
    fewest, most = epochs
    return {"batch_tokens": batch_tokens, "epochs": min(max(round(updates * batch_tokens / size), fewest), most)}


def text_batch_items(tokenized: Tokenized, usual: int) -> int:
    """Return the least number of texts in a batch: `usual`, or fewer if they are very long."""
    return min(max(_LONG_BATCH * len(tokenized.sequences) // max(tokenized.size, 1), 1), usual)


def item_defaults(tokenized: Tokenized, overrides: OptionValues) -> OptionValues:
    """Return default hyperparameters for classification and regression, and for tagging series."""
    preprocessor, shared = tokenized.preprocessor, {"cell": "gru", "weight_decay": 0.1, "refit": True}
    if isinstance(preprocessor, MediaPreprocessor):
        # A few validation items pick the best epoch worse than the end of the schedule does.
        shared["keep"] = "last" if len(tokenized.sequences) < _FEW_ITEMS else "best"
        return shared | preprocessor.default_options | schedule(tokenized, **preprocessor.default_schedule)
    return shared | {
        **schedule(
            tokenized, batch_tokens=640, updates=1600, epochs=(4, 40), batch_items=text_batch_items(tokenized, 16)
        ),
        **widths(tokenized, overrides, hidden=48, embedding=48, vocabulary=20_000),
        "embedding_rate": 0.6 if overrides.get("vectors") else 1.0 if preprocessor.unit == "char" else 3.0,
        "dropout": 0.4,
    }
