"""A mutated file gives a result or an rnnkit.Error: never another exception, nor a warning."""

from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import rnnkit
from fuzz.targets import TARGETS, WORDS

INSERTS = st.sampled_from([b"", *WORDS]) | st.binary(max_size=2)
EDITS = st.lists(st.tuples(st.integers(0, 4095), st.integers(0, 4), INSERTS), min_size=1, max_size=3)


@pytest.mark.parametrize("name", TARGETS)
def test_each_seed_is_a_file_that_some_reader_accepts(name, folder):
    target, accepted = TARGETS[name], set()
    for case in target.cases:
        with suppress(rnnkit.Error):
            target.read(case, folder)
            accepted.add(target.seeds[case[0]])
    assert accepted == set(target.seeds) != set()


@pytest.mark.parametrize("name", TARGETS)
@settings(derandomize=True, deadline=None, max_examples=120)
@given(pick=st.integers(0, 999), edits=EDITS)
def test_a_mutated_seed_is_read_or_refused(name, folder, pick, edits):
    target = TARGETS[name]
    case = target.cases[pick % len(target.cases)]
    content = bytearray(case[3:])
    for place, cut, insert in edits:
        place %= len(content) + 1
        content[place : place + cut] = insert
    target.run(case[:3] + content, folder)
