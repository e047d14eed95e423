"""Tokenisation of text into words, characters or learned subwords."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import chain, filterfalse, groupby
from typing import Any, Literal, Self
from unicodedata import normalize
from zlib import crc32

import numpy as np
import regex
from msgspec import field
from msgspec.structs import replace

from rnnkit import limits
from rnnkit.batch import Array, lengths_of, starts_of
from rnnkit.errors import DataError
from rnnkit.inputs.base import END_LABEL, Preprocessor
from rnnkit.inputs.text.subwords import join_subwords, learn_subwords, load_subwords, pieces_of
from rnnkit.io.examples import Text, show
from rnnkit.options import Unit
from rnnkit.storage.schema import expect, expect_array

_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}ー]"
_LETTER = rf"[\w--{_UNSPACED}]"
# A word may hold apostrophes and hyphens, and a number its separators. Any other character is its own token.
_JOINT = r"(?:['’-]|(?<=\d)[.,:/](?=\d))"
_WORD = regex.compile(rf"{_LETTER}+(?:{_JOINT}{_LETTER}+)*|\X", regex.V1)
_ASCII_WORD = re.compile(rf"\w+(?:{_JOINT}\w+)*|.")  # the same for ASCII, several times faster
_LINK = r"(?:https?://|www\.)\S*[\w/]|\w[\w.+-]{0,63}@\w[\w-]*(?:\.\w[\w-]*)+"
_CLITIC = r"(?i:n['’]t|['’](?:s|m|d|re|ve|ll))\b"
_LINK_OR_WORD = rf"(?V1)(?<!\w)[@#]{_LETTER}+|(?a:{_LINK})|{_WORD.pattern}"  # compiled on first use
_MAY_LINK = re.compile(r"[@#]|://|www\.")
_MAY_CUT = re.compile("['’-]")
_LONE_CLITIC = re.compile(_CLITIC)
CUTS = {
    "clitics": rf"(?<=\w)~(?={_CLITIC})",
    "elisions": rf"(?<=\w['’])(?<!(?={_CLITIC})\w?['’])~(?=\w)",
    "hyphens": r"(?<=\w)~(?=-~\w)|(?<=\w~-)~(?=\w)",
}
"""The places inside a word where some tokenisations cut it: Quill|'s, l'|eau and well|-|known. `~` is the cut."""
_CHARACTER = regex.compile(r"\X")
# Characters other than plain Latin or Chinese may combine into one grapheme.
_MAY_COMBINE = re.compile("[^ -\u02ff\u2010-\u2027\u3000-\u3029\u4e00-\u9fff\uff01-\uff5e]")
_HAS_UNSPACED = regex.compile(_UNSPACED)
_GAP_IN_UNSPACED = regex.compile(rf"(?<={_UNSPACED}|[，。、：；！？]) | (?={_UNSPACED}|[，。、：；！？])")
_MAX_PIECES = 12
_SAMPLE = 2000
_JOINER = "￭"  # follows each character of a spelled word but the last, as in OpenNMT

RESERVED = ("</s>", "<unk>")
"""The spellings of the end and unknown symbols. A literal <unk> in the text is read as the unknown symbol."""

Case = Literal["upper", "lower"]

compose = partial(normalize, "NFC")


def choose_unit(texts: Sequence[Text]) -> Unit:
    """Choose characters where spaces do not mark words (Chinese, DNA, one name per line), and words otherwise."""
    sample = texts[:: len(texts) // _SAMPLE + 1]
    words = [word for text in sample for word in (text.split() if isinstance(text, str) else text)]
    if all(not isinstance(text, str) for text in sample):
        return "char" if _single_character_share(words) > 0.95 else "word"
    return "char" if is_unspaced(words) or len(words) < 1.5 * len(sample) else "word"


def is_unspaced(texts: Sequence[str]) -> bool:
    """Whether the texts are largely in scripts that put no spaces between words."""
    letters = "".join(texts)
    return len(_HAS_UNSPACED.findall(letters)) > 0.3 * len(letters)


def checksum(text: str) -> int:
    return crc32(text.encode(errors="surrogatepass"))


def continues_word(token: str) -> bool:
    """Whether a token is a non-final character of a rare word that was split into characters."""
    return token[1:] == _JOINER


def _spelled(word: str) -> list[str]:
    return [*(character + _JOINER for character in word[:-1]), word[-1:]]


def _is_cut(pattern: str, spaced: str) -> bool:
    """Whether tokens, joined by spaces, are nearly always cut where `pattern` has its `~`."""
    apart, together = (len(regex.findall(pattern.replace("~", gap), spaced, regex.V1)) for gap in (" ", ""))
    return apart > 10 * together


def _single_character_share(tokens: list[str]) -> float:
    return sum(len(compose(token)) == 1 for token in tokens) / max(len(tokens), 1)


def locate(texts: Sequence[Text], tokens: Sequence[list[str]]) -> tuple[Array, Array]:
    """Return the start and end character offsets of each token in its text, concatenated over all texts.

    The tokens must come from an `aligned` tokenizer. Pre-tokenised text counts as joined by single spaces.
    """
    sizes = np.fromiter(map(len, chain.from_iterable(tokens)), np.int64)
    # Assume single spaces between tokens, which is the usual case, then correct the texts that differ.
    starts, first = starts_of(sizes + 1), 0
    if len(texts) > 1:
        counts = lengths_of(tokens)
        starts -= np.append(starts, 0)[starts_of(counts)].repeat(counts)
    for text, words in zip(texts, tokens, strict=True):
        if isinstance(text, str) and text != " ".join(words):
            own = starts[first : first + len(words)]
            own[:] = own - np.arange(len(words)) if text == "".join(words) else list(_search(text, words))
        first += len(words)
    return starts, starts + sizes


def _search(text: str, tokens: list[str]) -> Iterator[int]:
    position = 0
    for token in tokens:
        position = text.find(token, position)
        yield position
        position += len(token)


class Tokenizer(Preprocessor, tag="plain"):
    """Splits text into words, characters or subwords, as `unit` says.

    An `aligned` tokenizer is for tasks that point into the text: its tokens are pieces of the text as written,
    and never spaces. `whole` has a checksum of each token of the training data that the rules alone would split
    ("U.S.", "北京"): such tokens are often addresses or keys, which a model file should not spell out.
    With `lines`, a line feed is a token. With `case`, text is read as if it were all in that case.

    `known` lists the tokens of a tokenizer that spells rare words: the words that recurred in training, and the
    characters that spell the others. A word that is not listed is spelled if its characters are. Hashed features need
    no such list, and have None.

    `cuts` names the `CUTS` that pre-tokenised training data had, so that raw text is split as it was. With `links`,
    web and mail addresses, @names and #tags stay whole.
    """

    unit: Unit
    aligned: bool = False
    whole: Array = field(default_factory=lambda: np.zeros(0, np.uint32))
    subwords: Array | None = None
    """The bytes of the SentencePiece model."""
    lines: bool = False
    case: Case | None = None
    known: frozenset[str] | None = None
    cuts: list[str] = field(default_factory=list)
    links: bool = False

    kind = "text"

    def __post_init__(self) -> None:
        expect_array(self.whole, np.uint32, len(self.whole))
        expect(set(self.cuts) <= CUTS.keys(), "known cuts")
        expect((self.unit == "subword") == (self.subwords is not None), "a subword model with that unit only")
        expect(self.subwords is None or self._subword_model, "a subword model")  # SentencePiece checks it

    @cached_property
    def _whole(self) -> frozenset[int]:
        return frozenset(self.whole.tolist())

    @cached_property
    def _cut(self) -> regex.Pattern[str]:
        return regex.compile("|".join(CUTS[name] for name in self.cuts).replace("~", ""), regex.V1)

    def reading(self) -> dict[str, Any]:
        return super().reading() | {"sequences": type(self) is Tokenizer and self.case == "upper"}

    def step_labels(self, sequence: list[str], count: int) -> Iterable[str]:
        return chain(sequence, [END_LABEL] * (count - len(sequence)))

    def extended(self, texts: Sequence[Text]) -> Self:
        """Return a copy for fine-tuning, which keeps pre-tokenised words of `texts` whole and can spell rare ones."""
        if self.unit != "word":
            return self
        pretokenised = set(map(compose, {token for text in texts if not isinstance(text, str) for token in text}))
        whole = self._whole | {checksum(word) for word in pretokenised if not _WORD.fullmatch(word)}
        tokenizer = replace(self, whole=np.array(sorted(whole), np.uint32))
        return tokenizer if self.known is None else tokenizer.spelling(texts)

    def spelling(self, texts: Sequence[Text]) -> Self:
        """Return a tokenizer that splits into characters each new word that occurs only once in `texts`."""
        if self.unit != "word":
            return self
        tokenizer, known = replace(self, known=None), self.known or frozenset()
        counts = Counter(compose(word) for text in texts for word in Tokenizer.split(tokenizer, text))
        tokenizer.known = known.union(
            *([word] if count > 1 or word in known else _spelled(word) for word, count in counts.items())
        )
        return tokenizer

    @property
    def inventory(self) -> Iterable[str]:
        """The subwords, or words and characters, that the tokenizer learned. None is a string seen only once."""
        return pieces_of(self._subword_model) if self.subwords is not None else self.known or ()

    @classmethod
    def fit(cls, texts: Sequence[Text], unit: Unit, *, aligned: bool = False, size: int = 4000) -> Self:
        """Fit a tokenizer to `texts`. `size` is the maximum number of subwords to learn, besides the characters."""
        if unit == "subword":
            plain = (compose(text if isinstance(text, str) else " ".join(text)) for text in texts)
            return cls(unit, subwords=np.frombuffer(learn_subwords(plain, size), np.uint8))
        spaced = "\n".join(" ".join(text) for text in texts[:: len(texts) // _SAMPLE + 1] if not isinstance(text, str))
        cuts = [name for name, pattern in CUTS.items() if spaced and _is_cut(pattern, spaced)]
        links = bool(aligned or spaced) and not _is_cut(r"(?<=(?<!\S)(?:@|https?))~(?=\w|:)", spaced)
        return cls(unit, aligned, cuts=cuts, links=links).extended(texts)

    def split_all(self, inputs: Sequence[Text], broken: dict[int, str] | None = None) -> list[list[str]]:
        _check_lengths(inputs, inputs, limits.INPUT_CHARACTERS, "characters")
        tokens = list(map(self.split, inputs))
        _check_lengths(inputs, tokens, limits.INPUT_TOKENS, "tokens")
        return tokens

    def split(self, text: Text) -> list[str]:
        if self.case:
            cased = str.upper if self.case == "upper" else str.lower
            text = cased(text) if isinstance(text, str) else list(map(cased, text))
        if self.unit == "subword" and isinstance(text, str):
            text = text.removesuffix(" ")  # a space is part of the next word, which a passage or a prefix may lack
        if self.lines and isinstance(text, str) and self.unit != "char" and "\n" in text:
            tokens = list(chain.from_iterable([*self._split(line), "\n"] for line in text.split("\n")))[:-1]
        else:
            tokens = self._split(text)
        if self.known is None or self.known.issuperset(tokens):
            return tokens
        spelled = []
        for word in map(compose, tokens):
            spelled += [word] if word in self.known or not self.known.issuperset(_spelled(word)) else _spelled(word)
        return spelled

    def _split(self, text: Text) -> list[str]:
        if not isinstance(text, str):
            if self.aligned or self.unit == "word" or (self.unit == "char" and _single_character_share(text) > 0.5):
                return list(text)
            text = " ".join(text)
        if self.unit == "word":
            return self._words(text)
        if self.aligned:
            chunks = text.split()
            if not _MAY_COMBINE.search(text):
                return list("".join(chunks))
            return [character for chunk in chunks for character in _CHARACTER.findall(chunk)]
        if self.unit == "char":
            return list(compose(text))
        return self._subword_model.encode(compose(text), out_type=str)

    def _words(self, text: str) -> list[str]:
        chunks = text.split()
        if not text.isascii():
            mixed = [chunk for chunk in chunks if len(chunk) > 1 and not (chunk.isascii() and chunk.isalnum())]
        else:
            mixed = [chunk for chunk in filterfalse(str.isalnum, chunks) if len(chunk) > 1]
        if not mixed:
            return chunks
        words, done = [], 0
        for chunk in mixed:
            place = chunks.index(chunk, done)
            words += chunks[done:place] + self._pieces(chunk)
            done = place + 1
        return words + chunks[done:]

    def _pieces(self, chunk: str) -> list[str]:
        """Split a string without spaces at punctuation, but keep together tokens such as "U.S." that `whole` lists."""
        if self.links and _MAY_LINK.search(chunk):
            pieces = regex.findall(_LINK_OR_WORD, chunk)
        else:
            pieces = (_ASCII_WORD if chunk.isascii() else _WORD).findall(chunk)
        if self.cuts and _MAY_CUT.search(chunk):
            pieces = [part for each in pieces for part in ([each] if _MAY_LINK.search(each) else self._cut.split(each))]
            pieces = [chunk] if "clitics" in self.cuts and _LONE_CLITIC.fullmatch(chunk) else pieces
        if not self._whole or len(pieces) == 1:
            return pieces
        words, start = [], 0
        while start < len(pieces):
            end = min(start + _MAX_PIECES, len(pieces))
            while end > start + 1 and checksum(compose("".join(pieces[start:end]))) not in self._whole:
                end -= 1
            words.append("".join(pieces[start:end]))
            start = end
        return words

    def join(self, tokens: Sequence[str]) -> str:
        """Join tokens back into text. No spaces are put between words of scripts such as Chinese."""
        if self.unit == "char":
            return "".join(tokens)
        if self.lines and "\n" in tokens:
            runs = groupby(tokens, lambda token: token == "\n")
            return "".join("".join(run) if feeds else self.join(list(run)) for feeds, run in runs)
        if self.unit == "subword":
            return join_subwords(tokens)
        return self._join_words("".join(token[0] if continues_word(token) else f"{token} " for token in tokens))

    def _join_words(self, spaced: str) -> str:
        return _GAP_IN_UNSPACED.sub("", spaced.removesuffix(" "))

    @cached_property
    def _subword_model(self) -> Any:
        assert self.subwords is not None
        return load_subwords(self.subwords.tobytes())


def _check_lengths(inputs: Sequence[Text], parts: Sequence[Text], limit: int, unit: str) -> None:
    if max(map(len, parts), default=0) > limit:
        text, size = next((text, len(own)) for text, own in zip(inputs, parts, strict=True) if len(own) > limit)
        raise DataError(
            f"the input {show(text[:100])} has {size:,} {unit}, and the limit is {limit:,}; "
            "cut it up, or train a language model with --stream"
        )
