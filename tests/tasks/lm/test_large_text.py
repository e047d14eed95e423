"""The route for corpora larger than memory, on small ones. The usual readers and tokenizers are the oracle."""

import gzip
import shutil

import numpy as np
import pytest
from toy_tasks import SMALL, TEXTS

import rnnkit
from rnnkit.inputs.text.vocabulary import END
from rnnkit.io import files
from rnnkit.io.readers import read_items, read_stream
from rnnkit.tasks.lm import large_text, token_file
from rnnkit.tasks.lm.task import LanguageModel
from rnnkit.training.preparation import prepare
from rnnkit.training.progress import Progress

ODD = ["  cafe\u0301, caf\u00e9!\t", "", " ", "\ufeff\u5317\u4eac <unk> a\u00a0b\u2028c \U0001f600", "it's 3.5  p.m."]
LINES = [line for number, text in enumerate(TEXTS) for line in (f"{text} {number}", ODD[number % len(ODD)])]


@pytest.fixture(autouse=True)
def _all_files_are_large(monkeypatch, tmp_path):
    monkeypatch.setattr(large_text, "cache_folder", lambda: tmp_path / "cache")
    monkeypatch.setattr(files, "_BLOCK_BYTES", 101)
    monkeypatch.setattr(token_file, "_MAX_CACHED_WORDS", 40)
    monkeypatch.setattr(large_text, "_MAX_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(large_text, "_PIECE_CHARACTERS", 40)
    monkeypatch.setattr(large_text, "_MAX_SAMPLED_PIECES", 50)
    monkeypatch.setattr(large_text, "_PIECES_PER_BLOCK", 3)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "text.txt").write_bytes(("\ufeff" + "\r\n".join(LINES)).encode())
    return tmp_path / "text.txt"


def prepared(path, valid=None, **options):
    return prepare(LanguageModel, path, valid, options, None, 1, Progress(quiet=True))


@pytest.mark.parametrize("unit", ["char", "word", "subword"])
def test_a_stream_gets_the_numbers_that_it_would_in_memory(path, unit):
    found = prepared(path, TEXTS, stream=True, unit=unit, vocabulary=60)
    tokens = found.task.features.tokenizer.split(*read_stream(path).examples)
    expected = found.task.features.encode([tokens]).values[:-1]
    assert found.batch.targets["next"].values.tolist() == expected.tolist()
    assert found.batch.inputs.values.tolist() == [END, *expected[:-1]]
    assert found.task.counts.tolist() == np.bincount(expected, minlength=len(found.task.counts)).tolist()


@pytest.mark.parametrize("unit", ["char", "word", "subword"])
def test_an_epoch_has_every_item_once_as_it_would_be_in_memory(path, unit):
    found = prepared(path, TEXTS, unit=unit)
    groups = found.batch.groups(100, np.random.default_rng(0))
    order = np.concatenate(groups)
    expected = found.task.batch(found.task.split(read_items(path).examples))
    assert sorted(order) == list(range(len(expected.inputs.lengths))) != list(order)
    for group in groups:
        ours, theirs = found.batch.take(group), expected.take(group)
        for own, other in (ours.inputs, theirs.inputs), (ours.targets["next"], theirs.targets["next"]):
            assert (own.values.tolist(), own.lengths.tolist()) == (other.values.tolist(), other.lengths.tolist())


def test_validation_items_are_not_trained_on(path):
    found = prepared(path, unit="char")
    assert len(found.batch.ends) - 1 + len(found.validation) == len(read_items(path).examples)
    text = "".join(found.task.features.vocabulary.decode(found.batch.targets["next"].values))
    numbered = [item for item in found.validation if item[-1].isdigit()]
    assert numbered
    assert not set(numbered) & set(text.split("</s>"))


def test_the_pieces_do_not_depend_on_how_the_file_is_stored(path, monkeypatch):
    def survey(path, encoding):
        text = large_text.LargeText(path, encoding, stream=True, hold_out=False, log=print)
        return text.sample.examples, text.checksum, text.scale

    sample, checksum, scale = survey(path, "utf-8")
    (packed := path.with_suffix(".gz")).write_bytes(gzip.compress("\n".join(LINES).encode("utf-16")))
    monkeypatch.setattr(files, "_BLOCK_BYTES", 17)
    assert survey(packed, "utf-16") == (sample, checksum, scale)
    assert scale > 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_run_neither_removes_nor_leaves_files_in_the_cache(path, stream):
    (own := path.parent / "cache/corpora/mine").mkdir(parents=True)
    path = path.rename(own / "text.txt")
    model = rnnkit.train("lm", path, stream=stream, **SMALL)
    assert model.history.epochs[-1].train_loss < model.history.epochs[0].train_loss
    assert sorted(own.parents[1].rglob("*")) == [own.parent, own, path]


def test_the_token_file_has_no_name_and_outlives_the_cache_folder(path):
    first = prepared(path, unit="char")
    expected = first.batch.inputs.values.tolist()
    assert not list((path.parent / "cache").iterdir())
    assert prepared(path, unit="char").batch.inputs.values.tolist() == expected
    shutil.rmtree(path.parent / "cache")
    assert first.batch.inputs.values.tolist() == expected


@pytest.mark.parametrize(("name", "stream"), [("genes.fasta", True), ("genes.txt", False)])
def test_large_fasta_is_still_read_as_fasta(tmp_path, name, stream):
    (tmp_path / name).write_text(">one gene\nACGTACGTACGTACGTACGTACGT\nacgt\n" * 9)
    assert set(prepared(tmp_path / name, stream=stream).task.features.vocabulary.tokens[2:]) - {"\n"} == set("ACGT")


def test_errors_for_only_new_long_lines_bad_bytes_and_blank_files(path, monkeypatch):
    with pytest.raises(rnnkit.OptionError, match="too many to keep"):
        rnnkit.train("lm", path, **SMALL).sample(only_new=True)
    monkeypatch.setattr("rnnkit.limits.CORPUS_ITEM_CHARACTERS", 200)
    cases = {b"a\n" + b"b" * 201: "line 2: .* use --stream", b"a\n" * 99 + b"\xff": "line 100: .*--encoding"}
    for content, message in (cases | {b" \n\n": "only blank lines"}).items():
        path.write_bytes(content)
        with pytest.raises(rnnkit.DataError, match=message):
            prepared(path)
