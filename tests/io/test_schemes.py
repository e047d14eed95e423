from itertools import pairwise, product

import pytest

from rnnkit.io.schemes import Chunk, Scheme

CHUNKS = [Chunk(0, 3, "ARGM-LOC"), Chunk(3, 4, "ARGM-LOC"), Chunk(5, 7, "X")]
WRITTEN = {
    "BIO": "B-@ I-@ I-@ B-@ O B-X I-X",
    "IOB1": "I-@ I-@ I-@ B-@ O I-X I-X",
    "IOE2": "I-@ I-@ E-@ E-@ O I-X E-X",
    "BIOES": "B-@ I-@ E-@ S-@ O B-X E-X",
    "BIOE": "B-@ I-@ E-@ B-@ O B-X E-X",
    "BMES": "B-@ M-@ E-@ S-@ O B-X E-X",
    "BMEWO": "B-@ M-@ E-@ W-@ O B-X E-X",
    "BILOU": "B-@ I-@ L-@ U-@ O B-X L-X",
    "BIO B_*": "B_@ I_@ I_@ B_@ O B_X I_X",
    "BIO b-*": "b-@ i-@ i-@ b-@ o b-X i-X",
    "BIO *-B": "@-B @-I @-I @-B O X-B X-I",
}


@pytest.mark.parametrize("name", WRITTEN)
def test_each_scheme_is_detected_read_and_written(name):
    tags = WRITTEN[name].replace("@", "ARGM-LOC").split()
    scheme = Scheme.detect([tags])
    assert scheme == Scheme(name)
    assert scheme.spans(tags) == CHUNKS
    assert scheme.tags(CHUNKS, 7) == tags


@pytest.mark.parametrize(
    ("tags", "name"),
    [
        ("B I O B", "BIO"),
        ("B M E S B E", "BMES"),
        ("I-PER I-PER O I-LOC", "IO"),
        ("PER PER O O O LOC", "unprefixed"),
        ("INTJ VERB SYM ADP", "plain"),
        ("E E I I E", "plain"),
        ("E B B E E", "plain"),
        ("B-NP I-NP VERB", "plain"),
        ("O O", "plain"),
    ],
)
def test_no_letter_is_lost(tags, name):
    scheme = Scheme.detect([tags.split()])
    assert scheme.name == name
    assert scheme.tags(scheme.spans(tags.split()), len(tags.split())) == tags.split()


def test_all_the_tags_decide():
    assert Scheme.detect([["B-X", "O"]] * 5000 + [["B-X", "L-X"], ["U-X"]]).name == "BILOU"
    assert Scheme.detect([["B-X", "I-X"]] * 20 + [["O", "I-X"]]).name == "BIO"


@pytest.mark.parametrize("name", [*WRITTEN, "IO", "unprefixed", "plain"])
def test_the_legal_sequences_are_those_that_spans_can_give(name):
    scheme = Scheme(name)
    tagset = scheme.tagset(["X", "Y"])
    first, follows, last = scheme.allowed(tagset)
    for length in (1, 2, 3):
        for path in product(range(len(tagset)), repeat=length):
            tags = [tagset[index] for index in path]
            legal = first[path[0]] and last[path[-1]] and all(follows[pair] for pair in pairwise(path))
            assert legal == (scheme.tags(scheme.spans(tags), length) == tags), tags


def test_a_foreign_tag_is_a_span_that_nothing_matches():
    assert Scheme("BIO").spans(["B-X", "VERB", "I-X"]) == [(0, 1, "X"), (1, 2, "VERB"), (2, 3, "X")]
