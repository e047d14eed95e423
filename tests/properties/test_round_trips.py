"""What another writer writes is read back the same."""

import bz2
import csv
import gzip
import io
import json
import lzma
import textwrap

import numpy as np
import safetensors.numpy
import symusic
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, arrays
from seqeval.metrics.sequence_labeling import get_entities

from rnnkit.inputs.text.vectors import read_vectors
from rnnkit.io import readers
from rnnkit.io.inputs import read_inputs
from rnnkit.io.schemes import Scheme
from rnnkit.storage.modelfile import read_state, write_state
from rnnkit.tasks.answer.reader import read_questions
from rnnkit.tasks.music.reader import read_pieces
from rnnkit.tasks.transcribe.reader import read_utterances
from rnnkit.tasks.translate.reader import read_pairs

seeded = settings(derandomize=True, deadline=None, max_examples=30)


def some(values, most=4, **options):
    return st.lists(values, min_size=1, max_size=most, **options)


def texts(inside):
    """With no space at either end, where readers drop it."""
    first, last = st.sampled_from("a#é中\"'"), st.sampled_from('z"!')
    return st.builds("{}{}{}".format, first, st.text(inside, max_size=6), last)


AWKWARD = "ab,;|\\\"'\xa0\x0c\x85\u2028é中😀"
WORD, LINE, TEXT = texts(AWKWARD), texts(AWKWARD + " "), texts(AWKWARD + " \t\n")
NAME = st.text("abc", min_size=1, max_size=3)
NUMBER = st.floats(-(2.0**100), 2.0**100, width=32)
SERIES = st.integers(1, 3).flatmap(
    lambda channels: some(arrays("f8", st.tuples(st.integers(2, 4), st.just(channels)), elements=NUMBER), 3)
)
TAGS = st.sampled_from(["O", "B-a", "I-a", "B-b-c", "I-b-c"])
SENTENCES = some(some(st.tuples(WORD, TAGS)), 3)

COMPRESSORS = {"": bytes, ".gz": gzip.compress, ".bz2": bz2.compress, ".xz": lambda data: lzma.compress(data, preset=0)}
FORM = st.tuples(
    st.sampled_from(["", "\ufeff"]), st.sampled_from(["\n", "\r\n", "\r"]), st.sampled_from([*COMPRESSORS])
)
"""A byte-order mark, a line end and a compression."""


def written(path, text, form):
    mark, line_end, suffix = form
    path = path.with_name(path.name + suffix)
    path.write_bytes(COMPRESSORS[suffix]((mark + text.replace("\n", line_end)).encode()))
    return path


@st.composite
def tables(draw, names, rows):
    """The rows, and a function that writes them as CSV or as JSON, with the columns in any order."""
    rows, order, form = draw(rows), draw(st.permutations(names)), draw(FORM)
    objects = [dict(zip(names, row, strict=True)) for row in rows]
    suffix, text = draw(st.sampled_from(["csv", "jsonl", "json"])), io.StringIO()
    if suffix == "csv":
        quoting = draw(st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]))
        writer = csv.DictWriter(
            text, order, delimiter=draw(st.sampled_from(",;")), quoting=quoting, lineterminator="\n"
        )
        writer.writeheader()
        writer.writerows(objects)
    elif suffix == "jsonl":
        escaped = draw(st.booleans())
        text.writelines(json.dumps({key: each[key] for key in order}, ensure_ascii=escaped) + "\n" for each in objects)
    else:
        json.dump(objects, text, indent=1)
    return rows, lambda folder: written(folder / f"table.{suffix}", text.getvalue(), form)


@seeded
@given(tables(["text", "label"], some(st.tuples(TEXT, LINE))))
def test_labelled_texts_and_inputs(folder, table):
    rows, write = table
    assert readers.read_labelled(path := write(folder)).examples == [(text, (label,)) for text, label in rows]
    assert [text for chunk in read_inputs([path]) for text in chunk] == [text for text, _ in rows]


@seeded
@given(tables(["text", "score"], some(st.tuples(TEXT, NUMBER))))
def test_scored_texts(folder, table):
    rows, write = table
    assert readers.read_scored(write(folder)).examples == rows


