"""Choices of design, tried through `rnnkit.train`: reading in both directions, and depth."""

import random
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import rnnkit
from benchmarks.experiments.output import each, table

_OPENINGS = ("he said ,", "she wrote that", "we heard that", "the paper says", "everyone knows", "they think")
_SURNAMES = ("Roosevelt", "Kennedy", "Wilson", "Riley")
_TOYS = ("bears", "toys", "dolls", "costumes")
_ENDINGS = ("can be seen here", "arrived on Monday", "made the news", "will be missed", "pleased the children")


def _teddy_sentences() -> list[tuple[list[str], list[str]]]:
    """Every opening, "Teddy", a surname or a toy, and an ending, shuffled. Nothing before "Teddy" tells which."""
    sentences = []
    for opening in map(str.split, _OPENINGS):
        for ending in map(str.split, _ENDINGS):
            for word in _SURNAMES + _TOYS:
                name = ["B-PER", "I-PER"] if word in _SURNAMES else ["O", "O"]
                sentences.append(
                    ([*opening, "Teddy", word, *ending], ["O"] * len(opening) + name + ["O"] * len(ending))
                )
    random.Random(0).shuffle(sentences)
    return sentences


def _teddy_accuracy(bidirectional: bool, spans: bool, seed: int) -> float:
    """The share of test sentences in which "Teddy" gets the right tag.

    With `spans` the tags are BIO, and the CRF can reason back from the surname. Without, only "Teddy" is tagged.
    """
    sentences = _teddy_sentences()
    if not spans:
        sentences = [(words, [tag if tag == "B-PER" else "O" for tag in tags]) for words, tags in sentences]
    train, test = sentences[:160], sentences[160:]
    model = rnnkit.train("tag", train, bidirectional=bidirectional, hidden=32, seed=seed, quiet=True)
    results = model.predict([words for words, _ in test])
    places = [words.index("Teddy") for words, _ in test]
    hits = [result.tags[at] == tags[at] for result, (_, tags), at in zip(results, test, places, strict=True)]
    return sum(hits) / len(hits)


def teddy(seeds: int, pictures: Path | None) -> None:
    rows = (
        [spans, both, each((_teddy_accuracy(both, spans, seed) for seed in range(seeds)), ".0%")]
        for spans in (False, True)
        for both in (False, True)
    )
    table(["spans", "bidirectional", 'right at "Teddy"'], rows)


def depth(seeds: int, pictures: Path | None) -> None:
    """A character model of the reference manual that comes with Python, a line an item."""
    lines = sorted({" ".join(line.split()) for text in topics.values() for line in text.splitlines()} - {""})
    random.Random(0).shuffle(lines)
    train, valid, test = lines[:3000], lines[3000:3300], lines[3300:4300]
    print(f"{sum(map(len, train)):,} characters of training text.\n")

    def rows() -> Iterator[list[object]]:
        for layers in (1, 3):
            for deep_output in (0, 1):
                design = {"layers": layers, "deep_output": deep_output, "hidden": 64, "dropout": 0.0, "epochs": 4}
                models = [
                    rnnkit.train("lm", train, valid=valid, unit="char", seed=seed, quiet=True, **design)
                    for seed in range(seeds)
                ]
                size = sum(weight.numel() for weight in models[0].network.parameters())
                bits = (model.evaluate(test)["bits_per_token"] for model in models)
                yield [layers, deep_output, f"{size:,}", each(bits, ".3f")]

    table(["recurrent layers", "deep output layers", "weights", "test bits a character"], rows())
