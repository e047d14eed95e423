from collections import Counter
from operator import itemgetter

from rnnkit.io.split import split

SORTED = list(enumerate("a" * 800 + "b" * 150 + "c" * 49 + "d"))


def test_a_sorted_set_is_shuffled_and_stratified():
    train, valid = split(SORTED, 0.1, seed=0, key=itemgetter(1))
    assert sorted(train + valid) == SORTED
    assert Counter(label for _, label in valid) == {"a": 80, "b": 15, "c": 5}
    assert len({label for _, label in train[:50]}) > 1


def test_the_seed_decides():
    assert split(SORTED, 0.1, seed=1) == split(SORTED, 0.1, seed=1) != split(SORTED, 0.1, seed=2)


def test_every_class_stays_in_training():
    train, valid = split(list("aabc"), 0.9, seed=0, key=str)
    assert (sorted(train), valid) == (["a", "b", "c"], ["a"])
    assert split(["a"], 0.1, seed=0) == (["a"], [])
