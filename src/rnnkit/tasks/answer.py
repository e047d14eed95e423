"""answer: a word, a phrase or some of the choices, for a question about a text, a recording or an image."""

from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain, compress, islice
from typing import Any, Self

import numpy as np

from rnnkit.data.examples import BROKEN, Dataset, FilePath, ReadOptions
from rnnkit.data.questions import Question, check_questions, question_inputs, read_questions, sentences_of
from rnnkit.data.vectors import read_vectors
from rnnkit.errors import DataError, OptionError
from rnnkit.features.base import Splitter
from rnnkit.features.batch import Array, Rows
from rnnkit.features.frames import FrameFeatures
from rnnkit.features.kinds import FRAMERS
from rnnkit.features.overlap import overlaps
from rnnkit.features.passages import Asked, QuestionSplitter, Words, distinct_media
from rnnkit.features.questions import QuestionFeatures, lines_of
from rnnkit.features.tokens import Tokenizer
from rnnkit.features.vocabulary import Vocabulary
from rnnkit.options import Options
from rnnkit.tasks import choices
from rnnkit.tasks.answer_defaults import answer_defaults
from rnnkit.tasks.base import Outputs, Scores, Split, Task, listed
from rnnkit.tasks.evidence import Evidence, evidence, reliance
from rnnkit.tasks.items import ranked, softmax
from rnnkit.tasks.metrics.bootstrap import confidence_interval

_MOST_KNOWN = 5000
_MOST_LISTED = 20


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

    def top(self, count: int) -> "Reply":
        """The same result with only the `count` highest probabilities."""
        return replace(self, probabilities=dict(islice(self.probabilities.items(), count)))


