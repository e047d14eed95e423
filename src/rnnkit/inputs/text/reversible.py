"""Tokens that join to ordinary text again, for models that write text."""

import copy
import re
from collections import Counter
from collections.abc import Sequence
from typing import Self

from rnnkit.inputs.text.subwords import SPACE_MARK
from rnnkit.inputs.text.tokens import RESERVED, Tokenizer, choose_unit
from rnnkit.io.examples import Text
from rnnkit.options import Unit

_FEW_WORDS = 500
_MOST_SUBWORDS = 16_000
_STAND_IN = "\ufdd0"  # a noncharacter, which takes the place of the subwords' mark for a space where text has that
_SPACES_IN_A_LINE = re.compile(r"(?<![\n \t])[ \t]+")
_ESCAPED = {token: f"{token} " for token in RESERVED}  # no other word has a space
_UNESCAPED = {escaped: token for token, escaped in _ESCAPED.items()}


def joined(text: Text) -> str:
    """Ready tokens as text, and any text with single spaces and none outside."""
    return " ".join(filter(None, text.replace("\t", " ").split(" ") if isinstance(text, str) else text))


def _masked(text: Text) -> str:
    """The text as subwords read it: with single spaces, except where they indent a line."""
    spaced = (text if isinstance(text, str) else " ".join(text)).strip(" \t")
    return _SPACES_IN_A_LINE.sub(" ", spaced).replace(SPACE_MARK, _STAND_IN)


class ReversibleTokenizer(Tokenizer, tag="reversible"):
    """A word is whatever stands between spaces. Text that spells a reserved symbol is text like any other."""

    @classmethod
    def learn(cls, texts: Sequence[Text], unit: Unit | None, richness: float = 6.0) -> Self:
        """Subwords number `richness` x sqrt(words), besides the letters.

        The unit is the character where spaces do not mark words, the word where there are a few that all recur
        (phonemes, say), and otherwise the subword. Texts that are all in one case have other text read in that case.
        """
        words = Counter(word for text in texts for word in (text.split() if isinstance(text, str) else text))
        closed = len(words) <= _FEW_WORDS and list(words.values()).count(1) <= 0.002 * words.total()
        unit = unit or ("char" if choose_unit(texts) == "char" else "word" if closed else "subword")
        letters = "".join(set("".join(words)))
        size = min(round(richness * words.total() ** 0.5), _MOST_SUBWORDS)
        tokenizer = cls.fit(list(map(_masked, texts)) if unit == "subword" else texts, unit, size=size)
        tokenizer.case = "lower" if letters.islower() else "upper" if letters.isupper() else None
        return tokenizer.spelling(texts)

    def extended(self, texts: Sequence[Text]) -> Self:
        """It stops reading text in one case if these texts have the other too."""
        tokenizer = copy.copy(self)
        if self.case and any(text != getattr(text, self.case)() for text in map(joined, texts)):
            tokenizer.case = None
        return tokenizer if self.known is None else tokenizer.spelling(texts)

    def split(self, text: Text) -> list[str]:
        if self.unit == "subword":
            return super().split(_masked(text))
        tokens = super().split(joined(text) if isinstance(text, str) else text)
        return list(map(_ESCAPED.get, tokens, tokens, strict=True))

    def _words(self, text: str) -> list[str]:
        return text.split()

    def join(self, tokens: Sequence[str]) -> str:
        text = super().join(list(map(_UNESCAPED.get, tokens, tokens, strict=True)))
        return text.replace(_STAND_IN, SPACE_MARK) if self.unit == "subword" else text

    def _join_words(self, spaced: str) -> str:
        return spaced.removesuffix(" ")
