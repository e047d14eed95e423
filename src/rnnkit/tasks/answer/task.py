"""The `Task` class of `answer`, and its results."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self

import numpy as np
from msgspec import Meta
from msgspec.structs import replace as replace_fields

from rnnkit import limits
from rnnkit.batch import Array, Rows
from rnnkit.errors import DataError, OptionError
from rnnkit.inputs.base import Preprocessor, Tokenized
from rnnkit.inputs.media import MEDIA_PREPROCESSORS, MediaFeatures
from rnnkit.inputs.text.tokens import Tokenizer
from rnnkit.inputs.text.vectors import read_vectors
from rnnkit.inputs.text.vocabulary import Vocabulary
from rnnkit.io.examples import BROKEN, Dataset, FilePath, ReadOptions, Source
from rnnkit.options import FeatureOptions
from rnnkit.storage.schema import expect
from rnnkit.tasks.answer import AnswerDecoding, AnswerOptions, choices
from rnnkit.tasks.answer.defaults import answer_defaults
from rnnkit.tasks.answer.evidence import Evidence, evidence, reliance
from rnnkit.tasks.answer.features import QuestionFeatures, lines_of
from rnnkit.tasks.answer.overlap import MEASURES, overlaps
from rnnkit.tasks.answer.passages import QuestionPreprocessor, TokenizedQuestion, Words, distinct_media
from rnnkit.tasks.answer.reader import Question, check_questions, question_inputs, read_questions, sentences_of
from rnnkit.tasks.backend import Backend, Outputs
from rnnkit.tasks.base import Scores, Task
from rnnkit.tasks.defaults import OptionValues
from rnnkit.tasks.display import Block, Excerpt, Highlights, LabelDiff
from rnnkit.tasks.labels import listed, ranked, softmax
from rnnkit.tasks.metrics.bootstrap import confidence_interval

if TYPE_CHECKING:
    from rnnkit.cells import CellFactory
    from rnnkit.network.base import Encoder, Head

_MOST_KNOWN = 5000
_MOST_LISTED = 20
_MOST_SHOWN = 8  # choices in a report


@dataclass(slots=True)
class Reply:
    answer: str
    """The most probable answer."""
    answers: list[str]
    """Every choice that is picked. That is `answer` alone, unless training had questions with several right ones."""
    probabilities: dict[str, float]
    """Most probable first: of every choice, or else of the likeliest answers."""
    sentences: list[Evidence]
    """Those of a text that the reader relied on, the weightiest first."""

    def top(self, count: int) -> Reply:
        """The same result with only the `count` highest probabilities."""
        return replace(self, probabilities=dict(islice(self.probabilities.items(), count)))


class Answer(Task[Question, Reply, AnswerOptions, AnswerDecoding]):
    features: QuestionFeatures  # type: ignore[assignment]
    max_correct: Annotated[int, Meta(ge=0, le=limits.QUESTION_TOKENS)]
    """The most choices that were right in a training question; 0 if none had choices."""
    linear_weights: Array | None = None
    """The weights of the linear model that scores choices beside the network."""
    network_weight: float = 0.5
    """The weight of the network in its ensemble with the linear model, from 0 to 1."""

    name = "answer"
    metric = "accuracy"
    options_class = AnswerOptions
    decoding_class = AnswerDecoding
    read = staticmethod(read_questions)
    defaults = staticmethod(answer_defaults)

    def __post_init__(self) -> None:
        size = MEASURES + (self.features.vectors.size if self.features.vectors else 0)
        expect(self.linear_weights is None or self.linear_weights.shape == (size,), "a weight for each measure")

    @classmethod
    def reader(cls, options: AnswerOptions) -> Callable[[Source, ReadOptions], Dataset[Question]]:
        def read_transcribed(source: Source, reading: ReadOptions) -> Dataset[Question]:
            data = read_questions(source, reading)
            questions = _audible(data, options.transcriber.task.features.preprocessor)
            return replace(data, examples=_transcribed(questions, options.transcriber), kind="text")

        return read_transcribed if options.transcriber else cls.read

    def predict(self, backend: Backend, inputs: Sequence[Question], decoding: AnswerDecoding) -> list[Reply]:
        inputs = _transcribed(inputs, decoding.transcriber) if decoding.transcriber else inputs
        return super().predict(backend, inputs, decoding)

    def input_path(self, input: Question) -> Path | None:
        return super().input_path(input.context)

    @staticmethod
    def input_of(example: Question) -> Question:
        return example

    @staticmethod
    def stratum(example: Question) -> Hashable:
        return None if example.choices or example.kind == "text" else example.answers

    def check_inputs(self, batch: Iterable[Any]) -> list[Question]:
        return check_questions(batch, ReadOptions(kind=self.features.preprocessor.kind))

    def read_inputs(self, paths: Sequence[FilePath], options: ReadOptions) -> Iterator[list[Question]]:
        return question_inputs(paths, options)

    @classmethod
    def fit_preprocessor(
        cls, data: Dataset[Question], inputs: Sequence[Question], overrides: OptionValues
    ) -> QuestionPreprocessor:
        if overrides.get("unit") == "subword":
            raise OptionError("answer takes words from the context, so --unit must be word or char")
        media = None if data.kind == "text" else MEDIA_PREPROCESSORS[data.kind].fit(distinct_media(inputs)[0])
        return QuestionPreprocessor(Tokenizer(overrides.get("unit", "word"), aligned=True), media).extended(inputs)

    @classmethod
    def fit(cls, data: Dataset[Question], tokenized: Tokenized, options: AnswerOptions, initial: Self | None) -> Self:
        preprocessor = tokenized.preprocessor
        assert isinstance(preprocessor, QuestionPreprocessor)
        features = initial.features if initial else _new_features(preprocessor, tokenized.sequences, options)
        features = replace_fields(
            features.extended(tokenized.sequences, options.vocabulary),
            preprocessor=preprocessor,
            answers=features.answers + _new_answers(data.examples, tokenized.sequences, features),
        )
        chosen = [number for number, example in enumerate(data.examples) if example.choices]
        counts = [len(data.examples[number].answers) for number in chosen]
        if not (chosen or preprocessor.width or initial) and len(features.answers) < 2:
            raise DataError(f"{data.name}: expected at least two different answers, found only {features.answers[0]!r}")
        task = cls(
            features, max([initial.max_correct if initial else 0, *counts]), initial.linear_weights if initial else None
        )
        if chosen and options.direct and preprocessor.media is None:
            chosen = chosen[:: len(chosen) // choices.MOST_FITTED + 1]
            found = list(overlaps(features, [tokenized.sequences[number] for number in chosen]))
            task.linear_weights = choices.fit_weights(
                found, Rows.of([_positions(data.examples[number]) for number in chosen])
            )
        return task

    def targets(self, examples: Sequence[Question], tokenized: Tokenized) -> dict[str, Rows]:
        return {"right": Rows.of(list(map(self._right, examples, tokenized.sequences, strict=True)))}

    def _right(self, example: Question, asked: TokenizedQuestion) -> list[int]:
        """The columns of the right answers, where the known answers come first and then the candidates."""
        first, known = len(self.features.answers), self.features.known
        if example.choices:
            return [first + position for position in _positions(example)]
        found = {candidate.words: first + number for number, candidate in enumerate(asked.candidates)}
        wanted = dict.fromkeys(map(self.features.preprocessor.words, example.answers))
        return [
            found[words] if words in found else known[words] for words in wanted if words in found or words in known
        ]

    def tune(self, examples: Sequence[Question], tokenized: Tokenized, outputs: Outputs) -> None:
        self._judge(tokenized.sequences)
        if chosen := [number for number, asked in enumerate(tokenized.sequences) if asked.judged]:
            scores = _candidate_scores(tokenized, outputs)
            network, linear = [scores[at] for at in chosen], [tokenized.sequences[at].judged[0] for at in chosen]
            self.network_weight = choices.best_share(
                network, linear, Rows.of([_positions(examples[at]) for at in chosen])
            )

    def _judge(self, steps: Sequence[TokenizedQuestion]) -> None:
        """Once for each question, though validation asks after every epoch."""
        if self.linear_weights is not None and (new := [each for each in steps if each.choices and not each.judged]):
            for asked, found in zip(new, overlaps(self.features, new), strict=True):
                asked.judged = found.measures @ self.linear_weights, found.support

    def results(self, tokenized: Tokenized, outputs: Outputs) -> list[Reply]:
        self._judge(tokenized.sequences)
        results = []
        rows = zip(
            tokenized.sequences,
            _candidate_scores(tokenized, outputs),
            reliance(tokenized.sequences, outputs["gates"]),
            strict=True,
        )
        for number, (asked, scores, relied) in enumerate(rows):
            if asked.judged:
                scores = self.network_weight * scores + (1 - self.network_weight) * asked.judged[0]
                relied = self.network_weight * relied + (1 - self.network_weight) * asked.judged[1][scores.argmax()]
            probabilities = self._probabilities(asked, outputs["known"][number], scores)
            answers = [best := next(iter(probabilities), "")]
            if asked.choices and "counts" in outputs:
                answers = choices.picked(probabilities, outputs["counts"][number])
            results.append(Reply(best, answers, probabilities, evidence(asked, relied)))
        return results

    def _probabilities(self, asked: TokenizedQuestion, known: Array, scores: Array) -> dict[str, float]:
        names, candidates = self.features.answers, asked.candidates
        if asked.choices:
            return ranked([choice.text for choice in asked.choices], softmax(scores[None]))[0]
        if asked.question.text and not names and not self.features.preprocessor.width:
            raise DataError(f"this model picks among choices, but none were given for {asked.question.text!r}")
        numbers = [self.features.known.get(candidate.words, -1) for candidate in candidates]
        others = np.delete(np.arange(len(names)), [number for number in numbers if number >= 0])
        if not len(scores := np.concatenate([scores, known[others]])):
            return {}
        numbers += others.tolist()
        shares = softmax(scores[None])[0]
        best = np.argsort(-shares, kind="stable")[:_MOST_LISTED].tolist()
        return {candidates[at].text if numbers[at] < 0 else names[numbers[at]]: float(shares[at]) for at in best}

    def _is_right(self, example: Question, result: Reply) -> bool:
        if example.choices:
            return set(result.answers) == set(example.answers)
        words = self.features.preprocessor.words
        return words(result.answer) in map(words, example.answers)

    def scores(self, examples: Sequence[Question], results: Sequence[Reply], interval: bool = True) -> Scores:
        right = np.array(list(map(self._is_right, examples, results, strict=True)))
        scores: Scores = {"accuracy": float(right.mean())}
        single = np.array([not example.choices or len(example.answers) == 1 for example in examples])
        if single.any() and not single.all():
            scores["single_answer_accuracy"] = float(right[single].mean())
        spread = confidence_interval("accuracy", [right], lambda mean: mean) if interval else None
        return scores | {"items": len(right), "interval": spread}

    def unseen(self, examples: Sequence[Question]) -> list[str]:
        """The answers that are neither known nor short enough runs of words in their contexts."""
        known, preprocessor = self.features.known, self.features.preprocessor
        asked = [each for each in examples if each.kind == preprocessor.kind and not each.choices]
        asked = [each for each in asked if known.keys().isdisjoint(map(preprocessor.words, each.answers))]
        if preprocessor.kind == "text":
            asked = list(compress(asked, self.targets(asked, self.split(asked))["right"].lengths == 0))
        return sorted({each.answers[0] for each in asked})

    def describe(self) -> dict[str, Any]:
        features = self.features
        sources = {
            "choices": self.max_correct and f"up to {self.max_correct} right",
            "answers from the context": features.preprocessor.width and f"up to {features.preprocessor.width} token(s)",
            "other answers": features.answers and listed(features.answers),
        }
        return {name: value for name, value in sources.items() if value}

    def head(self, size: int, options: AnswerOptions, encoder: Encoder, cell: CellFactory) -> Head[Any]:
        from rnnkit.tasks.answer.head import ReaderHead

        return ReaderHead(self, options, size)

    def printed(self, result: Reply) -> list[str]:
        return result.answers

    def cost(self, example: Question, result: Reply) -> tuple[float, str]:
        return 0 if self._is_right(example, result) else result.probabilities.get(result.answer, 1.0), "confidence"

    def confusions(self, example: Question, result: Reply) -> list[tuple[str, str]]:
        true = result.answer if self._is_right(example, result) else example.answers[0]
        return [] if example.choices else [(true, result.answer)]

    def display(self, example: Question, result: Reply) -> list[Block]:
        context: Block = Excerpt(example.context, "context")
        if example.kind == "text":
            context = Highlights(example.context, {each.index: each.weight for each in result.sentences}, "context")
        blocks = [context, Excerpt(example.question, "question"), LabelDiff(example.answers, result.answers, "answer")]
        others = [each for each in example.choices if each not in (*example.answers, *result.answers)][:_MOST_SHOWN]
        return [*blocks, LabelDiff(others, others, "other choices")] if others else blocks

    def step_labels(self, tokenized: Tokenized, lengths: list[int]) -> dict[int, Iterable[str]]:
        """The recurrent layers read each line by itself, and then any media. The question is shown first."""
        lines, media = lines_of(tokenized.sequences), self.features.preprocessor.media
        question = lines.index(tokenized.sequences[0].question)
        labels: dict[int, Iterable[str]] = {question: ()}
        if media is not None:
            labels[len(lengths) - 1] = media.step_labels(np.zeros(0), lengths[-1])
        return labels | {number: line.words for number, line in enumerate(lines)}


def _transcribed(questions: Sequence[Question], transcriber: Any) -> list[Question]:
    """The questions with each recording replaced by its transcript. A recording is transcribed once."""
    recordings, numbers = distinct_media([each for each in questions if each.kind == "audio"])
    passages = [sentences_of(result.text) for result in transcriber.predict(recordings)]
    own = map(passages.__getitem__, numbers)
    return [each._replace(context=next(own), kind="text") if each.kind == "audio" else each for each in questions]


def _audible(data: Dataset[Question], preprocessor: Preprocessor) -> list[Question]:
    """The questions whose recordings can be read. The others are named and counted in `data`."""
    if data.kind != "audio":
        return data.examples
    recordings, numbers = distinct_media(data.examples)
    broken: dict[int, str] = {}
    preprocessor.split_all(recordings, broken)
    if len(broken) == len(recordings):
        raise DataError(f"{data.name}: no recording can be read. For example, {broken[0]}")
    for number in filter(broken.__contains__, numbers):
        data.name_broken(broken[number])
        data.skipped[BROKEN] += 1
    return [each for each, number in zip(data.examples, numbers, strict=True) if number not in broken]


def _new_features(
    preprocessor: QuestionPreprocessor, steps: Sequence[TokenizedQuestion], options: FeatureOptions
) -> QuestionFeatures:
    frames = vectors = None
    if preprocessor.media is not None and (media := steps[0].context.media):
        frames = MediaFeatures.fit(preprocessor.media, media[0])
    if options.vectors:
        words = chain.from_iterable(line.words for line in lines_of(steps))
        vectors = read_vectors(options.vectors, options.encoding, keep=set(words))
    return QuestionFeatures(preprocessor, Vocabulary(), np.zeros(2, np.float32), [], frames, vectors)


def _new_answers(
    examples: Sequence[Question], steps: Sequence[TokenizedQuestion], features: QuestionFeatures
) -> list[str]:
    """The commonest of those that could not be taken from their contexts. What always can be is never memorised."""
    counts: Counter[Words] = Counter()
    spellings: dict[Words, str] = {}
    for example, asked in zip(examples, steps, strict=True):
        wanted = [] if example.choices else list(map(features.preprocessor.words, example.answers))
        if wanted and not any(candidate.words in wanted for candidate in asked.candidates):
            counts[wanted[0]] += wanted[0] not in features.known
            spellings.setdefault(wanted[0], example.answers[0])
    return [spellings[words] for words, _ in (+counts).most_common(_MOST_KNOWN)]


def _positions(example: Question) -> list[int]:
    return list(map(example.choices.index, example.answers))


def _candidate_scores(tokenized: Tokenized, outputs: Outputs) -> list[Array]:
    counts = [len(each.choices or each.context.phrases) for each in tokenized.sequences]
    return np.split(outputs["scores"], np.cumsum(counts)[:-1])
