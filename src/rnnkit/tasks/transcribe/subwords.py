"""The subwords that the transcripts have often enough to be output symbols of speech recognition.

CTC learns a frequent word far sooner as one symbol than letter by letter. A word that training lacks has to be spelled
from pieces, though, and those are only learned where they occur. So the more new words are to be expected, the more
often a subword must occur.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from functools import cache

from rnnkit.inputs.text.subwords import SPACE_MARK, is_byte, learn_subwords, load_subwords, pieces_of

_MIN_COUNT = 10
_COUNT_PER_SINGLETON = 0.25  # the words that occur once show how many new ones there will be (Good-Turing)
_MAX_MERGES = 1000
_SAMPLE_CHARACTERS = 1_000_000


def frequent_subwords(texts: Sequence[str]) -> list[str]:
    """Learn the subwords of two characters or more. One that begins a word begins with a space."""
    texts = texts[:: sum(map(len, texts)) // _SAMPLE_CHARACTERS + 1]
    joined = " " + " ".join(texts)
    least = max(_MIN_COUNT, _COUNT_PER_SINGLETON * list(Counter(joined.split()).values()).count(1))
    pieces = pieces_of(load_subwords(learn_subwords(texts, _MAX_MERGES)))
    candidates = [piece.replace(SPACE_MARK, " ") for piece in pieces if len(piece) > 1 and not is_byte(piece)]
    subwords = [piece for piece in candidates if joined.count(piece) >= least]
    uses = Counter(splitter(subwords)(joined))
    return sorted(piece for piece in subwords if uses[piece] >= least)


def splitter(subwords: Sequence[str]) -> Callable[[str], list[str]]:
    """Make a function that cuts a text into subwords and characters, taking the longest that fits at each place."""
    known, longest = set(subwords), max(map(len, subwords), default=1)

    @cache
    def split_word(word: str) -> list[str]:
        pieces, start = [], 0
        while start < len(word):
            ends = range(min(start + longest, len(word)), start + 1, -1)
            end = next((end for end in ends if word[start:end] in known), start + 1)
            pieces.append(word[start:end])
            start = end
        return pieces

    def split(text: str) -> list[str]:
        first, *others = text.split(" ")
        return [piece for word in (first, *(f" {each}" for each in others)) for piece in split_word(word)]

    return split
