"""Questions cut into steps: the words of each sentence, or the frames of media, and what could be the answer."""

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

_MOST_WIDTH = 8
_SAMPLE = 5000


@dataclass(frozen=True, eq=False)
class Line:
    """A sentence, a question or a choice. Its `words` are in lower case, and lack the closing marks."""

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
    def edges(self) -> list[list[int]]:
        """Where the tokens start in the text, and where they end."""
        return [places.tolist() for places in locate([self.text], [self.tokens])]


class Candidate(NamedTuple):
    """A possible answer: a choice, or some words of the context."""

    line: Line
    start: int
    end: int

    @property
    def words(self) -> Words:
        return self.line.words[self.start : self.end]

    @property
    def text(self) -> str:
        starts, ends = self.line.edges
        return self.line.text[starts[self.start] : ends[self.end - 1]]


@dataclass(frozen=True, eq=False)
class Context:
    """One object serves all the questions that are about it."""

    size: int
    """Tokens or frames."""
    sentences: Sequence[Line] = ()
    phrases: Sequence[Candidate] = ()
    """The last occurrence of each run of words that is short enough to be an answer."""
    media: tuple[FrameStore, int] | None = None


@dataclass(eq=False)
class TokenizedQuestion:
    """The steps of one question."""

    question: Line
    context: Context
    choices: Sequence[Line]
    judged: tuple[Array, Array] | None = None
    """Kept for the task: the linear model's score for each choice, and each sentence's support for it."""

    def __post_init__(self) -> None:
        if self.context.size > limits.CONTEXT_TOKENS and self.context.media is None:
            size = f"{self.context.size:,} tokens; the most is {limits.CONTEXT_TOKENS:,}"
            raise DataError(f"the context of {show(self.question.text)} has {size}")
        own = len(self) - self.context.size
        if own > limits.QUESTION_TOKENS:
            size = f"{own:,} tokens with its choices; the most is {limits.QUESTION_TOKENS:,}"
            raise DataError(f"the question {show(self.question.text)} has {size}")

    def __len__(self) -> int:
        return len(self.question.words) + self.context.size + sum(len(choice.words) for choice in self.choices)

    @property
    def candidates(self) -> Sequence[Candidate]:
        return [Candidate(choice, 0, len(choice.words)) for choice in self.choices] or self.context.phrases


class QuestionPreprocessor(Preprocessor):
    tokenizer: Tokenizer
    media: AnyMediaPreprocessor | None
    """The preprocessor of the contexts, unless they are text."""
    width: Annotated[int, Meta(ge=0, le=_MOST_WIDTH)] = 0
    """The most words that an answer takes from the context."""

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
        """Wide enough for nearly all the answers that these examples take from their contexts."""
        asked = [each for each in inputs if each.kind == "text" and not each.choices]
        widths = sorted(
            len(self.words(answer))
            for each in asked[:: len(asked) // _SAMPLE + 1]
            for answer in each.answers
            if answer.casefold() in " ".join(each.context).casefold()
        )
        width = min(widths[len(widths) * 98 // 100], _MOST_WIDTH) if widths else 0
        return replace(self, width=max(width, self.width))

    def split_all(self, inputs: Sequence[Question], broken: dict[int, str] | None = None) -> list[TokenizedQuestion]:
        line = cache(lambda text: Line.of(text, self.tokenizer))
        phrases = cache(self._phrases)

        @cache
        def passage(texts: Sequence[str]) -> Context:
            sentences = list(map(line, texts))
            size = sum(len(sentence.words) for sentence in sentences)
            found: dict[Words, Candidate] = {}
            for sentence in sentences if size <= limits.CONTEXT_TOKENS else ():
                found |= phrases(sentence)
            return Context(size, sentences, list(found.values()))

        if other := {each.kind for each in inputs} - {self.kind}:
            advice = "; name a transcribe model with --transcriber" if "audio" in other and self.kind == "text" else ""
            raise DataError(
                f"found questions about {NOUNS[other.pop()]}, but this model reads {NOUNS[self.kind]}{advice}"
            )
        contexts = [passage(each.context) for each in inputs] if self.media is None else self._media(inputs, broken)
        pairs = zip(inputs, contexts, strict=True)
        return [
            TokenizedQuestion(line(each.question), context, list(map(line, each.choices))) for each, context in pairs
        ]

    def _phrases(self, line: Line) -> dict[Words, Candidate]:
        sizes = range(1, self.width + 1)
        found = (Candidate(line, start, start + size) for size in sizes for start in range(len(line.words) - size + 1))
        return {candidate.words: candidate for candidate in found}

    def _media(self, inputs: Sequence[Question], broken: dict[int, str] | None) -> list[Context]:
        assert self.media is not None
        media, numbers = distinct_media(inputs)
        faults: dict[int, str] = {}
        store = self.media.split_all(media, None if broken is None else faults)
        if broken is not None:
            broken.update({item: faults[number] for item, number in enumerate(numbers) if number in faults})
        contexts = [Context(size, media=(store, number)) for number, size in enumerate(store.lengths.tolist())]
        return [contexts[number] for number in numbers]


def distinct_media(questions: Sequence[Question]) -> tuple[list[Any], list[int]]:
    """The files and arrays that the questions are about, each once, and the number of each question's."""

    def key(media: object) -> Hashable:
        if isinstance(media, tuple):
            return id(media[0]), media[1]
        return media if isinstance(media, Path) else id(media)

    media = {key(each.context): each.context for each in questions}
    numbers = {each: number for number, each in enumerate(media)}
    return list(media.values()), [numbers[key(each.context)] for each in questions]
