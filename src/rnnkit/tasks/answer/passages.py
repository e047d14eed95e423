"""Tokenizes questions: splits their contexts into words or frames, and lists the candidate answers."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Annotated, Any, NamedTuple, Self

from msgspec import Meta
from msgspec.structs import replace

from rnnkit import limits
from rnnkit.batch import Array
from rnnkit.errors import DataError
from rnnkit.inputs.base import Preprocessor
from rnnkit.inputs.frames import FrameStore
from rnnkit.inputs.media import AnyMediaPreprocessor
from rnnkit.inputs.text.tokens import Tokenizer, compose, locate
from rnnkit.io.examples import Kind, show
from rnnkit.io.media import NOUNS
from rnnkit.tasks.answer.reader import Question

Words = tuple[str, ...]

_MAX_SPAN_WORDS = 8
_MAX_SAMPLED_QUESTIONS = 5000


@dataclass(frozen=True, eq=False)
class Line:
    """A sentence, a question or a choice. Its `words` are its tokens, case-folded and without final punctuation."""

    text: str
    tokens: list[str]
    words: Words

    @classmethod
    def of(cls, text: str, tokenizer: Tokenizer) -> Self:
        tokens = tokenizer.split(text)
        end = len(tokens)
        while end > 1 and tokens[end - 1] in ".!?。！？":
            end -= 1
        return cls(text, tokens, tuple(compose(token).casefold() for token in tokens[:end]))

    @cached_property
    def offsets(self) -> list[list[int]]:
        """The character offsets at which the tokens start, and those at which they end."""
        return [places.tolist() for places in locate([self.text], [self.tokens])]


class Candidate(NamedTuple):
    """A possible answer: a whole choice, or a span of words in the context. `end` is exclusive."""

    line: Line
    start: int
    end: int

    @property
    def words(self) -> Words:
        return self.line.words[self.start : self.end]

    @property
    def text(self) -> str:
        starts, ends = self.line.offsets
        return self.line.text[starts[self.start] : ends[self.end - 1]]


@dataclass(frozen=True, eq=False)
class Context:
    """The text, recording or image that a question is about. Questions about the same one share one object."""

    size: int
    """The number of tokens or frames."""
    sentences: Sequence[Line] = ()
    spans: Sequence[Candidate] = ()
    """The candidate answers: every distinct short span of words in the text, at its last occurrence."""
    media: tuple[FrameStore, int] | None = None
    """For a recording or image, the `FrameStore` that holds its frames and its index there. None for text."""


@dataclass(frozen=True, eq=False)
class TokenizedQuestion:
    """A question with its context and any choices. Its length is their total number of tokens and frames."""

    question: Line
    context: Context
    choices: Sequence[Line]

    def __post_init__(self) -> None:
        if self.context.size > limits.CONTEXT_TOKENS and self.context.media is None:
            size = f"{self.context.size:,} tokens; the most is {limits.CONTEXT_TOKENS:,}"
            raise DataError(f"the context of {show(self.question.text)} has {size}")
        question_size = len(self) - self.context.size
        if question_size > limits.QUESTION_TOKENS:
            size = f"{question_size:,} tokens with its choices; the most is {limits.QUESTION_TOKENS:,}"
            raise DataError(f"the question {show(self.question.text)} has {size}")

    def __len__(self) -> int:
        return len(self.question.words) + self.context.size + sum(len(choice.words) for choice in self.choices)

    @property
    def candidates(self) -> Sequence[Candidate]:
        return [Candidate(choice, 0, len(choice.words)) for choice in self.choices] or self.context.spans


class QuestionPreprocessor(Preprocessor):
    tokenizer: Tokenizer
    media: AnyMediaPreprocessor | None
    """The preprocessor for contexts that are recordings or images. None if the contexts are text."""
    width: Annotated[int, Meta(ge=0, le=_MAX_SPAN_WORDS)] = 0
    """The maximum length in words of an answer that is a span of the context."""

    @property
    def kind(self) -> Kind:
        return (self.media or self.tokenizer).kind

    @property
    def unit(self) -> str:
        return (self.media or self.tokenizer).unit

    def pictures(self, input: Question) -> Array | None:
        return None if self.media is None else self.media.pictures(input.context)

    def words(self, text: str) -> Words:
        return Line.of(text, self.tokenizer).words

    def extended(self, inputs: Sequence[Question]) -> Self:
        """Return a copy whose maximum answer span, `width`, covers 98% of these examples' extractive answers."""
        extractive = [each for each in inputs if each.kind == "text" and not each.choices]
        widths = sorted(
            len(self.words(answer))
            for each in extractive[:: len(extractive) // _MAX_SAMPLED_QUESTIONS + 1]
            for answer in each.answers
            if answer.casefold() in " ".join(each.context).casefold()
        )
        width = min(widths[len(widths) * 98 // 100], _MAX_SPAN_WORDS) if widths else 0
        return replace(self, width=max(width, self.width))

    def split_all(self, inputs: Sequence[Question], broken: dict[int, str] | None = None) -> list[TokenizedQuestion]:
        line = cache(lambda text: Line.of(text, self.tokenizer))
        spans = cache(self._spans)

        @cache
        def passage(texts: Sequence[str]) -> Context:
            sentences = list(map(line, texts))
            size = sum(len(sentence.words) for sentence in sentences)
            found: dict[Words, Candidate] = {}
            for sentence in sentences if size <= limits.CONTEXT_TOKENS else ():
                found |= spans(sentence)
            return Context(size, sentences, list(found.values()))

        if other_kinds := {each.kind for each in inputs} - {self.kind}:
            can_transcribe = "audio" in other_kinds and self.kind == "text"
            advice = "; name a transcribe model with --transcriber" if can_transcribe else ""
            noun = NOUNS[other_kinds.pop()]
            raise DataError(f"found questions about {noun}, but this model reads {NOUNS[self.kind]}{advice}")
        contexts = self._media_contexts(inputs, broken) if self.media else [passage(each.context) for each in inputs]
        return [
            TokenizedQuestion(line(each.question), context, list(map(line, each.choices)))
            for each, context in zip(inputs, contexts, strict=True)
        ]

    def _spans(self, line: Line) -> dict[Words, Candidate]:
        sizes = range(1, self.width + 1)
        found = (Candidate(line, start, start + size) for size in sizes for start in range(len(line.words) - size + 1))
        return {candidate.words: candidate for candidate in found}

    def _media_contexts(self, inputs: Sequence[Question], broken: dict[int, str] | None) -> list[Context]:
        assert self.media is not None
        media, numbers = distinct_media(inputs)
        errors: dict[int, str] = {}
        store = self.media.split_all(media, None if broken is None else errors)
        if broken is not None:
            broken.update({item: errors[number] for item, number in enumerate(numbers) if number in errors})
        contexts = [Context(size, media=(store, number)) for number, size in enumerate(store.lengths.tolist())]
        return [contexts[number] for number in numbers]


def distinct_media(questions: Sequence[Question]) -> tuple[list[Any], list[int]]:
    """Return the distinct files and arrays that the questions are about, and each question's index among them."""

    def key(media: object) -> Hashable:
        if isinstance(media, tuple):
            return id(media[0]), media[1]
        return media if isinstance(media, Path) else id(media)

    media = {key(each.context): each.context for each in questions}
    numbers = {each: number for number, each in enumerate(media)}
    return list(media.values()), [numbers[key(each.context)] for each in questions]
