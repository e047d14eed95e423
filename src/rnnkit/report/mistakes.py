"""Where a model is wrong: which labels it confuses, and its worst examples."""

import heapq
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any, NamedTuple

import numpy as np
from sacrebleu import CHRF

from rnnkit.errors import require
from rnnkit.features.batch import Array
from rnnkit.features.passages import QuestionSplitter
from rnnkit.features.reversible import joined
from rnnkit.features.tokens import compose
from rnnkit.features.video import Clips, Pictures
from rnnkit.tasks.answer import Reply
from rnnkit.tasks.base import Task
from rnnkit.tasks.classify import Classification
from rnnkit.tasks.embed import Embedding
from rnnkit.tasks.keywords import Keyphrases
from rnnkit.tasks.lm import Likelihood
from rnnkit.tasks.metrics import phrase_key
from rnnkit.tasks.metrics.edits import word_errors
from rnnkit.tasks.music import Music
from rnnkit.tasks.regress import Regression
from rnnkit.tasks.tag import Tagging
from rnnkit.tasks.transcribe import Transcript
from rnnkit.tasks.translate import Translation

_WORST = 20
_FRAMES = 6
_CHRF = CHRF(whitespace=True)


@dataclass(frozen=True)
class Mistake:
    """`cost` is in the unit that `measure` names; `index` counts the data's examples from 0."""

    index: int
    example: Any
    result: Any
    cost: float
    measure: str
    frames: Array | None = None
    """The image, or a few frames of the video, as the model saw it: (frames, height, width, channels)."""


class _Cost(NamedTuple):
    size: float
    measure: str


def _is_right(task: Task[Any, Any], question: Any, reply: Reply) -> bool:
    return bool(task.scores([question], [reply], interval=False)["accuracy"])


def _cost(task: Task[Any, Any], example: Any, result: Any) -> _Cost:
    """How wrong a result is; 0 if it is right."""
    match result:
        case Tagging(tags=tags, label=label):
            wrong = sum(wanted != given for wanted, given in zip(example.tags, tags, strict=True))
            return _Cost(wrong + (None not in (example.label, label) and example.label != label), "wrong tags")
        case Classification(labels=labels):
            wanted = set(example.labels)
            gaps = (abs((label in wanted) - result.probabilities.get(label, 0)) for label in wanted ^ set(labels))
            return _Cost(sum(gaps), "misplaced probability")
        case Regression(value=value):
            return _Cost(abs(value - example.value), "absolute error")
        case Keyphrases(keywords=keywords):
            differing = set(map(phrase_key, keywords)) ^ set(map(phrase_key, example.keywords))
            return _Cost(len(differing), "missed and extra")
        case Likelihood(log_prob=log_prob, length=length):
            unit = ("step" if task.features.notation.rolls else "note") if isinstance(task, Music) else "token"
            return _Cost(-log_prob / max(length, 1), f"nats a {unit}")
        case Translation(text=text):
            text, references = compose(text), [compose(joined(each)) for each in example.targets]
            return _Cost(0 if text in references else 100 - _CHRF.sentence_score(text, references).score, "100 − chrF")
        case Transcript(text=text):
            return _Cost(word_errors(example.text, text), "word errors")
        case Embedding(recovered=float(recovered)):
            return _Cost(1 - recovered, "share lost")
        case Reply(answer=answer, probabilities=probabilities):
            return _Cost(0 if _is_right(task, example, result) else probabilities.get(answer, 1.0), "confidence")
    raise TypeError(f"no cost is defined for a {type(result).__name__}")


def _frames(task: Task[Any, Any], example: Any) -> Array | None:
    framer, input = task.features.splitter, task.input_of(example)
    if isinstance(framer, QuestionSplitter) and framer.framer is not None:
        framer, input = framer.framer, input.context
    if not isinstance(framer, Pictures | Clips) or not len(frames := framer.frames(input)):
        return None
    return frames[np.linspace(0, len(frames) - 1, min(len(frames), _FRAMES)).round().astype(int)]


def worst(task: Task[Any, Any], examples: Sequence[Any], results: Sequence[Any]) -> list[Mistake]:
    """The costliest mistakes, worst first."""
    costs = [_cost(task, *both) for both in zip(examples, results, strict=True)]
    indices = heapq.nlargest(_WORST, (at for at, cost in enumerate(costs) if cost.size > 0), key=costs.__getitem__)
    return [Mistake(at, examples[at], results[at], *costs[at], _frames(task, examples[at])) for at in indices]


def _pairs(task: Task[Any, Any], example: Any, result: Any) -> Iterator[tuple[str, str]]:
    match result:
        case Tagging(tags=tags):
            yield from zip(example.tags, tags, strict=True)
        case Classification(labels=labels):
            right = set(example.labels) & set(labels)
            yield from ((label, label) for label in right)
            missed, extra = ([label for label in side if label not in right] for side in (example.labels, labels))
            if missed or extra:
                yield from ((wanted, given) for wanted in missed or [""] for given in extra or [""])
        case Reply(answer=answer) if not example.choices:
            yield answer if _is_right(task, example, result) else example.answers[0], answer
        case Transcript(text=text):
            words = require("jiwer", "audio").process_words(example.text, text)
            for chunk in words.alignments[0]:
                said = words.references[0][chunk.ref_start_idx : chunk.ref_end_idx]
                yield from zip_longest(said, words.hypotheses[0][chunk.hyp_start_idx : chunk.hyp_end_idx], fillvalue="")


def confusions(task: Task[Any, Any], examples: Sequence[Any], results: Sequence[Any]) -> Counter[tuple[str, str]]:
    """How often each true tag, label, answer or spoken word got each prediction; empty for a task with none of them.

    With several labels an item, each missed label pairs with each extra one. "" stands where there is nothing to pair.
    """
    return Counter(pair for both in zip(examples, results, strict=True) for pair in _pairs(task, *both))
