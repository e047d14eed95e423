"""The `Task` class of `answer`, and its results."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, compress, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self
from weakref import WeakKeyDictionary

import numpy as np
from msgspec import Meta
from msgspec.structs import replace as replace_fields

from rnnkit import limits
from rnnkit.batch import Array, Rows
from rnnkit.errors import DataError, OptionError
from rnnkit.inputs.base import Preprocessor, Tokenized
from rnnkit.inputs.media import MediaFeatures, fit_media
from rnnkit.inputs.text.tokens import Tokenizer
from rnnkit.inputs.text.vectors import read_vectors
from rnnkit.inputs.text.vocabulary import Vocabulary
from rnnkit.io.examples import BROKEN, Dataset, ReadOptions, Source
from rnnkit.io.split import identity
from rnnkit.options import FeatureOptions
from rnnkit.storage.schema import expect
from rnnkit.tasks.answer import AnswerDecoding, AnswerOptions, choices
from rnnkit.tasks.answer.defaults import answer_defaults
from rnnkit.tasks.answer.evidence import Evidence, sentence_weights, top_evidence
from rnnkit.tasks.answer.features import QuestionFeatures, distinct_lines
from rnnkit.tasks.answer.passages import QuestionPreprocessor, TokenizedQuestion, Words, distinct_media
from rnnkit.tasks.answer.reader import Question, check_questions, question_inputs, read_questions, split_sentences
from rnnkit.tasks.backend import Backend, Outputs
from rnnkit.tasks.base import Scores, Task
from rnnkit.tasks.defaults import OptionValues
from rnnkit.tasks.display import Block, Excerpt, Highlights, LabelDiff
from rnnkit.tasks.labels import listed, ranked, softmax
from rnnkit.tasks.metrics.bootstrap import confidence_interval

if TYPE_CHECKING:
    from rnnkit.cells import CellFactory
    from rnnkit.network.base import Encoder, Head

_MAX_KNOWN_ANSWERS = 5000
_MAX_LISTED_ANSWERS = 20  # in `Reply.probabilities`
_MAX_SHOWN_CHOICES = 8  # other choices in a report

type _LinearPrediction = tuple[Array, Array]
"""The linear model's output for one question: a logit per choice, and each sentence's support for each choice."""


@dataclass(slots=True)
class Reply:
    """The result of `answer` for one question."""

    answer: str
    """The most probable answer."""
    answers: list[str]
    """The choices predicted to be correct. It is `[answer]` unless training had questions with several."""
    probabilities: dict[str, float]
    """The probability of every choice or, without choices, of the likeliest answers; most probable first."""
    sentences: list[Evidence]
    """The context sentences that the model relied on for its answer, highest weight first."""

    def top(self, count: int) -> Reply:
        """The same result with only the `count` highest probabilities."""
        return replace(self, probabilities=dict(islice(self.probabilities.items(), count)))


class Answer(Task[Question, Reply, AnswerOptions, AnswerDecoding]):
    """Question answering. An answer is a span of the context, a known answer from training, or some of the choices."""

    features: QuestionFeatures  # type: ignore[assignment]
    max_correct: Annotated[int, Meta(ge=0, le=limits.QUESTION_TOKENS)]
    """The largest number of correct choices in a training question; 0 if none had choices."""
    linear_weights: Array | None = None
    """The weights of the linear model over `overlap_features`, if the network is in an ensemble with one."""
    network_weight: float = 0.5
    """The weight of the network in its ensemble with the linear model, from 0 to 1."""

    name = "answer"
    good_enough = 0.95
    metric = "accuracy"
    options_class = AnswerOptions
    decoding_class = AnswerDecoding
    read = staticmethod(read_questions)
    read_inputs = staticmethod(question_inputs)
    defaults = staticmethod(answer_defaults)

    def __post_init__(self) -> None:
        size = choices.NUM_OVERLAP_FEATURES + (self.features.vectors.size if self.features.vectors else 0)
        expect(self.linear_weights is None or self.linear_weights.shape == (size,), "a weight for each measure")

    @classmethod
    def reader(cls, options: AnswerOptions) -> Callable[[Source, ReadOptions], Dataset[Question]]:
        def read_transcribed(source: Source, reading: ReadOptions) -> Dataset[Question]:
            data = read_questions(source, reading)
            questions = _drop_unreadable_audio(data, options.transcriber.task.features.preprocessor)
            return replace(data, examples=_replace_audio_with_text(questions, options.transcriber), kind="text")

        return read_transcribed if options.transcriber else cls.read

    def predict(self, backend: Backend, inputs: Sequence[Question], decoding: AnswerDecoding) -> list[Reply]:
        inputs = _replace_audio_with_text(inputs, decoding.transcriber) if decoding.transcriber else inputs
        return super().predict(backend, inputs, decoding)

    def input_path(self, input: Question) -> Path | None:
        return super().input_path(input.context)

    @staticmethod
    def input_of(example: Question) -> Question:
        return example

    @staticmethod
    def stratum(example: Question) -> Hashable:
        return None if example.choices or example.kind == "text" else example.answers

    @classmethod
    def identity(cls, example: Question) -> Hashable:
        return identity((example.question, example.context, example.choices))

    def check_inputs(self, batch: Iterable[Any]) -> list[Question]:
        return check_questions(batch, ReadOptions(kind=self.features.preprocessor.kind))

    @classmethod
    def fit_preprocessor(
        cls, data: Dataset[Question], inputs: Sequence[Question], overrides: OptionValues
    ) -> QuestionPreprocessor:
        if overrides.get("unit") == "subword":
            raise OptionError("answer takes words from the context, so --unit must be word or char")
        media = None if data.kind == "text" else fit_media(data.kind, distinct_media(inputs)[0], overrides)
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
        with_choices = [number for number, example in enumerate(data.examples) if example.choices]
        counts = [len(data.examples[number].answers) for number in with_choices]
        if not (with_choices or preprocessor.width or initial) and len(features.answers) < 2:
            raise DataError(f"{data.name}: expected at least two different answers, found only {features.answers[0]!r}")
        max_correct = max([initial.max_correct if initial else 0, *counts])
        linear_weights = initial.linear_weights if initial else None
        if with_choices and options.direct and preprocessor.media is None:
            with_choices = with_choices[:: len(with_choices) // choices.MAX_FIT_QUESTIONS + 1]
            overlaps = list(choices.overlap_features(features, tokenized.select(with_choices).sequences))
            correct = Rows.of([_correct_choices(data.examples[number]) for number in with_choices])
            linear_weights = choices.fit_weights(overlaps, correct)
        return cls(features, max_correct, linear_weights)

    def targets(self, examples: Sequence[Question], tokenized: Tokenized) -> dict[str, Rows]:
        return {"right": Rows.of(list(map(self._correct_columns, examples, tokenized.sequences, strict=True)))}

    def _correct_columns(self, example: Question, question: TokenizedQuestion) -> list[int]:
        """The indices of the correct answers among the head's logits: the known answers first, then the candidates."""
        first, known = len(self.features.answers), self.features.answer_ids
        if example.choices:
            return [first + position for position in _correct_choices(example)]
        columns = {each.words: first + number for number, each in enumerate(question.candidates)}
        answers = dict.fromkeys(map(self.features.preprocessor.words, example.answers))
        found = (columns.get(words, known.get(words)) for words in answers)
        return [column for column in found if column is not None]

    def tune(self, examples: Sequence[Question], tokenized: Tokenized, outputs: Outputs) -> None:
        if not (linear := self._linear_predictions(tokenized.sequences)):
            return
        network_logits = _candidate_logits(tokenized, outputs)
        self.network_weight = choices.best_network_weight(
            [network_logits[item] for item in linear],
            [logits for logits, _ in linear.values()],
            Rows.of([_correct_choices(examples[item]) for item in linear]),
        )

    @cached_property
    def _linear_cache(self) -> WeakKeyDictionary[TokenizedQuestion, _LinearPrediction]:
        """A cache of the linear model's output per question, as validation rescores the same ones every epoch."""
        return WeakKeyDictionary()

    def _linear_predictions(self, questions: Sequence[TokenizedQuestion]) -> dict[int, _LinearPrediction]:
        """Run the linear model, if there is one, on the questions that have choices. The keys are their indices."""
        if self.linear_weights is None:
            return {}
        cache = self._linear_cache
        if new := [question for question in questions if question.choices and question not in cache]:
            for question, overlap in zip(new, choices.overlap_features(self.features, new), strict=True):
                cache[question] = overlap.values @ self.linear_weights, overlap.support
        return {item: cache[question] for item, question in enumerate(questions) if question.choices}

    def results(self, tokenized: Tokenized, outputs: Outputs) -> list[Reply]:
        questions = tokenized.sequences
        linear = self._linear_predictions(questions)
        network_logits = _candidate_logits(tokenized, outputs)
        network_support = sentence_weights(questions, outputs["gates"])
        results = []
        for item, question in enumerate(questions):
            logits, support = network_logits[item], network_support[item]
            if item in linear:
                weight, (linear_logits, linear_support) = self.network_weight, linear[item]
                logits = weight * logits + (1 - weight) * linear_logits
                support = weight * support + (1 - weight) * linear_support[logits.argmax()]
            probabilities = self._probabilities(question, outputs["known"][item], logits)
            best = next(iter(probabilities), "")
            answers = [best]
            if question.choices and "counts" in outputs:
                answers = choices.select_choices(probabilities, outputs["counts"][item])
            results.append(Reply(best, answers, probabilities, top_evidence(question, support)))
        return results

    def _probabilities(self, question: TokenizedQuestion, known: Array, scores: Array) -> dict[str, float]:
        names, candidates = self.features.answers, question.candidates
        if question.choices:
            return ranked([choice.text for choice in question.choices], softmax(scores[None]))[0]
        if question.question.text and not names and not self.features.preprocessor.width:
            raise DataError(f"this model picks among choices, but none were given for {question.question.text!r}")
        numbers = [self.features.answer_ids.get(candidate.words, -1) for candidate in candidates]
        others = np.delete(np.arange(len(names)), [number for number in numbers if number >= 0])
        if not len(scores := np.concatenate([scores, known[others]])):
            return {}
        numbers += others.tolist()
        probs = softmax(scores[None])[0]
        best = np.argsort(-probs, kind="stable")[:_MAX_LISTED_ANSWERS].tolist()
        return {candidates[i].text if numbers[i] < 0 else names[numbers[i]]: float(probs[i]) for i in best}

    def _is_correct(self, example: Question, result: Reply) -> bool:
        if example.choices:
            return set(result.answers) == set(example.answers)
        words = self.features.preprocessor.words
        return words(result.answer) in map(words, example.answers)

    def scores(self, examples: Sequence[Question], results: Sequence[Reply], interval: bool = True) -> Scores:
        correct = np.array(list(map(self._is_correct, examples, results, strict=True)))
        scores: Scores = {"accuracy": float(correct.mean())}
        single = np.array([not example.choices or len(example.answers) == 1 for example in examples])
        if single.any() and not single.all():
            scores["single_answer_accuracy"] = float(correct[single].mean())
        bounds = confidence_interval("accuracy", [correct], lambda mean: mean) if interval else None
        return scores | {"items": len(correct), "interval": bounds}

    def unseen(self, examples: Sequence[Question]) -> list[str]:
        """The answers that the model cannot give: they are neither known nor a short enough span of their context."""
        known, preprocessor = self.features.answer_ids, self.features.preprocessor
        open_ended = [each for each in examples if each.kind == preprocessor.kind and not each.choices]
        missing = [each for each in open_ended if known.keys().isdisjoint(map(preprocessor.words, each.answers))]
        if preprocessor.kind == "text":
            missing = list(compress(missing, self.targets(missing, self.split(missing))["right"].lengths == 0))
        return sorted({each.answers[0] for each in missing})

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

    def cells(self, input: Any, result: Reply) -> dict[str, Any]:
        confidence = result.probabilities.get(result.answer)
        return {"prediction": "; ".join(result.answers), "confidence": confidence and round(confidence, 4)}

    def printed(self, result: Reply) -> list[str]:
        return result.answers

    def cost(self, example: Question, result: Reply) -> tuple[float, str]:
        return 0 if self._is_correct(example, result) else result.probabilities.get(result.answer, 1.0), "confidence"

    def confusions(self, example: Question, result: Reply) -> list[tuple[str, str]]:
        true = result.answer if self._is_correct(example, result) else example.answers[0]
        return [] if example.choices else [(true, result.answer)]

    def display(self, example: Question, result: Reply) -> list[Block]:
        context: Block = Excerpt(example.context, "context")
        if example.kind == "text":
            context = Highlights(example.context, {each.index: each.weight for each in result.sentences}, "context")
        blocks = [context, Excerpt(example.question, "question"), LabelDiff(example.answers, result.answers, "answer")]
        shown = (*example.answers, *result.answers)
        others = [each for each in example.choices if each not in shown][:_MAX_SHOWN_CHOICES]
        return [*blocks, LabelDiff(others, others, "other choices")] if others else blocks

    def step_labels(self, tokenized: Tokenized, lengths: list[int]) -> dict[int, Iterable[str]]:
        """Label the report's sequences for one question: each sentence or choice by its words, the question first."""
        lines, media = distinct_lines(tokenized.sequences), self.features.preprocessor.media
        question = lines.index(tokenized.sequences[0].question)
        labels: dict[int, Iterable[str]] = {question: ()}
        if media is not None:
            labels[len(lengths) - 1] = media.step_labels(np.zeros(0), lengths[-1])
        return labels | {number: line.words for number, line in enumerate(lines)}


