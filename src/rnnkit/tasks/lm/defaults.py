"""The options that suit a language model, as rules on the size of its data and on its time budget.

The rules read no clock, so the same options give the same network on any machine. They were fitted on validation data.
"""

import math
from itertools import chain

from rnnkit.inputs.base import Tokenized
from rnnkit.tasks.defaults import OptionValues
from rnnkit.tasks.lm.streams import LONGEST_ITEM

_VOCABULARY = 10_000
_FEW_SYMBOLS = 500  # up to here, output weights are cheap and each symbol is seen often
_WORK_A_MINUTE = 4e12  # weights times tokens, which two recent cores get through in training
_MOST_WEIGHTS = 3_550_000  # a file of under 15 MB
_MOST_EPOCHS = 30


def language_defaults(tokenized: Tokenized, overrides: OptionValues, whole: int | None = None) -> OptionValues:
    """If the split is a sample of a large corpus, `whole` is the number of tokens in that."""
    tokens, minutes = whole or tokenized.size, overrides.get("minutes", 1.0)
    symbols = min(len(set(chain.from_iterable(tokenized.sequences))), overrides.get("vocabulary", _VOCABULARY))
    tied = symbols > _FEW_SYMBOLS

    # The stack is as wide as the data can fill, the time can train and the file can hold.
    widest = min(128 * (tokens / 20_000) ** (1 / 3), (256 if tied else 320) * minutes**0.25)
    hidden = 32 * max(round(widest / 32), 2)
    embedding = overrides.get("embedding", min(hidden, 256 if hidden <= 256 else 240) if tied else 64)
    while hidden > 64 and _weights(symbols, embedding, hidden, 1) > _MOST_WEIGHTS:
        hidden -= 32
    hidden, layers = overrides.get("hidden", hidden), overrides.get("layers", 1)
    if tied and "hidden" in overrides:
        embedding = overrides.get("embedding", min(hidden, 256))

    work = _weights(min(symbols, 2000), embedding, hidden, layers)  # a large vocabulary is sampled in training
    affordable = minutes * _WORK_A_MINUTE / (work * tokens)
    epochs = max(round(min(affordable, _MOST_EPOCHS)), 1 if whole else 2)
    passes = overrides.get("epochs", max(min(affordable, 3 * epochs), 1) if "minutes" in overrides else epochs)
    window = overrides.get("window", 32 if tokenized.tokenizer.unit == "word" else 64)
    batch_tokens = max(round(min(2 * tokens**0.5, max(passes * tokens / 3000, 256), 2048)), 256)
    items = 1 if overrides.get("stream") else 4
    batch_tokens = max(batch_tokens, min(items * tokenized.size // len(tokenized.sequences), items * LONGEST_ITEM))
    batch_tokens = max(min(batch_tokens, tokenized.size // 8), 1)  # a small set still has several batches

    # A network overfits as it has more weights for each token, and sees each token more often.
    exposure = passes * _weights(symbols, embedding, hidden, layers) / tokens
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


def _weights(symbols: int, embedding: int, hidden: int, layers: int) -> int:
    """About how many an LSTM of this size has."""
    return (symbols + hidden) * embedding + 4 * hidden * (embedding + hidden * max(2 * layers - 1, 0))
