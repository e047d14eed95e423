"""translate and embed."""

import random
import statistics
import time
from collections import Counter
from functools import partial
from pathlib import Path

import numpy as np

import rnnkit
from benchmarks.studies import recordings
from benchmarks.studies.plain_decoder import PlainDecoder
from benchmarks.studies.run import Run
from rnnkit.io.readers import read_labelled
from rnnkit.tasks.translate.reader import read_pairs


def _file(run: Run, folder: str, part: str) -> Path:
    return next((run.data / folder).glob(f"{part}.tsv*"))


def _figures(model, valid, test, metrics) -> dict:
    scores = {"valid": model.evaluate(valid), "test": model.evaluate(test), "test greedy": model.evaluate(test, beam=1)}
    figures = {f"{part} {metric}": scores[part][metric] for part in scores for metric in metrics}
    return figures | {"epochs": len(model.history.epochs), "design": model.options.architecture()}


def multi30k(run: Run) -> dict:
    train, valid, test = (_file(run, "multi30k", part) for part in ("train", "valid", "test"))
    model = run.train("translate", train, valid=valid)
    model.save(run.work / "multi30k.rnn")
    return _figures(model, valid, test, ["bleu", "chrf"])


def cmudict(run: Run) -> dict:
    """Word error is 1 - exact_match: any of a word's pronunciations is right."""
    train, valid, test = (_file(run, "cmudict", part) for part in ("train", "valid", "test"))
    return _figures(run.train("translate", train, valid=valid), valid, test, ["exact_match"])


def few_words(run: Run) -> dict:
    """3,000 words of cmudict, of which the trainer holds out its own slice."""
    train, valid, test = (_file(run, "cmudict", part) for part in ("train", "valid", "test"))
    model = run.train("translate", random.Random(run.seed).sample(read_pairs(train).examples, 3000))
    curve = [round(epoch.score, 3) for epoch in model.history.epochs]
    return _figures(model, valid, test, ["exact_match"]) | {"curve": curve[len(curve) // 10 :: len(curve) // 10 or 1]}


def beam_speed(run: Run) -> dict:
    """Text to text with the model that `multi30k` saved, beside the same weights in plain PyTorch."""
    model = rnnkit.load(run.work / "multi30k.rnn")
    texts = [pair.source for pair in read_pairs(_file(run, "multi30k", "test")).examples]
    plain = PlainDecoder(model)
    contenders = {f"pytorch, batches of {size}": partial(plain, texts, size) for size in (32, 128, 512)}
    contenders["pytorch under autocast"] = partial(plain, texts, 128, bfloat16=True)
    contenders["rnnkit"] = lambda: [result.text for result in model.predict(texts)]
    outputs, rates = {}, {name: [] for name in contenders}
    for _ in range(3):
        for name, translate in contenders.items():
            start = time.perf_counter()
            outputs[name] = translate()
            rates[name].append(len(texts) / (time.perf_counter() - start))
    medians = {name: statistics.median(values) for name, values in rates.items()}
    best = max((name for name in medians if "batches" in name), key=medians.get)
    same = np.mean([ours == theirs for ours, theirs in zip(outputs["rnnkit"], outputs[best], strict=True)])
    return medians | {
        "ratio": medians["rnnkit"] / medians[best],
        "ratio to autocast": medians["rnnkit"] / medians["pytorch under autocast"],
        "same text": same,
    }


def spoken_digits(run: Run) -> dict:
    """From strings of spoken English digits straight to Chinese numerals."""
    folder = recordings.digit_strings(run)
    train, valid, test = (folder / f"translate-{part}.tsv" for part in ("train", "valid", "test"))
    return _figures(run.train("translate", train, valid=valid), valid, test, ["exact_match"])


def _same_label(neighbours, labels, known) -> float:
    return float(np.mean([label == known[index] for label, index in zip(labels, neighbours, strict=True)]))


def embed_snips(run: Run) -> dict:
    from sklearn.feature_extraction.text import TfidfVectorizer

    parts = {part: read_labelled(_file(run, "snips", part)).examples for part in ("train", "valid", "test")}
    texts = {part: [example[0] for example in examples] for part, examples in parts.items()}
    labels = {part: [example.labels for example in examples] for part, examples in parts.items()}
    model = run.train("embed", texts["train"], valid=texts["valid"])
    tfidf = TfidfVectorizer(sublinear_tf=True).fit(texts["train"])
    figures = {}
    for part in ("valid", "test"):
        results = model.predict(texts[part], reconstruct=True)
        words = [
            (text.split(), result.reconstruction.split()) for text, result in zip(texts[part], results, strict=True)
        ]
        in_place = Counter(
            index < len(back) and back[index] == word for own, back in words for index, word in enumerate(own)
        )
        ours = [near[0].index for near in model.nearest(texts[part], texts["train"], 1)]
        theirs = (tfidf.transform(texts[part]) @ tfidf.transform(texts["train"]).T).toarray().argmax(1)
        figures |= {
            f"{part} reconstruction": model.evaluate(texts[part])["reconstruction"],
            f"{part} words in place": in_place[True] / in_place.total(),
            f"{part} same intent": _same_label(ours, labels[part], labels["train"]),
            f"{part} same intent, tf-idf": _same_label(theirs, labels[part], labels["train"]),
        }
    return figures


def embed_fsdd(run: Run) -> dict:
    """A tenth of the training recordings, which the model does not learn from, serve as validation queries."""
    folder = recordings.fsdd(run)
    known, test = (read_labelled(folder / f"{part}.tsv").examples for part in ("train", "test"))
    random.Random(0).shuffle(known)
    valid, known = known[: len(known) // 10], known[len(known) // 10 :]
    corpus, labels = [example[0] for example in known], [example.labels for example in known]
    model = run.train("embed", corpus, valid=[example[0] for example in valid])
    figures = {}
    for part, examples in ("valid", valid), ("test", test):
        queries = [example[0] for example in examples]
        near = [each[0].index for each in model.nearest(queries, corpus, 1)]
        figures[f"{part} same digit"] = _same_label(near, [example.labels for example in examples], labels)
        figures[f"{part} reconstruction"] = model.evaluate(queries)["reconstruction"]
    return figures
