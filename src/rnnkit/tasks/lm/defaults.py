"""Default hyperparameters for `lm`, as functions of the size of the data and of the time budget.

They were fitted on validation data. Nothing is timed, so the same options give the same network on any machine.
"""

import math
from itertools import chain

from rnnkit.inputs.base import Tokenized
from rnnkit.tasks.defaults import OptionValues
from rnnkit.tasks.lm.streams import LONGEST_ITEM

_VOCABULARY = 10_000
_MAX_UNTIED_VOCABULARY = 500  # up to here, output weights are cheap and each symbol is seen often
_WORK_PER_MINUTE = 4e12  # weights times tokens. It sizes the network; with --minutes, the clock sets the length
_MAX_HIDDEN = 4096
_MAX_EPOCHS = 30


def language_defaults(tokenized: Tokenized, overrides: OptionValues, corpus_tokens: int | None = None) -> OptionValues:
    """Choose a language model's hyperparameters. `corpus_tokens` is the full size if `tokenized` is only a sample."""
    tokens, minutes = corpus_tokens or tokenized.size, overrides.get("minutes", 1.0)
    symbols = min(len(set(chain.from_iterable(tokenized.sequences))), overrides.get("vocabulary", _VOCABULARY))
    tied = symbols > _MAX_UNTIED_VOCABULARY

    # The hidden size is bounded by the amount of data and by the time budget.
    max_hidden = min(128 * (tokens / 20_000) ** (1 / 3), (256 if tied else 320) * minutes**0.25, _MAX_HIDDEN)
    hidden, layers = overrides.get("hidden", 32 * max(round(max_hidden / 32), 2)), overrides.get("layers", 1)
    usual_embedding: int = max(min(hidden, 256), hidden // 2) if tied else max(64, hidden // 8)
    embedding = overrides.get("embedding", usual_embedding)

    work = _weight_count(min(symbols, 2000), embedding, hidden, layers)  # sampled softmax caps the cost
    affordable_epochs = minutes * _WORK_PER_MINUTE / (work * tokens)
    epochs = max(round(min(affordable_epochs, _MAX_EPOCHS)), 1 if corpus_tokens else 2)
    passes = overrides.get("epochs", max(min(affordable_epochs, 3 * epochs), 1) if "minutes" in overrides else epochs)
    window = overrides.get("window", 32 if tokenized.tokenizer.unit == "word" else 64)
    batch_tokens = max(round(min(2 * tokens**0.5, max(passes * tokens / 3000, 256), 2048)), 256)
    items = 1 if overrides.get("stream") else 4
    batch_tokens = max(batch_tokens, min(items * tokenized.size // len(tokenized.sequences), items * LONGEST_ITEM))
    batch_tokens = max(min(batch_tokens, tokenized.size // 8), 1)  # a small set still has several batches

    # A network overfits as it has more weights for each token, and sees each token more often.
    exposure = passes * _weight_count(symbols, embedding, hidden, layers) / tokens
    dropout = min(max(0.055 * math.log2(exposure), 0.0), 0.4)
    rate = 0.01 * min(128 / hidden, 1) ** 0.5
    return {
        "bidirectional": False,
        "vocabulary": _VOCABULARY,
        "tied": tied,
        "embedding": embedding,
        "hidden": hidden,
        "precision": "bfloat16" if hidden >= 192 else "float32",
        "epochs": epochs,
        "window": window,
        "batch_tokens": batch_tokens,
        "learning_rate": round(rate, 4),
        "weight_decay": 0.12,
        "dropout": round(dropout, 2),
        "recurrent_dropout": round(max(dropout - 0.2, 0.0), 2),
    }


def _weight_count(symbols: int, embedding: int, hidden: int, layers: int) -> int:
    """The approximate number of weights in an LSTM language model of this size."""
    return (symbols + hidden) * embedding + 4 * hidden * (embedding + hidden * max(2 * layers - 1, 0))