@dataclass
class Answer(Task[Question, Reply]):
    features: QuestionFeatures
    most_right: int
    """The most choices that were right in a training question; 0 if none had choices."""
    weights: Array | None = None
    """Of the linear model that judges choices beside the network."""
    share: float = 0.5
    """The network's, in the blend with that model."""

    name = "answer"
    headline = "accuracy"
    read = staticmethod(read_questions)

    @staticmethod
    def input_of(example: Question) -> Question:
        return example

    @staticmethod
    def stratum(example: Question) -> Hashable:
        return None if example.choices or example.kind == "text" else example.answers

    def check_inputs(self, batch: Iterable[Any]) -> list[Question]:
        return check_questions(batch, ReadOptions(kind=self.features.splitter.kind))

    def read_inputs(self, paths: Sequence[FilePath], options: ReadOptions) -> Iterator[list[Question]]:
        return question_inputs(paths, options)

    @classmethod
    def splitter(cls, data: Dataset[Question], inputs: Sequence[Question], given: dict[str, Any]) -> QuestionSplitter:
        if given.get("unit") == "subword":
            raise OptionError("answer takes words from the context, so --unit must be word or char")
        framer = None if data.kind == "text" else FRAMERS[data.kind].fit(distinct_media(inputs)[0])
        return QuestionSplitter(Tokenizer(given.get("unit", "word"), aligned=True), framer).extended(inputs)

    @staticmethod
    def defaults(split: Split, given: dict[str, Any]) -> dict[str, Any]:
        return answer_defaults(split, given)

    @classmethod
    def fit(cls, data: Dataset[Question], split: Split, options: Options, earlier: Self | None) -> Self:
        splitter = split.splitter
        assert isinstance(splitter, QuestionSplitter)
        features = earlier.features if earlier else _new_features(splitter, split.steps, options)
        features = replace(
            features.extended(split.steps, options.vocabulary),
            question_splitter=splitter,
            answers=features.answers + _new_answers(data.examples, split.steps, features),
        )
        chosen = [number for number, example in enumerate(data.examples) if example.choices]
        counts = [len(data.examples[number].answers) for number in chosen]
        if not (chosen or splitter.width or earlier) and len(features.answers) < 2:
            raise DataError(f"{data.name}: expected at least two different answers, found only {features.answers[0]!r}")
        task = cls(features, max([earlier.most_right if earlier else 0, *counts]), earlier.weights if earlier else None)
        if chosen and options.direct and splitter.framer is None:
            chosen = chosen[:: len(chosen) // choices.MOST_FITTED + 1]
            found = list(overlaps(features, [split.steps[number] for number in chosen]))
            task.weights = choices.fit_weights(found, Rows.of([_positions(data.examples[number]) for number in chosen]))
        return task

    def targets(self, examples: Sequence[Question], split: Split) -> dict[str, Rows]:
        return {"right": Rows.of(list(map(self._right, examples, split.steps)))}

    def _right(self, example: Question, asked: Asked) -> list[int]:
        """The columns of the right answers, where the known answers come first and then the candidates."""
        first, known = len(self.features.answers), self.features.known
        if example.choices:
            return [first + position for position in _positions(example)]
        found = {candidate.words: first + number for number, candidate in enumerate(asked.candidates)}
        wanted = dict.fromkeys(map(self.features.splitter.words, example.answers))
        return [
            found[words] if words in found else known[words] for words in wanted if words in found or words in known
        ]

    def tune(self, examples: Sequence[Question], split: Split, outputs: Outputs) -> None:
        self._judge(split.steps)
        if chosen := [number for number, asked in enumerate(split.steps) if asked.judged]:
            scores = _candidate_scores(split, outputs)
            network, linear = [scores[at] for at in chosen], [split.steps[at].judged[0] for at in chosen]
            self.share = choices.best_share(network, linear, Rows.of([_positions(examples[at]) for at in chosen]))

    def _judge(self, steps: Sequence[Asked]) -> None:
        """Once for each question, though validation asks after every epoch."""
        if self.weights is not None and (new := [each for each in steps if each.choices and not each.judged]):
            for asked, found in zip(new, overlaps(self.features, new), strict=True):
                asked.judged = found.measures @ self.weights, found.support

    def results(self, split: Split, outputs: Outputs) -> list[Reply]:
        self._judge(split.steps)
        results = []
        rows = zip(split.steps, _candidate_scores(split, outputs), reliance(split.steps, outputs["gates"]), strict=True)
        for number, (asked, scores, relied) in enumerate(rows):
            if asked.judged:
                scores = self.share * scores + (1 - self.share) * asked.judged[0]
                relied = self.share * relied + (1 - self.share) * asked.judged[1][scores.argmax()]
            probabilities = self._probabilities(asked, outputs["known"][number], scores)
            answers = [best := next(iter(probabilities), "")]
            if asked.choices and "counts" in outputs:
                answers = choices.picked(probabilities, outputs["counts"][number])
            results.append(Reply(best, answers, probabilities, evidence(asked, relied)))
        return results

    def _probabilities(self, asked: Asked, known: Array, scores: Array) -> dict[str, float]:
        names, candidates = self.features.answers, asked.candidates
        if asked.choices:
            return ranked([choice.text for choice in asked.choices], softmax(scores[None]))[0]
        if asked.question.text and not names and not self.features.splitter.width:
            raise DataError(f"this model picks among choices, but none were given for {asked.question.text!r}")
        numbers = [self.features.known.get(candidate.words, -1) for candidate in candidates]
        others = np.delete(np.arange(len(names)), [number for number in numbers if number >= 0])
        if not len(scores := np.concatenate([scores, known[others]])):
            return {}
        numbers += others.tolist()
        shares = softmax(scores[None])[0]
        best = np.argsort(-shares, kind="stable")[:_MOST_LISTED].tolist()
        return {candidates[at].text if numbers[at] < 0 else names[numbers[at]]: float(shares[at]) for at in best}

    def scores(self, examples: Sequence[Question], results: Sequence[Reply], interval: bool = True) -> Scores:
        words = self.features.splitter.words
        right = np.array(
            [
                set(result.answers) == set(example.answers)
                if example.choices
                else words(result.answer) in map(words, example.answers)
                for example, result in zip(examples, results, strict=True)
            ]
        )
        scores: Scores = {"accuracy": float(right.mean())}
        single = np.array([not example.choices or len(example.answers) == 1 for example in examples])
        if single.any() and not single.all():
            scores["single_answer_accuracy"] = float(right[single].mean())
        spread = confidence_interval("accuracy", [right], lambda mean: mean) if interval else None
        return scores | {"items": len(right), "interval": spread}

    def unseen(self, examples: Sequence[Question]) -> list[str]:
        """The answers that are neither known nor short enough runs of words in their contexts."""
        known, splitter = self.features.known, self.features.splitter
        asked = [each for each in examples if each.kind == splitter.kind and not each.choices]
        asked = [each for each in asked if known.keys().isdisjoint(map(splitter.words, each.answers))]
        if splitter.kind == "text":
            asked = list(compress(asked, self.targets(asked, self.split(asked))["right"].lengths == 0))
        return sorted({each.answers[0] for each in asked})

    def describe(self) -> dict[str, Any]:
        features = self.features
        sources = {
            "choices": self.most_right and f"up to {self.most_right} right",
            "answers from the context": features.splitter.width and f"up to {features.splitter.width} token(s)",
            "other answers": features.answers and listed(features.answers),
        }
        return {name: value for name, value in sources.items() if value}


def transcribed(questions: Sequence[Question], transcribe: Callable[[list[Any]], list[str]]) -> list[Question]:
    """The questions with each recording replaced by its transcript. A recording is transcribed once."""
    recordings, numbers = distinct_media([each for each in questions if each.kind == "audio"])
    passages = list(map(sentences_of, transcribe(recordings))) if recordings else []
    own = map(passages.__getitem__, numbers)
    return [each._replace(context=next(own), kind="text") if each.kind == "audio" else each for each in questions]


def audible(data: Dataset[Question], splitter: Splitter) -> list[Question]:
    """The questions whose recordings can be read. The others are named and counted in `data`."""
    if data.kind != "audio":
        return data.examples
    recordings, numbers = distinct_media(data.examples)
    broken: dict[int, str] = {}
    splitter.split_all(recordings, broken)
    if len(broken) == len(recordings):
        raise DataError(f"{data.name}: no recording can be read. For example, {broken[0]}")
    for number in filter(broken.__contains__, numbers):
        data.name_broken(broken[number])
        data.skipped[BROKEN] += 1
    return [each for each, number in zip(data.examples, numbers, strict=True) if number not in broken]


def _new_features(splitter: QuestionSplitter, steps: Sequence[Asked], options: Options) -> QuestionFeatures:
    frames = vectors = None
    if splitter.framer is not None and (media := steps[0].context.media):
        frames = FrameFeatures.fit(splitter.framer, media[0])
    if options.vectors:
        words = chain.from_iterable(line.words for line in lines_of(steps))
        vectors = read_vectors(options.vectors, options.encoding, keep=set(words))
    return QuestionFeatures(splitter, Vocabulary(), np.zeros(1, np.float32), [], frames, vectors)


def _new_answers(examples: Sequence[Question], steps: Sequence[Asked], features: QuestionFeatures) -> list[str]:
    """The commonest of those that could not be taken from their contexts. What always can be is never memorised."""
    counts: Counter[Words] = Counter()
    spellings: dict[Words, str] = {}
    for example, asked in zip(examples, steps, strict=True):
        wanted = [] if example.choices else list(map(features.splitter.words, example.answers))
        if wanted and not any(candidate.words in wanted for candidate in asked.candidates):
            counts[wanted[0]] += wanted[0] not in features.known
            spellings.setdefault(wanted[0], example.answers[0])
    return [spellings[words] for words, _ in (+counts).most_common(_MOST_KNOWN)]


def _positions(example: Question) -> list[int]:
    return list(map(example.choices.index, example.answers))


def _candidate_scores(split: Split, outputs: Outputs) -> list[Array]:
    counts = [len(each.choices or each.context.phrases) for each in split.steps]
    return np.split(outputs["scores"], np.cumsum(counts)[:-1])
