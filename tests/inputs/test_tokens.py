import random
from unicodedata import normalize

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rnnkit.inputs.text.tokens import Tokenizer, choose_unit, locate
from rnnkit.storage.schema import from_state, to_state
from rnnkit.tasks.lm.streams import passages


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("Don't go (yet), it's 10:30.", ["Don't", "go", "(", "yet", ")", ",", "it's", "10:30", "."]),
        ("a well-known  3.5-inch\tdisk", ["a", "well-known", "3.5-inch", "disk"]),
        ("我用iPhone 15打电话。", ["我", "用", "iPhone", "15", "打", "电", "话", "。"]),
        ("cafe\u0301 हिन्दी 👍🏽!", ["cafe\u0301", "हिन्दी", "👍🏽", "!"]),
        ("  ", []),
    ],
)
def test_words(text, tokens):
    assert Tokenizer("word").split(text) == tokens


def test_raw_text_is_split_as_the_training_tokens_were():
    tokenizer = Tokenizer.fit([["the", "U.S.", "C++"], ["北京", "北京大学", "学生"]], "word", aligned=True)
    assert tokenizer.split("(the U.S.), C++") == ["(", "the", "U.S.", ")", ",", "C++"]
    assert tokenizer.split("北京大学的学生在北京") == ["北京大学", "的", "学生", "在", "北京"]


@pytest.mark.parametrize(
    ("texts", "unit"),
    [
        (["a fine film", "not so good"], "word"),
        (["送餐很快, very good", "味道不错"], "char"),
        (["Aardonyx", "Zuniceratops"], "char"),
        ([["北", "京"], ["A", "股"]], "char"),
        ([["北", "京"] * 20 + ["2010"]], "char"),
        ([["北京", "大学"]], "word"),
    ],
)
def test_unit_follows_the_data(texts, unit):
    assert choose_unit(texts) == unit


@settings(derandomize=True, max_examples=150, deadline=None)
@given(st.lists(st.text(st.sampled_from("ab1.-' \t\u00a0\u2028\x1c\u0301\u200d北ー") | st.characters())), st.booleans())
def test_aligned_tokens_cover_the_text_and_are_found_again(texts, words):
    tokens = list(map(Tokenizer("word" if words else "char", aligned=True).extended([["a.b", "北北"]]).split, texts))
    places = zip(*locate(texts, tokens), strict=True)
    for text, own in zip(texts, tokens, strict=True):
        assert "".join(own) == "".join(text.split())
        assert [text[slice(*next(places))] for _ in own] == own


def test_joining_adds_no_spaces_to_unspaced_text():
    assert Tokenizer("word").join(["我", "用", "big", "iPhone", "。", "好"]) == "我用big iPhone。好"


def test_subwords_are_learned_kept_and_undone():
    texts = [f"the {stem}{ending} café" for stem in ("walk", "talk", "jump") for ending in ("s", "ed", "ing")]
    tokenizer = from_state(to_state(Tokenizer.fit(texts, "subword", size=40)), Tokenizer)
    tokens = tokenizer.split(normalize("NFD", "the stalking café"))
    assert 3 < len(tokens) < 15
    assert tokenizer.join(tokens) == "the stalking café"


def test_subwords_keep_indentation_and_spell_any_character():
    tokenizer = Tokenizer.fit(["def f(x):\n    return x\n"] * 3, "subword")
    tokenizer.lines = True
    text = "def g(y):\n        return  '北' \n\n\t<0x41> <unk>\n"
    tokens = tokenizer.split(text)
    assert tokenizer.join(tokens) == text
    assert set(tokens) <= {"\n", *tokenizer.inventory}


def test_the_subwords_of_passages_join_to_the_running_text():
    text = "one two  three four\n  five six seven eight " * 5 + "\n"
    tokenizer = Tokenizer.fit([text], "subword")
    tokenizer.lines = True
    assert tokenizer.join([token for passage in passages(text, 10) for token in tokenizer.split(passage)]) == text


def test_subwords_are_learned_beside_a_very_long_word():
    word = "".join(random.Random(0).choices("acgt", k=70_000))
    tokenizer = Tokenizer.fit([word], "subword", size=5)
    assert tokenizer.join(tokenizer.split(word)) == word


@pytest.mark.parametrize(
    ("training", "text", "expected"),
    [
        ("Al 's dog does n't bark", "Mara Quill's cat isn’t well-fed", "Mara Quill 's cat is n’t well-fed"),
        ("Al's dog doesn't bark", "Mara Quill's cat", "Mara Quill's cat"),
        ("l' eau du sud - est", "d'Oslo nord-ouest", "d' Oslo nord - ouest"),
        (
            "ask @al today",
            "(@bo_1) a.b@c.org: https://x.org/a-b?c=1. #tag",
            "( @bo_1 ) a.b@c.org : https://x.org/a-b?c=1 . #tag",
        ),
        ("ask @ al today", "ask @bo", "ask @ bo"),
    ],
)
def test_raw_text_is_cut_where_the_training_tokens_were(training, text, expected):
    assert Tokenizer.fit([training.split()], "word", aligned=True).split(text) == expected.split()
