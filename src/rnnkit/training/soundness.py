"""Checks what was read from a file before anything is built from it. A checksum shows damage, but anyone can write one.

Every field must have its declared type, and every number that sizes or indexes something must be in range. Rules are
found by class name, so that checking one task does not import the others.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import fields, is_dataclass
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

import numpy as np

from rnnkit import limits
from rnnkit.options import FIELDS, Options, Unit, checked

_WIDEST = 64  # tokens in a phrase, a keyword or an answer: far above what training chooses
_LARGEST = 2**53


def check(value: Any, place: str) -> None:
    """Raises a ValueError that names the first part of `value` that rnnkit could not have written."""
    if is_dataclass(value):
        for field in fields(value):
            if field.init and not _conforms(getattr(value, field.name), field.type):
                raise ValueError(f"{place}.{field.name} has the wrong type, or is not finite")
    for name, part in vars(value).items():
        for each in part if name == "epochs" and isinstance(part, list) else [part]:
            if type(each).__module__.startswith("rnnkit.") and hasattr(each, "__dict__") and name[0] != "_":
                check(each, f"{place}.{name}")
    for kind in type(value).__mro__:
        if kind.__name__ in _RULES and not _RULES[kind.__name__](value):
            raise ValueError(f"{place} is out of range, or its parts do not fit one another")


def check_options(options: Options) -> None:
    """As if a user had given them all, each for a task that has it."""
    check(options, "options")
    for name, option in FIELDS.items():
        checked({name: getattr(options, name)}, option.metadata.get("tasks", [""])[0])


def _conforms(value: Any, kind: Any) -> bool:
    """JSON has no tuples, and writes a whole float as it likes."""
    origin, arguments = get_origin(kind) or kind, get_args(kind)
    if origin in (Union, UnionType):
        return any(_conforms(value, each) for each in arguments)
    if origin is Literal:
        return isinstance(value, str) and value in arguments
    if origin in (list, Sequence):
        return isinstance(value, list | tuple) and _all_conform(value, arguments[0])
    if origin is tuple:
        return _all_conform([value], kind)
    if origin is float:
        return isinstance(value, int | float) and abs(value) < (_LARGEST if isinstance(value, int) else math.inf)
    if origin is int:
        return isinstance(value, int) and abs(value) < 2**63
    if origin is np.ndarray or getattr(origin, "__name__", "") == "NDArray":
        return is_finite(value)
    return origin is Any or isinstance(value, origin)


def _all_conform(values: Sequence[Any], kind: Any) -> bool:
    """A vocabulary or a list of words and counts is long, so its types are gathered at once."""
    found = set(map(type, values))
    if get_origin(kind) is tuple:
        fits = found <= {list, tuple} and set(map(len, values)) <= {len(get_args(kind))}
        return fits and all(map(_all_conform, zip(*values, strict=True), get_args(kind)))
    if found == {kind} and kind in (str, int, float):
        return kind is str or all(map((2**63 if kind is int else math.inf).__gt__, map(abs, values)))
    return all(_conforms(each, kind) for each in values)


def is_finite(array: Any) -> bool:
    return isinstance(array, np.ndarray) and (array.dtype.kind in "iub" or bool(np.isfinite(array).all()))


def _has(array: Any, kinds: str, *shape: int, least: float = -math.inf, most: float = math.inf) -> bool:
    """`kinds` are NumPy's letters for the types that the array may have."""
    fits = is_finite(array) and array.dtype.kind in kinds and array.shape == shape
    return fits and (not array.size or least <= float(array.min()) <= float(array.max()) <= most)


def _distinct(names: Sequence[str], least: int, most: int) -> bool:
    return least <= len(names) <= most and len(set(names)) == len(names)


def _index(index: Any) -> bool:
    size = len(index.keys)
    arrays = _has(index.keys, "u", size) and _has(index.counts, "f", size, least=0, most=_LARGEST)
    return size > 0 and arrays and index.keys.dtype == np.uint64 and index.counts.dtype == np.float32


def _tokenizer(tokenizer: Any) -> bool:
    if (tokenizer.unit == "subword") != bool(tokenizer.subwords):
        return False
    if tokenizer.subwords:
        tokenizer.split("a")  # SentencePiece checks its own part
    return tokenizer.unit in get_args(Unit) and tokenizer.case in (None, "upper", "lower")


def _pictures(framer: Any) -> bool:
    *sides, channels = framer.shape
    sized = all(type(side) is int and 16 <= side <= 1024 and side % 16 == 0 for side in sides)
    return sized and type(channels) is int and channels in (1, 3)


def _frames(features: Any) -> bool:
    from rnnkit.features.audio import BANDS

    framer = features.framer
    size = BANDS if framer.kind == "audio" else framer.channels if framer.kind == "series" else framer.shape.channels
    scales = _has(features.mean, "f", size) and _has(features.deviation, "f", size, least=1e-38)
    return scales and features.mean.dtype == features.deviation.dtype == np.float32


