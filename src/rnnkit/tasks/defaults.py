"""Default hyperparameters that several tasks share. They were fitted on validation data."""

from typing import Any

from rnnkit.inputs.base import Tokenized
from rnnkit.inputs.frames import MediaPreprocessor

OptionValues = dict[str, Any]
"""A dict from option names to values, such as the user's settings or a task's defaults."""

_FEW_ITEMS = 1000
_LONG_BATCH = 20_000  # tokens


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
        "hidden": 48,
        "embedding": 48,
        "embedding_rate": 0.6 if overrides.get("vectors") else 1.0 if preprocessor.unit == "char" else 3.0,
        "dropout": 0.4,
        "vocabulary": 20_000,
    }