@seeded
@given(tables(["text", "keywords"], some(st.tuples(TEXT, st.lists(LINE, max_size=3, unique=True)))))
def test_keywords(folder, table):
    rows, write = table
    assert readers.read_keyworded(write(folder)).examples == rows


@seeded
@given(tables(["source", "target"], some(st.tuples(TEXT, LINE), unique_by=lambda row: row[0])))
def test_pairs(folder, table):
    rows, write = table
    assert read_pairs(write(folder)).examples == [(source, (target,)) for source, target in rows]


@seeded
@given(tables(["audio", "text"], some(st.tuples(NAME.map("clips/{}.wav".format), some(NAME).map(" ".join)))))
def test_transcripts(folder, table):
    rows, write = table
    assert read_utterances(write(folder)).examples == [(folder / name, text) for name, text in rows]


@seeded
@given(
    tables(
        ["context", "question", "choices", "answer"], some(st.tuples(NAME, TEXT, st.just(["a", "b, c"]), st.just("a")))
    )
)
def test_questions(folder, table):
    rows, write = table
    expected = [(question, (text,), "text", tuple(choices), (answer,)) for text, question, choices, answer in rows]
    assert read_questions(write(folder)).examples == expected


@seeded
@given(some(some(st.tuples(LINE, st.none() | WORD)), 3), FORM)
def test_babi_stories(folder, stories, form):
    lines, expected = [], []
    for story in stories:
        told = ["It began."]
        lines.append("1 It began.")
        for number, (text, answer) in enumerate([*story, ("Why", "so")], 2):
            lines.append(f"{number} {text}" + (f"? \t{answer}\t1" if answer else ""))
            if answer:
                expected.append((f"{text}?", told.copy(), answer))
            else:
                told.append(text)
    found = read_questions(written(folder / "stories.txt", "\n".join(lines), form)).examples
    assert [(each.question, each.answers) for each in found] == [(text, (answer,)) for text, _, answer in expected]
    assert [" ".join(each.context).split() for each in found] == [" ".join(told).split() for _, told, _ in expected]


@seeded
@given(some(LINE), FORM)
def test_plain_lines(folder, lines, form):
    path = written(folder / "lines.txt", text := "\n".join(lines), form)
    assert readers.read_items(path).examples == lines
    assert readers.read_stream(path).examples == [text + "\n"]


@seeded
@given(some(st.tuples(LINE, some(WORD, 2, unique=True).map(tuple))), FORM)
def test_fasttext_lines(folder, rows, form):
    text = "".join("".join(f"__label__{label} " for label in labels) + f"{text}\n" for text, labels in rows)
    assert readers.read_labelled(written(folder / "lines.txt", text, form)).examples == rows


@seeded
@given(SENTENCES, st.sampled_from(["{1} {2}", "{1}\tNN\t{2}", "{0}\t{1}\t_\t{2}" + "\t_" * 6]), FORM)
def test_conll_and_its_spans(folder, sentences, row, form):
    blocks = ("".join(row.format(number, *pair) + "\n" for number, pair in enumerate(each, 1)) for each in sentences)
    found = readers.read_tagged(written(folder / "tags.conll", "\n".join(blocks), form)).examples
    assert [list(zip(each.tokens, each.tags, strict=True)) for each in found] == sentences
    scheme = Scheme.detect([["B-a", "I-a"], *(each.tags for each in found)])
    for each in found:
        assert [(label, start, end - 1) for start, end, label in scheme.spans(each.tags)] == get_entities(each.tags)


@seeded
@given(some(st.tuples(st.text("ACGTNacgtn*", min_size=1, max_size=30), NAME)), st.integers(1, 12), FORM)
def test_fasta(folder, rows, width, form):
    text = "".join(f">a name label={label}\n{textwrap.fill(sequence, width)}\n" for sequence, label in rows)
    found = readers.read_labelled(written(folder / "genes.fa", text, form)).examples
    assert found == [(sequence.upper(), (label,)) for sequence, label in rows]


