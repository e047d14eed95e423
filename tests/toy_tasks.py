"""Tiny synthetic data for every task and kind of input, options that train on it in a moment, and users' cells."""

from typing import Any, NamedTuple

import numpy as np
import torch
from toy_speech import say, utterances

import rnnkit
from rnnkit.data.demo import travel_sentences

SENTENCES = travel_sentences(60)
TEXTS = [" ".join(example.tokens) for example in SENTENCES]
DATA = {
    "tag": SENTENCES,
    "classify": [(text, str("leave" in text)) for text in TEXTS],
    "regress": [(text, len(text)) for text in TEXTS],
    "keywords": [(text, text.split()[1:2]) for text in TEXTS],
    "lm": TEXTS,
}
"""The tasks that read one text and write none. `TOYS` has all."""
SMALL = {"hidden": 9, "embedding": 7, "epochs": 3, "quiet": True, "threads": 1}


class Leaky(rnnkit.Cell):
    def __init__(self, input_size, hidden_size):
        super().__init__(state_sizes=(hidden_size,))
        self.input = torch.nn.Linear(input_size, hidden_size)
        self.hidden = torch.nn.Linear(hidden_size, hidden_size, bias=False)

    def forward(self, x, h):
        return 0.5 * h + 0.5 * torch.tanh(self.input(x) + self.hidden(h))


class FastWeights(rnnkit.Cell):
    """Its state is a matrix, and its output has a size of its own."""

    def __init__(self, input_size, hidden_size):
        super().__init__(state_sizes=[(3, hidden_size + 1)], output_size=hidden_size + 1)
        self.input = torch.nn.Linear(input_size, hidden_size + 7)

    def forward(self, x, memory):
        query, key, value = self.input(x).tanh().split([3, 3, memory.shape[2]], 1)
        memory = 0.5 * memory + key[:, :, None] * value[:, None]
        return value + (query[:, None] @ memory)[:, 0], memory


def series(length):
    """Three channels of noise, with a few values missing."""
    random = np.random.default_rng(length)
    values = random.normal(size=(length, 3))
    return np.where(random.random(values.shape) < 0.05, np.nan, values)


def audio(length):
    """About `length` frames of noise, and their rate."""
    return np.random.default_rng(length).normal(0, 0.1, 80 * length + 1).astype(np.float32), 8000


def video(length):
    return np.random.default_rng(length).integers(256, size=(length, 32, 32, 3), dtype=np.uint8)


def image(seed):
    return video(1 + seed)[0]


def labelled(kind, make, length):
    return [{kind: make(length + number), "label": "ab"[number % 2]} for number in range(6)]


def notes(count):
    pitches = np.random.default_rng(count).integers(50, 70, count).tolist()
    rows = [[at / 2, 0.5 + at % 2, pitch, 40 + at % 3 * 20, at % 2 * 40] for at, pitch in enumerate(pitches)]
    return {"notes": rows}


def roll(count):
    random = np.random.default_rng(count)
    return [random.choice(range(50, 70), random.integers(4), replace=False).tolist() for _ in range(count)]


def story(number, *places):
    """Where someone went; with `places`, as a choice among them."""
    place = (places or ("hall", "garden", "office"))[number % 2]
    context = f"Ann went to the {place}. Bob slept{' again' * (number % 3)}."
    return {"context": context, "question": "Where is Ann?", "answer": place} | ({"choices": places} if places else {})


def asked(kind, media):
    return [{kind: each, "question": "Which is it?", "answer": "ab"[number % 2]} for number, each in enumerate(media)]


def sales(length):
    """A noisy season of four steps."""
    return (10 + np.arange(length) % 4 + np.random.default_rng(length).normal(0, 0.3, length)).round(2).tolist()


class Toy(NamedTuple):
    task: str
    data: list[Any]
    inputs: list[Any]
    """For `predict`: of unlike lengths, and one is empty."""


SPOKEN = utterances(12)
_BLANK = np.zeros(0)
_TEXTS = [*TEXTS[:5], "", "unheard-of wörds"]
_RECORDINGS = [say("cab"), _BLANK, audio(23)]
_SERIES = [series(9), series(0), series(1)]
_TAGGED_SERIES = [{"series": series(size), "tags": ["rest"] * 4 + ["move"] * (size - 4)} for size in range(8, 14)]

TASKS = {task: Toy(task, data, _TEXTS) for task, data in DATA.items()} | {
    "forecast": Toy("forecast", list(map(sales, range(30, 42))), [sales(40), sales(1), sales(9)]),
    "translate": Toy("translate", [(text, " ".join(text.split()[-2:])) for text in TEXTS[:12]], _TEXTS),
    "embed": Toy("embed", TEXTS[:12], _TEXTS),
    "answer": Toy("answer", list(map(story, range(12))), [story(1), {"context": "", "question": "Who?"}, story(2)]),
    "transcribe": Toy("transcribe", SPOKEN, _RECORDINGS),
    "music": Toy("music", list(map(notes, range(20, 24))), [notes(5), notes(0), notes(11)]),
}
"""Each task once."""

TOYS = TASKS | {
    "tag series": Toy("tag", _TAGGED_SERIES, _SERIES),
    "regress series": Toy("regress", [{"series": series(size), "label": size} for size in range(200, 206)], _SERIES),
    "regress steps": Toy("regress", [(series(size), np.arange(size)) for size in range(8, 14)], _SERIES),
    "classify audio": Toy("classify", labelled("audio", audio, 30), _RECORDINGS),
    "classify video": Toy("classify", labelled("video", video, 4), [video(5), _BLANK, video(1)]),
    "classify image": Toy("classify", labelled("image", image, 0), [image(7), _BLANK, image(8)]),
    "translate audio": Toy("translate", [{"audio": heard, "target": text} for heard, text in SPOKEN], _RECORDINGS),
    "embed audio": Toy("embed", [heard for heard, _ in SPOKEN], _RECORDINGS),
    "answer choices": Toy("answer", [story(at, "hall", "old shed") for at in range(12)], [story(0, "attic", "hall")]),
    "answer audio": Toy("answer", asked("audio", map(audio, range(30, 36))), asked("audio", _RECORDINGS)),
    "answer image": Toy("answer", asked("image", map(image, range(6))), asked("image", [image(7), _BLANK])),
    "music roll": Toy("music", list(map(roll, range(9, 13))), [roll(5), roll(0), roll(11)]),
}
"""Also with the other kinds of input."""
