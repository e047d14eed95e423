"""A tokenizer whose output can be detokenised, for models that generate text."""

import copy
import re
from collections import Counter
from collections.abc import Sequence
from typing import Self

from rnnkit.inputs.text.subwords import SPACE_MARK
from rnnkit.inputs.text.tokens import RESERVED, Tokenizer, choose_unit
from rnnkit.io.examples import Text
from rnnkit.options import Unit

_MAX_CLOSED_VOCABULARY = 500
_MAX_SUBWORDS = 16_000
_ESCAPED_MARK = "\ufdd0"  # a Unicode noncharacter, which replaces any literal SPACE_MARK in the text
_SPACES_IN_A_LINE = re.compile(r"(?<![\n \t])[ \t]+")
_ESCAPED = {token: f"{token} " for token in RESERVED}  # no other word has a space
_UNESCAPED = {escaped: token for token, escaped in _ESCAPED.items()}


def joined(text: Text) -> str:
    """Return text or pre-tokenised text as one string, with single spaces and none at either end."""
    return " ".join(filter(None, text.replace("\t", " ").split(" ") if isinstance(text, str) else text))


def _subword_text(text: Text) -> str:
    """Prepare text for SentencePiece: collapse spaces other than indentation, and escape any literal "▁"."""
    spaced = (text if isinstance(text, str) else " ".join(text)).strip(" \t")
    return _SPACES_IN_A_LINE.sub(" ", spaced).replace(SPACE_MARK, _ESCAPED_MARK)


class ReversibleTokenizer(Tokenizer, tag="reversible"):
    """A tokenizer for generated text, whose `join` undoes `split`. Words are split only at white space."""

    @classmethod
    def learn(cls, texts: Sequence[Text], unit: Unit | None, subword_factor: float = 6.0) -> Self:
        """Fit a tokenizer to `texts`. If it uses subwords, it learns `subword_factor` * sqrt(word count) of them.

        The default unit is the character where spaces do not mark words, the word for a small closed vocabulary (such
        as phonemes), and otherwise the subword. If the texts are all in one case, later input is converted to it.
        """
        words = Counter(word for text in texts for word in (text.split() if isinstance(text, str) else text))
        closed = len(words) <= _MAX_CLOSED_VOCABULARY and list(words.values()).count(1) <= 0.002 * words.total()
        unit = unit or ("char" if choose_unit(texts) == "char" else "word" if closed else "subword")
        letters = "".join(set("".join(words)))
        size = min(round(subword_factor * words.total() ** 0.5), _MAX_SUBWORDS)
        tokenizer = cls.fit(list(map(_subword_text, texts)) if unit == "subword" else texts, unit, size=size)
        tokenizer.case = "lower" if letters.islower() else "upper" if letters.isupper() else None
        return tokenizer.spelling(texts)

    def extended(self, texts: Sequence[Text]) -> Self:
        """Return a tokenizer adapted to new texts. It stops converting case if they contain the other case."""
        tokenizer = copy.copy(self)
        if self.case and any(text != getattr(text, self.case)() for text in map(joined, texts)):
            tokenizer.case = None
        return tokenizer if self.known is None else tokenizer.spelling(texts)

    def split(self, text: Text) -> list[str]:
        if self.unit == "subword":
            return super().split(_subword_text(text))
        tokens = super().split(joined(text) if isinstance(text, str) else text)
        return list(map(_ESCAPED.get, tokens, tokens, strict=True))

    def _words(self, text: str) -> list[str]:
        return text.split()

    def join(self, tokens: Sequence[str]) -> str:
        text = super().join(list(map(_UNESCAPED.get, tokens, tokens, strict=True)))
        return text.replace(_ESCAPED_MARK, SPACE_MARK) if self.unit == "subword" else text

    def _join_words(self, spaced: str) -> str:
        return spaced.removesuffix(" ")
