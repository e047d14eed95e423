"""Questions about a text, a recording or an image."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from rnnkit.errors import DataError
from rnnkit.io import formats
from rnnkit.io.examples import DEFAULT_OPTIONS, Dataset, FilePath, Kind, ReadOptions, Source, show, show_all
from rnnkit.io.inputs import input_records, is_batch
from rnnkit.io.media import as_media, kind_of, settled_kind
from rnnkit.io.readers import SkipError, convert
from rnnkit.io.records import MEMORY, Layout, Record, Target, is_list, memory_records
from rnnkit.io.values import as_label, as_labels, as_text, is_missing
from rnnkit.tasks.answer.babi import babi_records, is_babi

QUESTIONS = Layout(
    Target.TEXT,
    ("context", "passage", "story", "article", "text"),
    ("answer", "answers", "label"),
    "Expected bAbI stories, or a JSONL, CSV or TSV table with `question`, `answer`, optional `choices`, and one of "
    '`context`, `audio` and `image`. For example:\n  {"context": "Mary went out.", "question": "Who left?", '
    '"answer": "Mary"}',
    kinds=("text", "audio", "image"),
    extras=("question", "choices", "options"),
)
_UNANSWERED = replace(QUESTIONS, target=Target.NONE)

_SENTENCE_END = re.compile(r"""(?<![.!?])[.!?]+["'”’)\]]*(?=\s)|[。！？]+[”」』）]*|\n""")
_ABBREVIATION = re.compile(r"\b(?:[A-Z]|Mrs?|Ms|Dr|Prof|St|vs|e\.g|i\.e)\.$")


class Question(NamedTuple):
    """An example or, without `answers`, an input."""

    question: str
    context: Any
    """A tuple of sentences, or else media."""
    kind: Kind = "text"
    choices: tuple[str, ...] = ()
    answers: tuple[str, ...] = ()
    """All the choices that are right. Without choices, any one of these is right."""

    def describe(self) -> str:
        context = show(" ".join(self.context) if self.kind == "text" else self.context)
        choices = f" ({len(self.choices)} choices)" if self.choices else ""
        return f"{context}, {show(self.question)}{choices} -> {show_all(self.answers, 4)}"


def read_questions(source: Source, options: ReadOptions = DEFAULT_OPTIONS) -> Dataset[Question]:
    """Questions with their answers."""
    if ready := _ready(source):
        return Dataset(ready, MEMORY, "questions", kind=ready[0].kind)
    is_file = isinstance(source, str | os.PathLike)
    stories = _stories(source, options) if is_file else None
    records = stories or formats.read_records(source if is_file else _as_dicts(source), QUESTIONS, _hearing(options))

    def example(record: Record) -> Question:
        question = _question(record, records.kind, options)
        if not question.question:
            raise SkipError("no question")
        if not (any(question.context) if records.kind == "text" else record.input is not None):
            raise SkipError(f"no {records.kind}")
        return question._replace(answers=_answers(record, question.choices, options))

    return convert(records, example, QUESTIONS)


def check_questions(batch: Iterable[Any], options: ReadOptions = DEFAULT_OPTIONS) -> list[Question]:
    """The inputs of a batch given in Python, each a dict. None is skipped."""
    if ready := _ready(batch):
        return ready
    records = memory_records(batch, _UNANSWERED, _hearing(options))
    return [_question(record, records.kind, options) for record in records.examples]


def question_inputs(paths: Sequence[FilePath], options: ReadOptions) -> Iterator[list[Question]]:
    """The questions in files or, for `-` or no path, in JSONL on standard input, in chunks."""
    for path in paths or ["-"]:
        stories = None if path == "-" else _stories(path, options)
        for records in [stories.examples] if stories else input_records([path], _hearing(options), QUESTIONS):
            if records:
                kind = _hearing(options).kind or kind_of("", [each.input for each in records], QUESTIONS.kinds, Path())
                yield [_question(record, kind, options) for record in records]


