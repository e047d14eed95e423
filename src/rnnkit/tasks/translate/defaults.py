"""Default hyperparameters for `translate`, as functions of the size of the data and of the time budget.

They were fitted on validation data. Nothing is timed, so the same options give the same network on any machine.
"""

import math

from rnnkit.inputs.base import Tokenized
from rnnkit.tasks.defaults import OptionValues, ramp, schedule

_WORK_PER_MINUTE = 4.5e12  # weights times tokens. It sizes the network; with --minutes, the clock sets the length
_MINUTES = 2.2  # the default time budget
_MIN_UPDATES = 1500
_EPOCHS = 40


def translation_defaults(tokenized: Tokenized, overrides: OptionValues) -> OptionValues:
    defaults = (_speech_defaults if tokenized.preprocessor.kind == "audio" else _text_defaults)(tokenized, overrides)
    # Without attention, the summary vector must hold the whole input, so it is larger.
    vector_size = defaults["embedding"] * (1 if overrides.get("attention", True) else 4)
    return defaults | {"vector_size": max(vector_size, 16), "precision": "bfloat16", "clip": 1.0}


def _text_defaults(tokenized: Tokenized, overrides: OptionValues) -> OptionValues:
    tokens, minutes = tokenized.size + len(tokenized.sequences), overrides.get("minutes", _MINUTES)
    symbols = min(6 * tokens**0.5, 16_000) if tokenized.preprocessor.unit == "subword" else 100

    # The hidden size is bounded by the amount of data and by the time budget.
    max_hidden = min(64 * (tokens / 25_000) ** 0.33, 128 * (minutes / _MINUTES) ** 0.2 * max(tokens / 2e6, 1) ** 0.2)
    step = 32 if max_hidden > 64 else 16
    hidden = overrides.get("hidden", max(step * round(max_hidden / step), 32))
    width = overrides.get("embedding", 2 * hidden)
    layers = overrides.get("layers", 2 if minutes >= 2 * _MINUTES else 1)
    weights = 24 * hidden**2 * layers + (4 + 10 * overrides.get("decoder_layers", 2)) * width**2 + symbols * width

    batch_tokens = round(min(max(1.5 * tokens**0.5, 128), 1024))
    batch = schedule(tokenized, batch_tokens=batch_tokens, updates=1, epochs=(1, 1), batch_items=4)
    max_epochs = min(max(_EPOCHS, _MIN_UPDATES * batch["batch_tokens"] / tokenized.size), 200)
    passes = overrides.get("epochs", min(minutes * _WORK_PER_MINUTE / (weights * tokens), max_epochs))
    # A network overfits as it has more weights for each token, and sees each token more often.
    dropout = min(max(0.065 * math.log2(passes * weights / tokens / 12), 0.05), 0.3)
    # Where each symbol is common, as in spelling, what is left to learn is rare rules. A long run learns those only
    # with less regularisation and a lower learning rate.
    updates = passes * tokenized.size / batch["batch_tokens"]
    noise_scale = min(max((3000 / updates) ** 0.45, 0.4), 1.0) ** ramp(tokens / symbols, 200, 5000)
    return {
        "hidden": hidden,
        "embedding": width,
        "layers": layers,
        "epochs": round(min(max(passes, 3), max_epochs)),
        "batch_tokens": batch["batch_tokens"],
        "learning_rate": round(noise_scale * 0.004 * (128 / max(hidden, 64)) ** 0.35, 4),
        "weight_decay": round(noise_scale * 0.1, 3),
        "dropout": round(noise_scale * dropout, 2),
    }


def _speech_defaults(tokenized: Tokenized, overrides: OptionValues) -> OptionValues:
    """Choose hyperparameters for audio input. The learning rate is lower than for text, or attention never aligns."""
    hidden = overrides.get("hidden", 32 * round(min(max(2 * (tokenized.size / 400_000) ** 0.33, 2), 8)))
    return schedule(tokenized, batch_tokens=1400, updates=5000, epochs=(12, 150), batch_items=4) | {
        "cell": "gru",
        "hidden": hidden,
        "embedding": overrides.get("embedding", 2 * hidden),
        "layers": 2,
        "learning_rate": round(0.002 * (64 / max(hidden, 64)) ** 0.5, 4),
        "weight_decay": 0.1,
        "dropout": 0.1,
    }
