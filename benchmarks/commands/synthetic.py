"""Seeded synthetic files for each task. Words follow Zipf's law, so a larger file has a larger vocabulary."""

import json
import wave
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.random import Generator

from rnnkit.tasks.music.midi import midi_bytes
from rnnkit.tasks.music.notes import TEMPO, as_notes

_SYLLABLES = [consonant + vowel for consonant in "bdfgklmnprstvz" for vowel in "aeiou"]
_EXPONENT = 1.3
_WORDS_A_LINE = 9
_RATE = 8000
_LETTER_SAMPLES = 640


@cache
def _word(rank: int) -> str:
    """Rarer words are longer."""
    rest, last = divmod(rank, len(_SYLLABLES))
    return (_word(rest) if rest else "") + _SYLLABLES[last]


def _ranks(random: Generator, count: int, length: int) -> Iterator[list[int]]:
    """Sentences of about `length` words, each word as its rank in frequency."""
    ends = np.cumsum(1 + random.poisson(length - 1, count)).tolist()
    ranks = (random.zipf(_EXPONENT, ends[-1]) % 10**7).tolist()
    return (ranks[start:end] for start, end in pairwise([0, *ends]))


def _text(ranks: Iterable[int]) -> str:
    return " ".join(map(_word, ranks))


def _lines(random: Generator, count: int, _: Path) -> Iterator[str]:
    return map(_text, _ranks(random, count, _WORDS_A_LINE))


def _tagged(random: Generator, count: int, _: Path) -> Iterator[str]:
    for ranks in _ranks(random, count, _WORDS_A_LINE):
        yield "".join(f"{_word(rank)}\t{f'B-kind{rank % 7}' if rank % 5 == 4 else 'O'}\n" for rank in ranks)


def _labelled(random: Generator, count: int, _: Path) -> Iterator[str]:
    yield "text\tlabel"
    yield from (f"{_text(ranks)}\tclass{ranks[0] % 8}" for ranks in _ranks(random, count, _WORDS_A_LINE))


def _scored(random: Generator, count: int, _: Path) -> Iterator[str]:
    yield "text,label"
    yield from (f"{_text(ranks)},{ranks.count(1) / len(ranks):.3f}" for ranks in _ranks(random, count, _WORDS_A_LINE))


def _documents(random: Generator, count: int, _: Path) -> Iterator[str]:
    for ranks in _ranks(random, count, 100):
        keywords = [_text(pair) for pair in pairwise(ranks) if pair[0] % 20 == 9] or [_word(ranks[0])]
        yield json.dumps({"text": _text(ranks), "keywords": keywords})


def _pairs(random: Generator, count: int, _: Path) -> Iterator[str]:
    yield "source\ttarget"
    for ranks in _ranks(random, count, _WORDS_A_LINE):
        yield f"{_text(ranks)}\t{_text(rank + 1 for rank in ranks)}"


def _questions(random: Generator, count: int, _: Path) -> Iterator[str]:
    facts = _ranks(random, 5 * count, 6)
    for story in zip(*[facts] * 5, strict=True):
        asked = story[random.integers(5)]
        context = " ".join(f"{_text(fact)}." for fact in story)
        yield json.dumps({"context": context, "question": f"{_text(asked[:2])}?", "answer": _word(asked[-1])})


@cache
def _tone(letter: str) -> bytes:
    time = np.arange(_LETTER_SAMPLES)
    hertz = 3600 if letter == " " else 200 + 120 * (ord(letter) - ord("a"))
    fade = np.sin(np.pi * time / _LETTER_SAMPLES) ** 2
    return (9000 * fade * np.sin(2 * np.pi * hertz * time / _RATE)).astype("<i2").tobytes()


def _recordings(random: Generator, count: int, folder: Path) -> Iterator[str]:
    """Each letter is a tone of its own."""
    folder.mkdir(exist_ok=True)
    yield "audio\ttext"
    for number, text in enumerate(map(_text, _ranks(random, count, 3))):
        with wave.open(str(folder / f"{number}.wav"), "wb") as file:
            file.setparams((1, 2, _RATE, 0, "NONE", ""))
            file.writeframes(b"".join(map(_tone, text)))
        yield f"{folder.name}/{number}.wav\t{text}"


def _sales(random: Generator, count: int, _: Path) -> Iterator[str]:
    """Series of 100 days with a weekly season."""
    days = np.arange("2024-01-01", 100, dtype="datetime64[D]").tolist()
    yield "unique_id,ds,y"
    for number in range(count):
        values = random.poisson(random.uniform(5, 500) * np.resize(random.uniform(0.5, 1.5, 7), len(days)))
        yield from (f"s{number},{day},{value}" for day, value in zip(days, values.tolist(), strict=True))


def _write_tunes(random: Generator, count: int, folder: Path) -> None:
    """Random walks of 200 notes, a MIDI file each."""
    folder.mkdir(exist_ok=True)
    for number in range(count):
        durations = random.choice([0.25, 0.5, 1.0, 2.0], 200, p=[0.3, 0.45, 0.2, 0.05])
        pitches = 48 + np.abs(np.cumsum(random.integers(-4, 5, 200)) % 72 - 36)
        columns = np.cumsum(durations) - durations, durations, pitches, random.integers(50, 110, 200), np.zeros(200)
        (folder / f"{number}.mid").write_bytes(midi_bytes(as_notes(np.column_stack(columns)), TEMPO))


class Workload(NamedTuple):
    lines: Callable[[Generator, int, Path], Iterable[str]] | None
    """Given a folder for media. None for music, whose data is a folder."""
    suffix: str
    usual: int
    """Training items at the usual size."""
    design: dict[str, Any]
    """The defaults widen a network and its batches as the data grows. These options keep both the same."""

    def write(self, folder: Path, name: str, count: int, seed: int) -> Path:
        """The file or folder of `count` items, written unless it is there."""
        stem = folder / f"{name}-{count}-{seed}"
        path, random = stem.with_suffix(self.suffix), np.random.default_rng([seed, count])
        if not path.exists():
            if self.lines is None:
                _write_tunes(random, count, path)
            else:
                path.write_text("".join(f"{line}\n" for line in self.lines(random, count, stem)))
        return path


_NARROW = {"hidden": 32, "embedding": 32, "layers": 1, "batch_tokens": 1024, "precision": "float32"}
_WORDS = _NARROW | {"unit": "word"}
_DECODED = _NARROW | {"unit": "subword", "vocabulary": 1000, "decoder_layers": 1}

WORKLOADS = {
    "tag": Workload(_tagged, ".conll", 10_000, _WORDS),
    "classify": Workload(_labelled, ".tsv", 10_000, _WORDS),
    "regress": Workload(_scored, ".csv", 10_000, _WORDS),
    "forecast": Workload(_sales, ".csv", 1_000, _NARROW | {"horizon": 7}),
    "keywords": Workload(_documents, ".jsonl", 1_000, _WORDS),
    "lm": Workload(_lines, ".txt", 10_000, _WORDS | {"vocabulary": 5000, "tied": True}),
    "translate": Workload(_pairs, ".tsv", 4_000, _DECODED | {"target_unit": "subword"}),
    "embed": Workload(_lines, ".txt", 4_000, _DECODED | {"vector_size": 64}),
    "answer": Workload(_questions, ".jsonl", 1_000, _NARROW),
    "transcribe": Workload(_recordings, ".tsv", 700, _NARROW | {"batch_tokens": 4096}),
    "music": Workload(None, "", 150, _NARROW),
}
