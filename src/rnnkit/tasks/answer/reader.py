"""Reads questions about a text, a recording or an image, from files and from Python objects."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

from rnnkit import limits
from rnnkit.errors import DataError
from rnnkit.io import formats
from rnnkit.io.examples import DEFAULT_OPTIONS, MEMORY, Dataset, Kind, ReadOptions, Source, show, show_all
from rnnkit.io.files import Lines, extension, files_under, read_lines
from rnnkit.io.inputs import Chunk, read_inputs
from rnnkit.io.media import as_media, resolve_kind
from rnnkit.io.readers import SkipError, convert
from rnnkit.io.records import Record, Records
from rnnkit.io.table import TableSchema, TargetType
from rnnkit.io.values import as_label, as_labels, as_text, is_missing, unwrapped

QUESTIONS = TableSchema(
    TargetType.TEXT,
    ("context", "passage", "story", "article", "text"),
    ("answer", "answers", "label"),
    "Expected bAbI stories, or a JSONL, CSV or TSV table with `question`, `answer`, optional `choices`, and one of "
    '`context`, `audio` and `image`. For example:\n  {"context": "Mary went out.", "question": "Who left?", '
    '"answer": "Mary"}',
    kinds=("text", "audio", "image"),
    extras=("question", "choices", "options"),
)
_UNANSWERED = replace(QUESTIONS, target=TargetType.NONE)

_SENTENCE_END = re.compile(r"""(?<![.!?])[.!?]+["'”’)\]]*(?=\s)|[。！？]+[”」』）]*|\n""")
_ABBREVIATION = re.compile(r"\b(?:[A-Z]|Mrs?|Ms|Dr|Prof|St|vs|e\.g|i\.e)\.$")
_BABI_LINE = re.compile(r"\s*([0-9]{1,9})\s+(.*)", re.DOTALL)
_QUESTION_WITHOUT_TAB = re.compile(r".*\?\s+\S+(\s+[0-9]+)+\s*")


class Question(NamedTuple):
    """A question with its context, any choices and, if it is a labelled example, its correct answers."""

    question: str
    context: Any
    """What the question is about: a tuple of sentences if `kind` is text, and otherwise a recording or an image."""
    kind: Kind = "text"
    choices: tuple[str, ...] = ()
    answers: tuple[str, ...] = ()
    """The correct answers. With choices, all must be selected; without, any one of them counts as correct."""

    def describe(self) -> str:
        context = show(" ".join(self.context) if self.kind == "text" else self.context)
        choices = f" ({len(self.choices)} choices)" if self.choices else ""
        return f"{context}, {show(self.question)}{choices} -> {show_all(self.answers, 4)}"


def read_questions(source: Source, options: ReadOptions = DEFAULT_OPTIONS) -> Dataset[Question]:
    """Read questions with their answers. Those that lack a question, a context or an answer are skipped."""
    if questions := _already_read(source):
        return Dataset(questions, MEMORY, "questions", kind=questions[0].kind)
    records = _read_babi(source, options) or formats.read_records(source, QUESTIONS, _allowing_audio(options))

    def example(record: Record) -> Question:
        question = _question(record, records.kind, options)
        if not question.question:
            raise SkipError("no question")
        if not (any(question.context) if records.kind == "text" else record.input is not None):
            raise SkipError(f"no {records.kind}")
        return question._replace(answers=_answers(record, question.choices, options))

    return convert(records, example, QUESTIONS)


def check_questions(batch: Iterable[Any], options: ReadOptions = DEFAULT_OPTIONS) -> list[Question]:
    """Convert the dicts passed to `predict` to `Question`s. An invalid one raises rather than being skipped."""
    if questions := _already_read(batch):
        return questions
    records = formats.read_records(batch, _UNANSWERED, _allowing_audio(options))
    return [_question(record, records.kind, options) for record in records.examples]


def question_inputs(sources: Sequence[Source], options: ReadOptions) -> Iterator[list[Question]]:
    """Read questions for prediction in chunks: from tables or, for `-` or no source, as JSONL from standard input."""
    convert = partial(_question, options=options)
    for source in sources or ["-"]:
        if stories := _read_babi(source, options):
            yield Chunk(stories, convert)
        else:
            yield from read_inputs([source], _allowing_audio(options), QUESTIONS, convert)


@lru_cache(maxsize=64)  # several questions are often about one passage
def split_sentences(text: str) -> tuple[str, ...]:
    """Split text into sentences at line ends and at ".", "?" and "!", except after abbreviations."""
    ends = [end.end() for end in _SENTENCE_END.finditer(text)]
    ends = [end for end in ends if not _ABBREVIATION.search(text, max(end - 5, 0), end)]
    pieces = (text[start:end].strip() for start, end in zip([0, *ends], [*ends, len(text)], strict=True))
    return tuple(filter(None, pieces))


