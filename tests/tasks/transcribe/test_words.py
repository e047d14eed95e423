import math

import pytest

from rnnkit.tasks.transcribe.language_model import WordLanguageModel
from rnnkit.tasks.transcribe.spelling import Spelling
from rnnkit.tasks.transcribe.subwords import frequent_subwords

COUNTS = {"ab": 600, "abc": 300, "c": 98, "cab": 1, "ba": 1}
PAIRS = {"ab c": 90, "ab abc": 2, "c ab": 98}


@pytest.mark.parametrize("counts", [COUNTS, {}])
@pytest.mark.parametrize("prefix", ["", "a", "ab", "abc", "cc", "ab ", "ab a", "ab c", "c ab", "bbbbab"])
def test_the_next_symbol_has_a_distribution(counts, prefix):
    words = WordLanguageModel(counts, 4, pairs=PAIRS if counts else {})
    state = words.start
    for symbol in prefix:
        state, _ = words.advance(state, symbol)
    assert sum(math.exp(words.advance(state, symbol)[1]) for symbol in "abc ") == pytest.approx(1)


def test_a_known_word_costs_its_share_and_any_other_more():
    words = WordLanguageModel(COUNTS, 4)
    assert words.cost("ab") == pytest.approx(-math.log(0.6), abs=0.01)
    assert words.cost("ab abc") == pytest.approx(-math.log(0.6 * 0.3), abs=0.01)
    assert words.cost("ba") < words.cost("bc") < words.cost("bccbbz") < math.inf


def test_a_long_known_word_may_still_end_otherwise():
    word = "".join(map(chr, range(0x4E00, 0x5000)))
    assert WordLanguageModel({word: 5, word[::-1]: 5}, 600).cost(word[:-1] + "x") < math.inf


def test_a_word_costs_its_discounted_share_after_the_last_one():
    words = WordLanguageModel(COUNTS, 4, pairs=PAIRS)
    left = 1 - (89.25 + 1.25) / 600
    assert words.cost("ab c") - words.cost("ab") == pytest.approx(-math.log(89.25 / 600 + left * 0.098), abs=0.01)
    assert words.cost("ab ab") - words.cost("ab") == pytest.approx(-math.log(left * 0.6), abs=0.01)


def test_frequent_words_become_symbols_unless_many_words_are_new():
    texts = ["turn left", "turn right"] * 10 + ["secret"]
    spelling = Spelling(["", *" cefghilnrstu"], subwords := frequent_subwords(texts))
    assert subwords == [" left", " right", " turn"]
    assert [spelling.symbols[each] for each in spelling.encode(["left turns"]).values] == [" left", " turn", "s"]
    rare = [chr(0x4E00 + number) for number in range(60)]
    assert frequent_subwords(texts + rare) == [" turn"]
