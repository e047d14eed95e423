from collections import Counter

import numpy as np

from rnnkit.batch import Batch, Rows, cut
from rnnkit.inputs.text.features import FeatureTable, HashedFeatures
from rnnkit.inputs.text.hashing import hash_phrases, hash_words
from rnnkit.inputs.text.index import FeatureIndex
from rnnkit.inputs.text.tokens import Tokenizer
from rnnkit.inputs.text.vocabulary import END, UNKNOWN, Vocabulary


def keys_of(words):
    keys = hash_words(words).keys
    return cut(keys.values.tolist(), keys.lengths)


def grams(word):
    marked = f"<{word.lower()}>"
    sizes = range(2, 6) if len(word) > 1 else []
    return [
        marked[start : start + size] for start in range(len(marked)) for size in sizes if start + size <= len(marked)
    ]


def test_keys_stand_one_to_one_for_the_letter_ngrams():
    random = np.random.default_rng(0)
    words = ["", *("".join(random.choice(list("abAé北\0"), size)) for size in random.integers(1, 12, 300))]
    pairs = {
        pair
        for word, keys in zip(words, keys_of(words), strict=True)
        for pair in zip(grams(word), keys[2:], strict=True)
    }
    assert len(pairs) == len({gram for gram, _ in pairs}) == len({key for _, key in pairs}) > 1000


def test_keys_do_not_depend_on_other_words_or_on_composition():
    assert keys_of(["x", "café", "yy"])[1] == keys_of(["cafe\u0301"])[0]


def test_form_ignores_case_and_shape_ignores_letters():
    paris, lower, london, year, other_year, day = keys_of(["Paris", "paris", "London", "1999", "2024", "12"])
    assert paris[0] == lower[0] != london[0]
    assert paris[1] == london[1] != lower[1]
    assert year[1] == other_year[1] != day[1]


def test_phrases_keep_order_and_stay_within_their_item():
    keys = hash_phrases(Rows.of([[5, 7, 5, 7], [], [7, 5]], np.uint64), [[-1, 0]])[:, 0]
    assert keys[1] == keys[3] != keys[2] == keys[5]
    assert keys[4] == hash_phrases(Rows.of([[7]], np.uint64), [[-1, 0]])[0, 0]


def test_index_equals_a_dict_and_keeps_rows_when_extended():
    random = np.random.default_rng(1)
    pool = random.integers(0, 2**64, 4000, np.uint64)
    seen = random.choice(pool[:3000], 6000)
    index = FeatureIndex.empty().extended(seen, np.ones(len(seen)), limit=10_000, min_count=2)
    assert set(index.keys[1:].tolist()) == {key for key, count in Counter(seen.tolist()).items() if count >= 2}
    rows = {key: row for row, key in enumerate(index.keys.tolist())}
    for queries in pool, pool[:50], np.array([0, 2**64 - 1] * 600, np.uint64):
        assert index.find(queries).tolist() == [rows.get(key, 0) for key in queries.tolist()]
    larger = index.extended(pool, np.ones(len(pool)), limit=100)
    assert len(larger) == len(index) + 100
    assert (larger.keys[: len(index)] == index.keys).all()


def test_items_taken_from_a_batch_have_the_features_they_have_alone():
    texts = [["a", "red", "cat"], [], ["the", "red", "red", "hat"], ["a", "red", "hat"]]
    features = HashedFeatures(Tokenizer("word"), FeatureTable(FeatureIndex.empty(), [[-1, 0]])).extended(texts, 1000)

    def spelled_out(inputs):
        words = cut(inputs.embedded.words.values.tolist(), inputs.embedded.words.lengths)
        return (
            [words[token] for token in inputs.tokens.values],
            inputs.embedded.phrases.tolist(),
            inputs.lengths.tolist(),
        )

    taken = features.encode(texts).take(np.array([3, 1, 2]))
    assert spelled_out(taken) == spelled_out(features.encode([texts[3], texts[1], texts[2]]))


def test_groups_hold_every_item_once_and_are_sized_by_tokens():
    lengths = np.array([0, 500, *np.random.default_rng(2).integers(0, 20, 300)])
    groups = Batch(Rows(np.zeros(lengths.sum()), lengths), {}).groups(100, np.random.default_rng(3))
    assert sorted(np.concatenate(groups)) == list(range(len(lengths)))
    assert all(len(group) and (1 in group or lengths[group].sum() < 125) for group in groups)


def test_vocabulary_keeps_the_most_frequent_tokens():
    vocabulary = Vocabulary().extended([["b", "a", "b", "<unk>"], ["c", "é", "e\u0301", "b"]], size=2)
    assert vocabulary.tokens[2:] == ["b", "é"]
    rows = vocabulary.encode([["b", "a", "<unk>"], [], ["e\u0301"]])
    assert cut(rows.values.tolist(), rows.lengths) == [[2, UNKNOWN, UNKNOWN, END], [END], [3, END]]
