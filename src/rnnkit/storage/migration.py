"""Converts the contents of a model file of format version 1 to the current version. No other module knows version 1."""

import json
from typing import Any

import numpy as np

from rnnkit import limits
from rnnkit.errors import FormatVersionError
from rnnkit.io.examples import FilePath

_TAGS = {  # version 1 stored the names of Python classes
    "TextFeatures": "hashed", "SymbolFeatures": "vocabulary", "FrameFeatures": "media", "Tokenizer": "plain",
    "ReversibleTokenizer": "reversible", "LogMel": "audio", "Series": "series", "Pictures": "image", "Clips": "video",
}  # fmt: skip
_RENAMED_FIELDS = {
    "framer": "preprocessor", "question_splitter": "preprocessor", "notation": "preprocessor", "direct": "linear",
    "placed": "positional", "several": "multi_label", "most_right": "max_correct", "refund": "insertion_bonus",
    "weight": "lm_weight", "share": "network_weight", "weights": "linear_weights", "halves": "keys",
    "levels": "distinct_counts", "places": "count_ids",
}  # fmt: skip
_FEATURE_TASKS = "tag classify regress keywords answer"
_TASK_OPTIONS = {  # version 1 stored the options of all tasks in every model
    "direct": _FEATURE_TASKS, "vectors": _FEATURE_TASKS, "embedding_rate": _FEATURE_TASKS, "balance": "classify",
    "tied": "lm", "stream": "lm", "window": "lm music", "transpose": "music", "hops": "answer",
    "target_unit": "translate", "attention": "translate", "decoder_layers": "translate embed",
    "vector_size": "translate embed",
}  # fmt: skip


def from_version_1(state: dict[str, Any], path: FilePath) -> dict[str, Any]:
    """Convert the state of the saved or exported model at `path`. A checkpoint cannot be converted, and is refused."""
    if "checkpoint" in state:
        raise FormatVersionError(
            f"{path}: this checkpoint is from an earlier rnnkit, and this version cannot continue it. "
            "Finish the run with the rnnkit that began it, or leave out --resume to start again"
        )
    if "task" not in state:
        return state
    name, history = state["name"], state["history"]
    options = {key: value for key, value in state["options"].items() if name in _TASK_OPTIONS.get(key, name).split()}
    for counted in history, *history["epochs"]:
        counted["updates"] = counted.pop("steps")
    history["gradient_norms"] = history["gradient_norms"].tolist()
    return state | {"options": options, "task": _converted(state["task"]), "int8": bool(state.get("int8"))}


def _converted(value: Any) -> Any:
    """Recursively convert a saved task from format version 1: rename its fields and tags, and fill in new fields."""
    if not isinstance(value, dict):
        return value
    tag: dict[str, Any] = {}
    if value.keys() == {"class", "state"}:
        tag, value = {"type": _TAGS[value["class"]]} if value["class"] in _TAGS else {}, value["state"]
    new = tag | {_RENAMED_FIELDS.get(key, key): _converted(each) for key, each in value.items()}
    if "vocabulary" in new:
        new["vocabulary"] = {"tokens": new["vocabulary"]}
    match new:
        case {"keys": _, "counts": _}:
            new["distinct_counts"], new["count_ids"] = np.unique(new.pop("counts"), return_inverse=True)
        case {"table": _, "words": words}:
            new |= {"type": "words", "words": json.loads(words.tobytes())}
        case {"table": _, "tokenizer": _}:
            new["type"] = "pieces"
        case {"tokenizer": _, "width": _}:
            new["media"] = new.pop("preprocessor")
        case {"tokenizer": _, "embedded": _}:
            new["tokenizer"]["type"] = "plain"
        case {"monophonic": _, "counts": counts}:  # the end of a piece was no field
            new["counts"] = np.pad(counts, [(0, 1), (0, 0)])
        case {"alphabet": _}:  # every word of the transcripts was listed
            new["singletons"] = 0
        case {"type": "series", "channels": int(channels)} if channels <= limits.SERIES_CHANNELS:  # nothing was clipped
            new |= dict.fromkeys(("centres", "radii", "bounds"), [0.0] * channels)
        case {"type": "image" | "video"}:  # the high byte of a 16-bit picture was kept
            new["bits"] = 16
    return new
