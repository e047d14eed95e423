from rnnkit.data.demo import dinosaur_names, travel_sentences
from rnnkit.io.readers import read_tagged


def test_names_are_distinct_single_words():
    names = dinosaur_names()
    assert len(set(names)) == len(names) > 500
    assert all(name.isalpha() and name.istitle() for name in names)


def test_the_verb_decides_a_citys_slot():
    sentences = travel_sentences(2000, seed=1)
    assert sentences == travel_sentences(2000, seed=1) == read_tagged(sentences).examples
    slots = {"arrive": set(), "leave": set()}
    for tokens, tags, _ in sentences:
        for word, tag in zip(tokens, tags[1:], strict=False):
            if word in slots and tag != "O":
                slots[word].add(tag)
    assert slots == {"arrive": {"B-destination"}, "leave": {"B-departure"}}
