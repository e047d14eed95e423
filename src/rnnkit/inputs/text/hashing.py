"""Word hashing: a word is the set of its form, its shape and its letter n-grams, each a 64-bit key.

After Huang et al. 2013 (word hashing) and Bojanowski et al. 2017 (n-grams between boundary marks, so that
prefixes and suffixes are among them). The keys are part of the model file: they must never change.
"""

import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from rnnkit.batch import Array, Rows, lengths_of, starts_of
from rnnkit.inputs.text.tokens import checksum, compose

_BASE = np.uint64(0x9E3779B97F4A7C15)
_EDGE = np.uint64(1)  # stands for the tokens before and after an item
_SHAPE_WEIGHT = 3.0
_GRAMS_WEIGHT = 0.5
_GRAM_SIZES = (2, 3, 4, 5)


class WordKeys(NamedTuple):
    """The hashed features of a list of words."""

    forms: Array
    """The 64-bit hash of each word in lower case."""
    keys: Rows
    """For each word, the hashes of all its features: lower-case form, shape and character n-grams."""
    weights: Array
    """The weight of each hashed feature: 1 for the word itself, more for its shape, less for a character n-gram."""


class _CharacterKinds(dict[int, str]):
    def __missing__(self, code: int) -> str:
        character = chr(code)
        if character.isalpha():
            kind = "X" if character.isupper() else "x" if character.islower() else "c"
        else:
            kind = "0" if character.isdigit() else character
        self[code] = kind
        return kind


_KINDS = _CharacterKinds()
_REPEATS = re.compile(r"(([^0])\2|0{5})(?:\2+|(?<=0)0+)")


@lru_cache(maxsize=4096)
def _shape_key(kinds: str) -> int:
    """Hash a word shape such as "Xxx" or "00:00", after cutting runs to two characters or five digits."""
    return checksum(_REPEATS.sub(r"\1", kinds)) << 32


def hash_words(words: Sequence[str]) -> WordKeys:
    """Hash the form, shape and character n-grams of every word, vectorised over all their characters."""
    words = list(map(compose, words))
    marked = [f"\x02{word.lower()}\x03" for word in words]
    sizes = lengths_of(marked)
    firsts = starts_of(sizes)
    count = int(sizes.sum())
    padded = "".join(marked) + "\0" * _GRAM_SIZES[-1]
    codes = np.frombuffer(padded.encode("utf-32-le", "surrogatepass"), np.uint32).astype(np.uint64)
    offsets = np.arange(count) - firsts.repeat(sizes)

    # One row per character: the form and shape of the word that starts there, then the n-grams that start there.
    keys = np.empty((count, 2 + len(_GRAM_SIZES)), np.uint64)
    forms = np.add.reduceat(codes[:count] * _BASE ** offsets.view(np.uint64), firsts) * _BASE
    keys[firsts, 0] = forms
    kinds = "".join(words).translate(_KINDS)  # in one call, which is several times faster than one per word
    edges = accumulate(map(len, words), initial=0)
    keys[firsts, 1] = [_shape_key(kinds[start:end]) for start, end in pairwise(edges)]
    gram = codes[:count] * _BASE
    for column, size in enumerate(_GRAM_SIZES, 2):
        gram = (gram + codes[size - 1 : size - 1 + count]) * _BASE
        keys[:, column] = gram

    used = np.zeros(keys.shape, bool)
    used[firsts, :2] = True
    remaining = np.where(sizes > 3, sizes, 0).repeat(sizes) - offsets  # a single character has no n-grams
    used[:, 2:] = remaining[:, None] >= _GRAM_SIZES
    lengths = np.add.reduceat(used.ravel(), firsts * keys.shape[1], dtype=np.int64)

    rows = Rows(keys[used], lengths)
    weights = (_GRAMS_WEIGHT / np.sqrt(np.maximum(lengths - 2, 1), dtype=np.float32)).repeat(lengths)
    weights[rows.starts] = 1
    weights[rows.starts + 1] = _SHAPE_WEIGHT
    return WordKeys(forms, rows, weights)


def hash_phrases(forms: Rows, windows: Sequence[Sequence[int]], positional: int = 0) -> Array:
    """Hash token n-grams into (tokens, windows). A window lists offsets: (-1, 0) is the bigram ending at the token.

    The keys of the first `positional` windows also depend on the token's position in its item.
    """
    reach = max((abs(offset) for window in windows for offset in window), default=0)
    places = np.arange(len(forms.values)) + (forms.row_ids() + 1) * reach
    spaced = np.full(len(forms.values) + (len(forms.lengths) + 1) * reach, _EDGE)
    spaced[places] = forms.values
    keys = np.empty((len(places), len(windows)), np.uint64)
    for column, window in enumerate(windows):
        key = np.full(len(places), column + 1, np.uint64)
        if column < positional:
            key = (key + (np.arange(len(places)) - forms.starts.repeat(forms.lengths) << 8).view(np.uint64)) * _BASE
        for offset in window:
            key = (key ^ (key >> np.uint64(29)) ^ spaced[places + offset]) * _BASE
        keys[:, column] = key
    return keys
