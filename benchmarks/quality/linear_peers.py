"""CRFsuite, fastText, and scikit-learn's SVM and ridge regression on TF-IDF.

Each `train_*` saves a model and returns its seconds. Where settings are chosen on the validation set, only the chosen
fit is counted.
"""

import pickle
import re
import time
from itertools import product
from pathlib import Path
from typing import Any

import fasttext
import pycrfsuite
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline, make_union
from sklearn.svm import LinearSVC

from benchmarks.quality.sets import Data, Predict

_SHAPES = str.maketrans(
    "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789", "X" * 26 + "x" * 26 + "d" * 10
)
# With under ten threads fastText leaves part of its table uninitialised, and training can end in NaN.
_FASTTEXT = {"dim": 50, "bucket": 200_000, "thread": 10, "verbose": 0}
_REPEATS = re.compile(r"(.)\1+")


def _crf_features(tokens: list[str]) -> list[list[str]]:
    """The word, its affixes and shape, and the words and shapes in a window of two."""
    words = ["<s>", "<s>", *(token.lower() for token in tokens), "</s>", "</s>"]
    shapes = ["", "", *(_REPEATS.sub(r"\1", token.translate(_SHAPES)) for token in tokens), "", ""]
    return [
        [
            *("bias", f"w={word}", f"p1={word[:1]}", f"p2={word[:2]}", f"p3={word[:3]}", f"p4={word[:4]}"),
            *(f"s1={word[-1:]}", f"s2={word[-2:]}", f"s3={word[-3:]}", f"s4={word[-4:]}", f"x={shapes[at]}"),
            *(f"x-2={shapes[at - 2]}", f"x-1={shapes[at - 1]}", f"x+1={shapes[at + 1]}", f"x+2={shapes[at + 2]}"),
            *(f"w-2={words[at - 2]}", f"w-1={words[at - 1]}", f"w+1={words[at + 1]}", f"w+2={words[at + 2]}"),
            *(f"w-1,w={words[at - 1]} {word}", f"w,w+1={word} {words[at + 1]}"),
        ]
        for at, word in enumerate(words[2:-2], 2)
    ]


def train_crfsuite(data: Data, seed: int, path: Path) -> float:
    sentences, tags = data.read("train")
    start = time.perf_counter()
    trainer = pycrfsuite.Trainer(verbose=False)
    trainer.set_params({"c1": 0.02, "c2": 0.1, "max_iterations": 80, "feature.possible_transitions": True})
    for tokens, gold in zip(sentences, tags, strict=True):
        trainer.append(_crf_features(tokens), gold)
    trainer.train(str(path))
    return time.perf_counter() - start


def load_crfsuite(data: Data, path: Path) -> Predict:
    tagger = pycrfsuite.Tagger()
    tagger.open(str(path))
    return lambda texts: [tagger.tag(_crf_features(data.tokens(text))) for text in texts]


def train_fasttext(data: Data, seed: int, path: Path) -> float:
    lines = path.with_suffix(".txt")
    pairs = zip(*data.read("train"), strict=True)
    lines.write_text("".join(f"__label__{label} {' '.join(data.tokens(text))}\n" for text, label in pairs), "utf-8")
    best, seconds = -1.0, 0.0
    subwords = [{}, {"minn": 3, "maxn": 5}] if data.set.spaced else [{}]
    for (epochs, rate), ngrams, letters in product(((5, 0.5), (10, 0.2), (25, 0.5), (50, 1.0)), (1, 2), subwords):
        settings = {"epoch": epochs, "lr": rate, "wordNgrams": ngrams, "seed": seed, **letters, **_FASTTEXT}
        start = time.perf_counter()
        model = fasttext.train_supervised(str(lines), **settings)
        elapsed = time.perf_counter() - start
        if (accuracy := data.score(_fasttext_predict(data, model), "valid")["accuracy"]) > best:
            best, seconds = accuracy, elapsed
            model.save_model(str(path))
    return seconds


def load_fasttext(data: Data, path: Path) -> Predict:
    return _fasttext_predict(data, fasttext.load_model(str(path)))


def _fasttext_predict(data: Data, model: Any) -> Predict:
    def predict(texts: list[str]) -> list[str]:
        labels, _ = model.predict([" ".join(data.tokens(text)) for text in texts])
        return [best.removeprefix("__label__") for (best,) in labels]

    return predict


def train_svm(data: Data, seed: int, path: Path) -> float:
    """Word 1- and 2-grams and letter 2- to 5-grams; for unspaced text, character 1- to 3-grams."""
    words = TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\S+", sublinear_tf=True)
    letters = TfidfVectorizer(ngram_range=(2, 5), analyzer="char_wb", sublinear_tf=True)
    characters = TfidfVectorizer(ngram_range=(1, 3), analyzer="char", sublinear_tf=True)
    features = make_union(words, letters) if data.set.spaced else characters
    return _fit_best(data, features, [LinearSVC(C=cost, random_state=seed) for cost in (0.1, 0.3, 1, 3)], path)


def train_ridge(data: Data, seed: int, path: Path) -> float:
    """Word 1- to 3-grams, so that it sees near word order."""
    features = TfidfVectorizer(ngram_range=(1, 3), token_pattern=r"\S+", norm=None)
    return _fit_best(data, features, [Ridge(alpha=alpha) for alpha in (10, 100, 300, 1000)], path)


def load_scikit(data: Data, path: Path) -> Predict:
    pipeline = pickle.loads(path.read_bytes())  # written by `_fit_best`
    return lambda texts: pipeline.predict(texts).tolist()


def _fit_best(data: Data, features: Any, candidates: list[Any], path: Path) -> float:
    (texts, targets), (valid_texts, valid_targets) = data.read("train"), data.read("valid")
    start = time.perf_counter()
    matrix = features.fit_transform(texts)
    feature_seconds = time.perf_counter() - start
    valid_matrix = features.transform(valid_texts)
    fits = []
    for candidate in candidates:
        start = time.perf_counter()
        candidate.fit(matrix, targets)
        fits.append((time.perf_counter() - start, candidate))
    seconds, best = max(fits, key=lambda fit: fit[1].score(valid_matrix, valid_targets))
    path.write_bytes(pickle.dumps(make_pipeline(features, best)))
    return feature_seconds + seconds