@seeded
@given(SERIES, FORM)
def test_series_in_each_format(folder, series, form):
    items = [(str(number), steps.tolist()) for number, steps in enumerate(series)]
    channels = "xyz"[: series[0].shape[1]]
    padded = np.stack([np.pad(each, ((0, 4 - len(each)), (0, 0)), constant_values=np.nan) for each in series])
    np.savez_compressed(folder / "series.npz", x=padded, y=np.arange(len(series)))
    uea, wide, narrow = ["@classLabel true 0 1 2", "@data"], [f"id,label,time,{','.join(channels)}"], []
    for label, steps in items:
        uea.append(":".join([*(",".join(map(repr, channel)) for channel in zip(*steps, strict=True)), label]))
        for time, step in reversed(list(enumerate(steps))):
            start = f"{label},{label},{time},"
            wide.append(start + ",".join(map(repr, step)))
            narrow += [f"{start}{name},{value!r}" for name, value in zip(channels, step, strict=True)]
    files = {"series.ts": uea, "wide.csv": wide, "narrow.csv": ["id,label,time,channel,value", *narrow]}
    for path in folder / "series.npz", *(written(folder / name, "\n".join(files[name]), form) for name in files):
        found = readers.read_labelled(path).examples
        assert [(*each.labels, each.input.tolist()) for each in found] == items


@seeded
@given(some(st.lists(st.sets(st.integers(0, 127), max_size=4).map(sorted), max_size=5), 3), FORM)
def test_piano_rolls(folder, rolls, form):
    rolls = [[*roll, [60], []] for roll in rolls]
    pieces = read_pieces(written(folder / "rolls.json", json.dumps(rolls, indent=1), form)).examples
    assert [piece.roll() for piece in pieces] == rolls


NOTE = st.tuples(st.integers(0, 5000), st.integers(1, 5000), st.integers(0, 127), st.integers(1, 127))


@seeded
@given(some(NOTE, 8, unique_by=lambda note: note[2]), st.integers(0, 127), st.sampled_from([24, 96, 960]))
def test_midi(folder, notes, program, ticks):
    score, track = symusic.Score(ticks), symusic.Track(program=program)
    track.notes.extend([symusic.Note(*note) for note in notes])
    score.tracks.append(track)
    score.dump_midi(folder / "piece.mid")
    (piece,) = read_pieces(folder / "piece.mid").examples
    expected = [(start / ticks, length / ticks, pitch, velocity, program) for start, length, pitch, velocity in notes]
    assert sorted(piece.notes.tolist()) == sorted(expected)


@seeded
@given(some(WORD, 5, unique=True), st.integers(2, 4), st.integers(-37, 37), st.booleans(), FORM)
def test_word_vectors_at_any_scale(folder, words, size, power, counted, form):
    words = ["first", *words]
    table = np.random.default_rng(len(words)).normal(size=(len(words), size))
    lines = [" ".join([word, *map(str, row * 10.0**power)]) for word, row in zip(words, table, strict=True)]
    text = "\n".join([f"{len(words)} {size}"] * counted + lines)
    centred = table - table.mean(axis=0)
    found = read_vectors(written(folder / "vectors.txt", text, form)).embed(words)
    np.testing.assert_allclose(found, centred / centred.std(), atol=0.01)


ARRAY = arrays(st.sampled_from(["f4", "f2", "i1", "u1", "i8", "?"]), array_shapes(min_dims=0, min_side=0, max_side=3))
VALUE = st.none() | st.integers() | st.floats() | st.text(st.characters(), max_size=4) | st.lists(TEXT, max_size=2)


@seeded
@given(st.dictionaries(NAME, ARRAY, max_size=3), st.dictionaries(TEXT, VALUE, max_size=3))
def test_the_model_file_also_in_another_reader(folder, weights, options):
    write_state(path := folder / "model.rnn", {"network": {"weights": weights}, "options": options})
    state, other = read_state(path), safetensors.numpy.load(path.read_bytes())
    assert json.dumps(state["options"]) == json.dumps(options)
    assert state["network"]["weights"].keys() == weights.keys()
    for name, array in weights.items():
        for found in state["network"]["weights"][name], other[f"network/weights/{name}"]:
            np.testing.assert_array_equal(found, array, strict=True)