@lru_cache(maxsize=64)  # several questions are often about one passage
def sentences_of(text: str) -> tuple[str, ...]:
    """Cuts after full stops, question marks and exclamation marks, and at line ends."""
    ends = [end.end() for end in _SENTENCE_END.finditer(text)]
    ends = [end for end in ends if not _ABBREVIATION.search(text, max(end - 5, 0), end)]
    pieces = (text[start:end].strip() for start, end in zip([0, *ends], [*ends, len(text)], strict=True))
    return tuple(filter(None, pieces))


def _hearing(options: ReadOptions) -> ReadOptions:
    """A model of text may also be given recordings, for a transcriber."""
    return replace(options, kind=None) if options.kind == "text" else options


def _ready(items: Any) -> list[Question]:
    """Questions that were read before."""
    return items if isinstance(items, list) and all(isinstance(item, Question) for item in items) else []


def _as_dicts(examples: Any) -> Any:
    """Each `(dict, answer)` pair as one dict. What is no list of examples is left for the reader to refuse."""

    def joined(example: Any) -> Any:
        is_pair = is_list(example) and len(example) == 2 and isinstance(example[0], Mapping)
        return {**example[0], "answer": example[1]} if is_pair else example

    return map(joined, examples) if is_batch(examples) else examples


def _stories(source: Any, options: ReadOptions) -> Dataset[Record] | None:
    if not is_babi(path := formats.existing_path(source), options.encoding):
        return None
    settled_kind("text", QUESTIONS.kinds, options, str(path))
    return babi_records(path, options.encoding)


def _question(record: Record, kind: Kind, options: ReadOptions) -> Question:
    place, extras = record.place, record.extras
    if "question" not in extras:
        raise DataError(f"{place}: expected a field or column named 'question'\n{QUESTIONS.expected}")
    text = "" if is_missing(extras["question"]) else as_text(extras["question"], place)
    if kind == "text":
        context: Any = _sentences(record.input, place)
    else:
        context = as_media("", kind, place) if record.input is None else record.input
    choices = _choices(extras.get("choices", extras.get("options")), place, options)
    return Question((text if isinstance(text, str) else " ".join(text)).strip(), context, kind, choices)


def _sentences(value: Any, place: str) -> tuple[str, ...]:
    """A list is of sentences or, if none of its items has a space or ends as a sentence does, of ready tokens."""
    text = "" if is_missing(value) else as_text(value, place)
    if isinstance(text, str):
        return sentences_of(text)
    if any(len(item.split()) > 1 or (len(item) > 4 and item[-1] in ".!?。！？") for item in text):
        return tuple(map(str.strip, text))
    return sentences_of(" ".join(text))


def _choices(value: Any, place: str, options: ReadOptions) -> tuple[str, ...]:
    if is_missing(value):
        return ()
    choices = as_labels(value, place, options.label_separator)
    if choices is None:
        raise DataError(
            f"{place}: expected a list of choices, found {show(value)}; "
            "if one string holds them all, say what separates them with --label-separator"
        )
    return tuple(choices)


def _answers(record: Record, choices: tuple[str, ...], options: ReadOptions) -> tuple[str, ...]:
    answers = as_labels(record.target, record.place, options.label_separator)
    if answers is None and not is_missing(record.target):
        answers = [as_label(record.target, record.place)]
    if not answers:
        raise SkipError("no answer")
    return tuple(dict.fromkeys(_chosen(answer, choices, record.place) for answer in answers) if choices else answers)


def _chosen(answer: str, choices: tuple[str, ...], place: str) -> str:
    """A position is never accepted, since some sets count from 0 and some from 1."""
    if answer in choices:
        return answer
    if len(alike := [choice for choice in choices if choice.casefold() == answer.casefold()]) == 1:
        return alike[0]
    raise DataError(
        f"{place}: expected the answer to be the text of one of the choices ({show_all(choices, 6)}), "
        f"found {show(answer)}"
    )
