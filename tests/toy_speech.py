"""Synthetic speech in which each letter is a tone of its own, and a space is another."""

import numpy as np

HERTZ = {"a": 300, "b": 600, "c": 1000, "d": 1600, " ": 2600}
WORDS = ["ab", "bad", "cab", "dad", "add", "cd", "bca", "dc"]
LETTER_SECONDS = 0.1


def say(text, rate=8000):
    """The samples and their rate. A tone fades in and out, so a double letter can be heard."""
    time = np.arange(round(rate * LETTER_SECONDS)) / rate
    tones = [np.sin(2 * np.pi * HERTZ[letter] * time) * np.sin(np.pi * time / LETTER_SECONDS) ** 4 for letter in text]
    return 0.3 * np.concatenate(tones).astype(np.float32), rate


def utterances(count, seed=0):
    """(audio, text) pairs of one to three words."""
    random = np.random.default_rng(seed)
    texts = [" ".join(random.choice(WORDS, random.integers(1, 4))) for _ in range(count)]
    return [(say(text), text) for text in texts]
