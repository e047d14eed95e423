"""Tells whether pretrained vectors are likely to help with some training text, and which ones suit it."""

from collections import Counter
from itertools import chain

from rnnkit.inputs.base import Tokenized

_ENGLISH = "sentence-transformers/all-MiniLM-L6-v2"
_MULTILINGUAL = "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2"
_ENGLISH_WORDS = frozenset(["the", "to", "and", "of", "is", "it", "my", "you", "for", "with", "what", "this", "that"])
_MAX_TOKENS = 1_000_000  # more text than this teaches good vectors by itself
_MIN_NEW_WORDS = 0.001  # the share of tokens whose word is seen once; DNA, codes and templates have fewer


def suggested_vectors(tokenized: Tokenized) -> str | None:
    """Return the name of a Hugging Face model whose vectors suit this text's language, if any would help."""
    if tokenized.size > _MAX_TOKENS:
        return None
    counts = Counter(map(str.lower, chain.from_iterable(tokenized.sequences)))
    if sum(count == 1 and word.isalpha() for word, count in counts.items()) <= _MIN_NEW_WORDS * counts.total():
        return None
    return _ENGLISH if sum(counts[word] for word in _ENGLISH_WORDS) > 0.03 * counts.total() else _MULTILINGUAL