def _replace_audio_with_text(questions: Sequence[Question], transcriber: Any) -> list[Question]:
    """Replace each question's recording by its transcript. Each distinct recording is transcribed once."""
    recordings, numbers = distinct_media([each for each in questions if each.kind == "audio"])
    passages = [split_sentences(result.text) for result in transcriber.predict(recordings)]
    texts = map(passages.__getitem__, numbers)
    return [each._replace(context=next(texts), kind="text") if each.kind == "audio" else each for each in questions]


def _drop_unreadable_audio(data: Dataset[Question], preprocessor: Preprocessor) -> list[Question]:
    """Return the questions whose recordings can be read, and record the others as skipped in `data`."""
    if data.kind != "audio":
        return data.examples
    recordings, numbers = distinct_media(data.examples)
    broken: dict[int, str] = {}
    preprocessor.split_all(recordings, broken)
    if len(broken) == len(recordings):
        raise DataError(f"{data.name}: no recording can be read. For example, {broken[0]}")
    for number in filter(broken.__contains__, numbers):
        data.note_unreadable(broken[number])
        data.skipped[BROKEN] += 1
    return [each for each, number in zip(data.examples, numbers, strict=True) if number not in broken]


def _new_features(
    preprocessor: QuestionPreprocessor, questions: Sequence[TokenizedQuestion], options: FeatureOptions
) -> QuestionFeatures:
    frames = vectors = None
    if preprocessor.media is not None and (media := questions[0].context.media):
        frames = MediaFeatures.fit(preprocessor.media, media[0])
    if options.vectors:
        words = chain.from_iterable(line.words for line in distinct_lines(questions))
        vectors = read_vectors(options.vectors, options.encoding, keep=set(words))
    return QuestionFeatures(preprocessor, Vocabulary(), np.zeros(2, np.float32), [], frames, vectors)


def _new_answers(
    examples: Sequence[Question], questions: Sequence[TokenizedQuestion], features: QuestionFeatures
) -> list[str]:
    """List the answers to add to the answer vocabulary: the most frequent new ones that a context did not contain."""
    counts: Counter[Words] = Counter()
    spellings: dict[Words, str] = {}
    for example, question in zip(examples, questions, strict=True):
        answers = [] if example.choices else list(map(features.preprocessor.words, example.answers))
        if answers and not any(candidate.words in answers for candidate in question.candidates):
            counts[answers[0]] += answers[0] not in features.answer_ids
            spellings.setdefault(answers[0], example.answers[0])
    return [spellings[words] for words, _ in (+counts).most_common(_MAX_KNOWN_ANSWERS)]


def _correct_choices(example: Question) -> list[int]:
    return list(map(example.choices.index, example.answers))


def _candidate_logits(tokenized: Tokenized, outputs: Outputs) -> list[Array]:
    counts = [len(each.choices or each.context.spans) for each in tokenized.sequences]
    return np.split(outputs["scores"], np.cumsum(counts)[:-1])
