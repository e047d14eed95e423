"""The options that suit an encoder-decoder, as rules on the size of its data and on its time budget.

The rules read no clock, so the same options give the same network on any machine. They were fitted on validation data.
"""

import math

from rnnkit.inputs.base import Tokenized
from rnnkit.tasks.defaults import OptionValues, schedule

_WORK_A_MINUTE = 4.5e12  # weights times steps, which two recent cores get through in training
_MINUTES = 2.2  # the work of a default run on a large set
_FEWEST_UPDATES = 1500
_EPOCHS = 40


def translation_defaults(tokenized: Tokenized, overrides: OptionValues) -> OptionValues:
    if tokenized.preprocessor.kind == "audio":
        return _speech_defaults(tokenized, overrides)
    steps, minutes = tokenized.size + len(tokenized.sequences), overrides.get("minutes", _MINUTES)
    symbols = min(6 * steps**0.5, 16_000) if tokenized.preprocessor.unit == "subword" else 100

    # The network is as wide as the data can fill and the time can train.
    widest = min(64 * (steps / 25_000) ** 0.33, 128 * (minutes / _MINUTES) ** 0.2 * max(steps / 2e6, 1) ** 0.2)
    hidden = overrides.get("hidden", 32 * max(round(widest / 32), 1))
    width = overrides.get("embedding", 2 * hidden)
    layers = overrides.get("layers", 2 if minutes >= 2 * _MINUTES else 1)
    weights = 24 * hidden**2 * layers + (4 + 10 * overrides.get("decoder_layers", 2)) * width**2 + symbols * width

    batch = schedule(
        tokenized, batch_tokens=round(min(max(1.5 * steps**0.5, 128), 1024)), updates=1, epochs=(1, 1), batch_items=4
    )
    enough = min(max(_EPOCHS, _FEWEST_UPDATES * batch["batch_tokens"] / tokenized.size), 200)
    passes = overrides.get("epochs", min(minutes * _WORK_A_MINUTE / (weights * steps), enough))
    # A network overfits as it has more weights for each step, and sees each step more often.
    dropout = min(max(0.065 * math.log2(passes * weights / steps / 12), 0.05), 0.3)
    # Spelling is learned rule by rule, down to rare ones, which the noise of a long run would drown.
    updates = passes * tokenized.size / batch["batch_tokens"]
    noise = 1.0 if tokenized.preprocessor.unit == "subword" else min(max((3000 / updates) ** 0.45, 0.4), 1.0)
    return {
        "hidden": hidden,
        "embedding": width,
        "layers": layers,
        "vector_size": _vector_size(width, overrides),
        "precision": "bfloat16",
        "epochs": round(min(max(passes, 3), enough)),
        "batch_tokens": batch["batch_tokens"],
        "learning_rate": round(noise * 0.004 * (128 / max(hidden, 64)) ** 0.35, 4),
        "weight_decay": round(noise * 0.1, 3),
        "dropout": round(noise * dropout, 2),
        "clip": 1.0,
    }


def _speech_defaults(tokenized: Tokenized, overrides: OptionValues) -> OptionValues:
    """At the learning rate that suits text, attention never finds the words."""
    hidden = overrides.get("hidden", 32 * round(min(max(2 * (tokenized.size / 400_000) ** 0.33, 2), 8)))
    width = overrides.get("embedding", 2 * hidden)
    return schedule(tokenized, batch_tokens=1400, updates=5000, epochs=(12, 150), batch_items=4) | {
        "cell": "gru",
        "hidden": hidden,
        "embedding": width,
        "layers": 2,
        "vector_size": _vector_size(width, overrides),
        "precision": "bfloat16",
        "learning_rate": round(0.002 * (64 / max(hidden, 64)) ** 0.5, 4),
        "weight_decay": 0.1,
        "dropout": 0.1,
        "clip": 1.0,
    }


def _vector_size(width: int, overrides: OptionValues) -> int:
    return max(width if overrides.get("attention", True) else 4 * width, 16)
