"""The benchmark's data sets: where each lies in the data folder, and how a tool's answers are scored."""

import json
import random
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rnnkit.io import readers
from rnnkit.io.schemes import Scheme
from rnnkit.tasks import metrics

Predict = Callable[[list[Any]], list[Any]]
"""A trained tool: texts or token lists in; tags, labels, numbers, keyphrases or log probabilities out."""


@dataclass(frozen=True)
class Set:
    """A task on the files `FOLDER/{train,valid,test}SUFFIX`, any of which may be gzipped."""

    task: str
    folder: str
    suffix: str
    metric: str
    peers: tuple[str, ...]
    ours: tuple[str, ...] = ("rnnkit", "rnnkit,layers=0")  # as `tools.find_tool` reads them
    spaced: bool = True  # whether spaces separate its words
    options: dict[str, Any] = field(default_factory=dict)  # for rnnkit: only what the file cannot tell


_TAGGERS, _CLASSIFIERS = ("crfsuite", "pytorch"), ("svm", "fasttext", "pytorch")
_WITH_VECTORS = (*Set.ours, "rnnkit,vectors=sentence-transformers/all-MiniLM-L6-v2")
_CHARACTERS, _WORDS = {"stream": True, "unit": "char"}, {"stream": True, "unit": "word"}
SETS = {
    "snips-slots": Set("tag", "snips", ".conll", "f1", _TAGGERS),
    "atis-slots": Set("tag", "atis", ".conll", "f1", _TAGGERS),
    "resume-zh": Set("tag", "resume-zh", ".bmes", "f1", _TAGGERS, spaced=False),
    "wikigold": Set("tag", "wikigold", ".conll", "f1", _TAGGERS, _WITH_VECTORS),
    "sst2": Set("classify", "sst2", ".tsv", "accuracy", _CLASSIFIERS, _WITH_VECTORS),
    "waimai-10k": Set("classify", "waimai-10k", ".csv", "accuracy", _CLASSIFIERS, spaced=False),
    "snips-intents": Set("classify", "snips", ".tsv", "accuracy", _CLASSIFIERS),
    "atis-intents": Set("classify", "atis", ".tsv", "accuracy", _CLASSIFIERS),
    "word-order": Set("regress", "word-order", ".jsonl", "rmse", ("ridge",)),
    "inspec": Set("keywords", "inspec", ".jsonl", "f1", ("pytorch",)),
    "tinyshakespeare": Set(
        "lm", "tinyshakespeare", ".txt", "bits_per_token", ("pytorch",), ("rnnkit,minutes=1",), options=_CHARACTERS
    ),
    "ptb": Set("lm", "ptb", ".txt", "perplexity", (), ("rnnkit,minutes=20",), options=_WORDS),
}


@dataclass(frozen=True)
class Data:
    """A set's files in a folder."""

    set: Set
    root: Path

    def path(self, part: str) -> Path:
        plain = self.root / self.set.folder / f"{part}{self.set.suffix}"
        return plain if plain.exists() else plain.with_name(plain.name + ".gz")

    def read(self, part: str) -> tuple[list[Any], list[Any]]:
        """The inputs and the targets of `train`, `valid` or `test`."""
        path = self.path(part)
        if self.set.task == "lm":
            return readers.read_stream(path).examples, []
        if self.set.task == "classify":
            labelled = readers.read_labelled(path).examples
            return [example.input for example in labelled], [example.labels[0] for example in labelled]
        read = {"tag": readers.read_tagged, "regress": readers.read_scored, "keywords": readers.read_keyworded}
        examples = read[self.set.task](path).examples
        inputs, targets = [example[0] for example in examples], [example[1] for example in examples]
        if self.set.task == "tag" and (scheme := Scheme.detect(targets)).name in ("IO", "IOB1"):
            targets = [Scheme("BIO").tags(scheme.spans(tags), len(tags)) for tags in targets]  # the peers learn better
        return inputs, targets

    def tokens(self, text: str | list[str]) -> list[str]:
        """How the peers split raw text: at spaces, or into characters."""
        if not isinstance(text, str):
            return text
        return text.split() if self.set.spaced else list("".join(text.split()))

    def raw_texts(self, part: str) -> list[str]:
        joint = " " if self.set.spaced else ""
        return [text if isinstance(text, str) else joint.join(text) for text in self.read(part)[0]]

    def score(self, predict: Predict, part: str) -> dict[str, Any]:
        """Every tool is scored here, by the same code, on the same items."""
        inputs, gold = self.read(part)
        predicted = predict(inputs)
        match self.set.task:
            case "tag":
                return metrics.tag_scores(gold, predicted, Scheme.detect(gold))
            case "classify":
                return metrics.class_scores(gold, predicted)
            case "regress":
                return metrics.regression_scores(gold, predicted)
            case "keywords":
                return metrics.keyword_scores(gold, predicted)
        by_word = self.set.options["unit"] == "word"
        counts = [len(text.split()) + text.count("\n") if by_word else len(text) for text in inputs]
        return metrics.language_scores(predicted, counts)


def write_word_order(folder: Path) -> None:
    """Write a synthetic set of reviews whose score depends on the order of their words.

    A review is two or three clauses. `not` turns the next opinion round, however many fillers lie between; `very`
    doubles it; `but` halves all that came before. Noise with a standard deviation of 0.1 is added.
    """
    opinions = {"superb": 2, "good": 1, "fine": 0.5, "plain": -0.5, "poor": -1, "awful": -2}
    subjects = ["plot", "cast", "music", "ending", "script", "pace"]
    fillers = ["really", "quite", "honestly", "that", "so", "always"]
    rng = random.Random(0)

    def review() -> dict[str, Any]:
        words, score = [], 0.0
        for _ in range(rng.randint(2, 3)):
            if words:
                words.append(rng.choice(["and", "but"]))
                score *= 0.5 if words[-1] == "but" else 1
            negated, strong, opinion = rng.random() < 0.4, rng.random() < 0.3, rng.choice(list(opinions))
            words += ["the", rng.choice(subjects), "was", *["not"] * negated]
            words += [*rng.sample(fillers, rng.randint(0, 3)), *["very"] * strong, opinion]
            score += opinions[opinion] * (-1 if negated else 1) * (2 if strong else 1)
        return {"text": " ".join(words), "label": round(score + rng.gauss(0, 0.1), 3)}

    folder.mkdir(parents=True, exist_ok=True)
    for part, count in (("train", 5000), ("valid", 500), ("test", 1000)):
        (folder / f"{part}.jsonl").write_text("".join(json.dumps(review()) + "\n" for _ in range(count)))
