"""The options that suit an encoder-decoder, as rules on the size of its data and on its time budget.

The rules read no clock, so the same options give the same network on any machine. They were fitted on validation data.
"""

import math
from typing import Any

from rnnkit.tasks.base import Split, schedule

_WORK_A_MINUTE = 4.5e12  # weights times steps, which two recent cores get through in training
_MINUTES = 2.2  # the work of a default run on a large set
_FEWEST_UPDATES = 1500
_EPOCHS = 40


def translation_defaults(split: Split, given: dict[str, Any]) -> dict[str, Any]:
    if split.splitter.kind == "audio":
        return _speech_defaults(split, given)
    steps, minutes = split.size + len(split.steps), given.get("minutes", _MINUTES)
    symbols = min(6 * steps**0.5, 16_000) if split.splitter.unit == "subword" else 100

    # The network is as wide as the data can fill and the time can train.
    widest = min(64 * (steps / 25_000) ** 0.33, 128 * (minutes / _MINUTES) ** 0.2 * max(steps / 2e6, 1) ** 0.2)
    hidden = given.get("hidden", 32 * max(round(widest / 32), 1))
    width = given.get("embedding", 2 * hidden)
    layers = given.get("layers", 2 if minutes >= 2 * _MINUTES else 1)
    weights = 24 * hidden**2 * layers + (4 + 10 * given.get("decoder_layers", 2)) * width**2 + symbols * width

    batch = schedule(
        split, batch_tokens=round(min(max(1.5 * steps**0.5, 128), 1024)), steps=1, epochs=(1, 1), batch_items=4
    )
    enough = min(max(_EPOCHS, _FEWEST_UPDATES * batch["batch_tokens"] / split.size), 200)
    passes = given.get("epochs", min(minutes * _WORK_A_MINUTE / (weights * steps), enough))
    # A network overfits as it has more weights for each step, and sees each step more often.
    dropout = min(max(0.065 * math.log2(passes * weights / steps / 12), 0.05), 0.3)
    # Spelling is learned rule by rule, down to rare ones, which the noise of a long run would drown.
    updates = passes * split.size / batch["batch_tokens"]
    noise = 1.0 if split.splitter.unit == "subword" else min(max((3000 / updates) ** 0.45, 0.4), 1.0)
    return {
        "hidden": hidden,
        "embedding": width,
        "layers": layers,
        "vector_size": _vector_size(width, given),
        "precision": "bfloat16",
        "epochs": round(min(max(passes, 3), enough)),
        "batch_tokens": batch["batch_tokens"],
        "learning_rate": round(noise * 0.004 * (128 / max(hidden, 64)) ** 0.35, 4),
        "weight_decay": round(noise * 0.1, 3),
        "dropout": round(noise * dropout, 2),
        "clip": 1.0,
    }


def _speech_defaults(split: Split, given: dict[str, Any]) -> dict[str, Any]:
    """At the learning rate that suits text, attention never finds the words."""
    hidden = given.get("hidden", 32 * round(min(max(2 * (split.size / 400_000) ** 0.33, 2), 8)))
    width = given.get("embedding", 2 * hidden)
    return schedule(split, batch_tokens=1400, steps=5000, epochs=(12, 150), batch_items=4) | {
        "cell": "gru",
        "hidden": hidden,
        "embedding": width,
        "layers": 2,
        "vector_size": _vector_size(width, given),
        "precision": "bfloat16",
        "learning_rate": round(0.002 * (64 / max(hidden, 64)) ** 0.5, 4),
        "weight_decay": 0.1,
        "dropout": 0.1,
        "clip": 1.0,
    }


def _vector_size(width: int, given: dict[str, Any]) -> int:
    return max(width if given.get("attention", True) else 4 * width, 16)


def embedding_defaults(split: Split, given: dict[str, Any]) -> dict[str, Any]:
    text = split.splitter.kind == "text"
    return {
        **schedule(split, batch_tokens=512 if text else 1400, steps=1500, epochs=(2, 100), batch_items=4),
        "cell": "gru",
        "hidden": 64 if text else 96,
        "embedding": 128,
        "vector_size": 512 if text else 128,
        "decoder_layers": 1,
        "precision": "bfloat16",
        "learning_rate": 0.008 if text else 0.004,
        "weight_decay": 0.05,
        "dropout": 0.05,
        "clip": 1.0,
    }