def _allowing_audio(options: ReadOptions) -> ReadOptions:
    """Return read options that do not insist on text, since a text model can read audio through a transcriber."""
    return replace(options, kind=None) if options.kind == "text" else options


def _already_read(items: Any) -> list[Question]:
    """Return `items` if it is a list of `Question`, and otherwise an empty list."""
    return items if isinstance(items, list) and all(isinstance(item, Question) for item in items) else []


def _read_babi(source: Any, options: ReadOptions) -> Records | None:
    """Read a file or a folder of bAbI stories (Weston et al. 2015), or return None if it is in another format."""
    if not isinstance(source, str | os.PathLike) or source == "-":
        return None
    path, encoding = formats.existing_path(source), options.encoding
    if not path.is_dir():
        lines = () if extension(path) in formats.STRUCTURED_SUFFIXES else Lines(path, encoding)
        if next(filter(str.strip, lines), "").split()[:1] != ["1"]:
            return None
    resolve_kind("text", QUESTIONS.kinds, options, str(path))
    files = files_under(path)
    if {"train", "test"} <= {word for file in files for word in re.findall("[a-z]+", file.name.lower())}:
        raise DataError(f"{path}: holds files for both training and testing; name a file, or a folder with one of them")
    return Records([record for file in files for record in _babi_questions(file, encoding)], str(path), "bAbI stories")


def _babi_questions(path: Path, encoding: str) -> Iterator[Record]:
    """Parse stories of numbered lines, some of which are questions. The supporting facts are ignored."""
    story: list[str] = []
    previous = 0
    for index, line in enumerate(read_lines(path, encoding), 1):
        if not line.strip():
            continue
        place, match = f"{path}, line {index}", _BABI_LINE.fullmatch(line)
        if match is None or int(match[1]) not in (1, previous + 1):
            numbers = f"1 or {previous + 1}" if previous else "1"
            raise DataError(f"{place}: expected a line of a bAbI story that starts with {numbers}, found {show(line)}")
        if (previous := int(match[1])) == 1:
            story = []
        if previous > limits.STORY_LINES:  # each question has its own copy of the lines before it
            raise DataError(f"{place}: a story can have at most {limits.STORY_LINES:,} lines")
        text, answer, *_ = map(str.strip, f"{match[2]}\t".split("\t"))
        if answer or text.endswith("?"):
            yield Record(place, tuple(story), answer, extras={"question": text})
        elif _QUESTION_WITHOUT_TAB.fullmatch(text):
            raise DataError(f"{place}: expected a tab between the question and its answer, found {show(line)}")
        else:
            story.append(text)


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
    """Split a context into sentences.

    A list is taken as pre-tokenised text if none of its items has a space or ends like a sentence.
    """
    text = "" if is_missing(value) else as_text(value, place)
    if isinstance(text, str):
        return split_sentences(text)
    if any(len(item.split()) > 1 or (len(item) > 4 and item[-1] in ".!?。！？") for item in text):
        return tuple(map(str.strip, text))
    return split_sentences(" ".join(text))


def _choices(value: Any, place: str, options: ReadOptions) -> tuple[str, ...]:
    if is_missing(value):
        return ()
    choices = as_labels(value, place, options.label_separator)
    if choices is None:
        advice = "if one string holds them all, say what separates them with --label-separator"
        raise DataError(f"{place}: expected a list of choices, found {show(value)}; {advice}")
    return tuple(dict.fromkeys(choices))


def _answers(record: Record, choices: tuple[str, ...], options: ReadOptions) -> tuple[str, ...]:
    answers = as_labels(record.target, record.target_place, options.label_separator)
    if answers is None and not is_missing(record.target):
        answers = [as_label(unwrapped(record.target), record.target_place)]
    if not answers:
        raise SkipError("no answer")
    if choices:
        return tuple(dict.fromkeys(_matching_choice(answer, choices, record.place) for answer in answers))
    return tuple(dict.fromkeys(answers))


def _matching_choice(answer: str, choices: tuple[str, ...], place: str) -> str:
    """Find the choice with the answer's text. An index is never accepted, as data sets count from either 0 or 1."""
    if answer in choices:
        return answer
    if len(matches := [choice for choice in choices if choice.casefold() == answer.casefold()]) == 1:
        return matches[0]
    expected = f"the answer to be the text of one of the choices ({show_all(choices, 6)})"
    raise DataError(f"{place}: expected {expected}, found {show(answer)}")