def _notes(features: Any) -> bool:
    from rnnkit.data.notes import TEMPI
    from rnnkit.features import events

    counts, known = features.counts, range(len(events.FIELDS))
    return (
        features.fields == [field for field in known if field in features.fields]
        and events.PITCH in features.fields
        and _has(counts, "iu", len(known), max(events.SIZES), least=0)
        and counts[events.PITCH, : events.NONE].any()
        and _has(features.velocities, "iu", 128 // events.LEVEL, least=0, most=127)
        and _has(features.programs, "iu", 128 // events.FAMILY, least=0, most=127)
        and TEMPI[0] <= features.tempo <= TEMPI[1]
    )


def _tag(task: Any) -> bool:
    from rnnkit.data.schemes import Scheme

    named = _distinct(task.tags, 1, limits.TAGS) and _distinct(task.labels, 0, limits.LABELS)
    return named and Scheme(task.scheme).has_spans == Scheme(task.inner).has_spans


def _answer(task: Any) -> bool:
    from rnnkit.features.overlap import MEASURES

    return 0 <= task.most_right <= limits.QUESTION_TOKENS and (
        task.weights is None or _has(task.weights, "f", MEASURES)
    )


def _schedule(schedule: Any) -> bool:
    held = vars(schedule)
    kinds = {"_allowed": float | None, "_winding_down": tuple[int, int, float] | None}
    return (
        held.keys() == vars(type(schedule)(1, None)).keys()
        and all(_conforms(value, kinds.get(name, float)) for name, value in held.items())
        and schedule._steps > 0
        and schedule._step >= 0
        and 0 <= schedule.progress <= 1
        and (schedule._winding_down is None or schedule._winding_down[1] > 0)
    )


def _blended(task: Any) -> bool:
    return len(task.blend) == 2 and all(0 <= weight <= 100 for weight in task.blend)


_RULES: dict[str, Callable[[Any], bool]] = {
    "FeatureIndex": _index,
    "Table": lambda table: (
        0 <= table.placed <= len(table.windows) <= _WIDEST
        and all(len(window) <= _WIDEST and all(abs(at) <= _WIDEST for at in window) for window in table.windows)
    ),
    "Tokenizer": _tokenizer,
    "Vocabulary": lambda vocabulary: _all_conform(vocabulary.tokens, str) and len(vocabulary.tokens) >= 2,
    "Vectors": lambda vectors: vectors.table.ndim == 2 and is_finite(vectors.table) and vectors.table.size > 0,
    "WordVectors": lambda vectors: len(vectors._words) == len(vectors.table),
    "LogMel": lambda framer: type(framer.rate) is int,
    "Series": lambda framer: (
        1 <= framer.channels <= limits.SERIES_CHANNELS
        and 1 <= framer.stride <= limits.ARRAY_BYTES
        and (framer.names is None or len(framer.names) == framer.channels)
    ),
    "Pictures": _pictures,
    "Clips": lambda framer: (
        _pictures(framer) and framer.every >= 1 and (framer.rate is None or 0 < framer.rate <= 1000)
    ),
    "FrameFeatures": _frames,
    "NoteFeatures": _notes,
    "QuestionSplitter": lambda splitter: 0 <= splitter.width <= _WIDEST,
    "QuestionFeatures": lambda features: (
        _has(features.counts, "f", len(features.vocabulary), least=0, most=_LARGEST)
        and (features.frames is None) == (features.splitter.framer is None)
        and (features.frames is None or features.frames.framer.state() == features.splitter.framer.state())
    ),
    "Target": lambda target: (
        _has(target.counts, "iu", len(target.symbols.vocabulary), least=0)
        and 0 <= target.longest <= limits.TARGET_TOKENS
        and 0 <= target.ratio <= limits.TARGET_TOKENS
    ),
    "Tag": _tag,
    "Classify": lambda task: (
        _distinct(task.labels, 2, limits.LABELS) and len(task.class_weights) == len(task.labels) and _blended(task)
    ),
    "Regress": _blended,
    "Keywords": lambda task: 1 <= task.width <= _WIDEST,
    "LanguageModel": lambda task: (
        task.window >= 1
        and _has(task.counts, "iu", len(task.features.vocabulary), least=0)
        and _has(task.known, "u", len(task.known))
    ),
    "Transcribe": lambda task: (
        _distinct(task.alphabet, 1, limits.LABELS)
        and all(len(symbol) == 1 for symbol in task.alphabet[1:])
        and len(task.alphabet[0]) <= 1
        and all(count > 0 for _, count in task.counts)
        and 0 <= task.weight <= 100
        and abs(task.refund) <= 1000
    ),
    "Answer": _answer,
    "_Position": lambda position: position.epoch >= 1 and position.steps >= 0 and position.terms >= 0,
    "Schedule": _schedule,
    "AdamW": lambda optimizer: all(
        _conforms(state.steps, int) and state.steps >= 0 and (state.moments is None or hasattr(state.moments, "shape"))
        for state in optimizer._states
    ),
    "History": lambda history: (
        history.norm_stride >= 1
        and history.steps >= 0
        and (not history.epochs or any(epoch.number == history.best_epoch for epoch in history.epochs))
    ),
}
