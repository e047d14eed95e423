"""Tokens that join to ordinary text again, for models that write text."""

from collections import Counter
from collections.abc import Sequence
from typing import Self

from rnnkit.data.examples import Text
from rnnkit.features.tokens import Tokenizer, choose_unit
from rnnkit.options import Unit

_FEW_WORDS = 500
_MOST_SUBWORDS = 16_000


def joined(text: Text) -> str:
    """Ready tokens as text, and any text with single spaces and none outside."""
    return " ".join(filter(None, text.replace("\t", " ").split(" ") if isinstance(text, str) else text))


class ReversibleTokenizer(Tokenizer):
    """A word is whatever stands between spaces."""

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
        tokenizer = cls.fit(
            texts, unit, size=len(letters) + min(round(richness * words.total() ** 0.5) + 10, _MOST_SUBWORDS)
        )
        tokenizer.case = "lower" if letters.islower() else "upper" if letters.isupper() else None
        return tokenizer

    def extended(self, texts: Sequence[Text]) -> Self:
        return self

    def split(self, text: Text) -> list[str]:
        return super().split(joined(text) if isinstance(text, str) else text)

    def _words(self, text: str) -> list[str]:
        return text.split()

    def join(self, tokens: Sequence[str]) -> str:
        return " ".join(tokens) if self.unit == "word" else super().join(tokens)
