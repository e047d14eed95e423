import math

import pytest

from rnnkit.tasks.transcribe.language_model import WordLanguageModel

COUNTS = {"ab": 600, "abc": 300, "c": 98, "cab": 1, "ba": 1}


@pytest.mark.parametrize("counts", [COUNTS, {}])
@pytest.mark.parametrize("prefix", ["", "a", "ab", "abc", "cc", "ab c", "bbbbab"])
def test_the_next_symbol_has_a_distribution(counts, prefix):
    words = WordLanguageModel(counts, 4)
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
