import numpy as np
import pytest
from toy_tasks import DATA, SMALL, TASKS, TEXTS

import rnnkit
from rnnkit.cli import main
from rnnkit.inputs.text.index import FeatureIndex
from rnnkit.storage.schema import from_state, to_state


@pytest.mark.parametrize("task", ["tag", "classify", "lm"])
def test_an_int8_model_is_smaller_and_scores_alike(task, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = rnnkit.train(task, DATA[task], **SMALL | {"hidden": 96, "embedding": 96})
    model.save("float.rnn")
    main(["quantize", "float.rnn", "-o", "int8.rnn"])
    main(["export", "float.rnn", "-o", "int8.onnx", "--int8"])
    metric = model.task.metric
    for name in "int8.rnn", "int8.onnx":
        assert (tmp_path / name).stat().st_size < (tmp_path / "float.rnn").stat().st_size / 3
        small = rnnkit.load(name)
        assert small.int8
        assert small.evaluate(DATA[task])[metric] == pytest.approx(model.evaluate(DATA[task])[metric], abs=0.02)
    small = rnnkit.load("int8.rnn")
    assert small.predict(TEXTS) == model.quantize().predict(TEXTS)
    assert small.backend._snapshot[1].precision == "int8"
    small.save("again.rnn")
    assert (tmp_path / "again.rnn").read_bytes() == (tmp_path / "int8.rnn").read_bytes()
    assert not rnnkit.train(task, DATA[task], start_from=small, epochs=1, quiet=True).int8


@pytest.mark.parametrize("task", ["regress", "keywords", "translate", "embed", "answer", "transcribe", "music"])
def test_int8_serves_every_task(task, tmp_path):
    toy = TASKS[task]
    model = rnnkit.train(task, toy.data, **SMALL | {"hidden": 32, "embedding": 32, "epochs": 1})
    model.quantize().save(tmp_path / "int8.rnn")
    small = rnnkit.load(tmp_path / "int8.rnn")
    small.export(tmp_path / "int8.onnx")
    assert len(small.predict(toy.inputs)) == len(toy.inputs)
    examples = model.examples(toy.data)
    batch = model.task.batch(model.task.split(list(map(model.task.input_of, examples))), examples)
    losses = [[], []]
    for each, found in zip((model, small), losses, strict=True):
        each.backend.predict(batch, model.task.decoding_class(), found)
    before, after = (sum(loss.total.item() for loss in found) for found in losses)
    assert after != before
    assert after == pytest.approx(before, rel=0.02)
    assert len(rnnkit.load(tmp_path / "int8.onnx").predict(toy.inputs)) == len(toy.inputs)


def test_a_short_index_finds_the_same_rows_and_grows():
    keys = np.random.default_rng(0).integers(2**64, size=3000, dtype=np.uint64)
    index = FeatureIndex.empty().extended(keys[:1000], np.arange(1000) * 100 + 1, 1000)
    short = from_state(to_state(index, int8=True), FeatureIndex)
    np.testing.assert_array_equal(short.counts, index.counts)
    np.testing.assert_array_equal(short.find(keys), index.find(keys))
    grown = from_state(to_state(short.extended(keys[500:2000], np.ones(1500), 5000)), FeatureIndex)
    assert len(grown) == 2001
    assert (grown.find(keys) > 0).tolist() == [True] * 2000 + [False] * 1000
