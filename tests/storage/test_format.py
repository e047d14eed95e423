"""Committed model files still give their results, and altered ones are refused with a message."""

import json
import random
import warnings
from contextlib import suppress

import numpy as np
import pytest
from model_fixtures import FIXTURES, FOLDER, as_json, cases
from toy_tasks import SMALL, TEXTS

import rnnkit
from rnnkit.cli.output import info_lines
from rnnkit.saved import SavedModel
from rnnkit.storage import modelfile
from rnnkit.storage.modelfile import read_onnx, read_state, state_as_text, write_state
from rnnkit.tasks import TASKS
from rnnkit.training.checkpoint import Checkpoint

CASES = cases()


def assert_alike(found, expected, tolerance):
    if isinstance(expected, dict):
        assert found.keys() >= expected.keys()  # a result may have gained fields since its model was written
        found, expected = [found[key] for key in expected], list(expected.values())
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_alike(*pair, tolerance)
    else:
        assert found == (pytest.approx(expected, rel=tolerance, abs=tolerance) if type(expected) is float else expected)


def expected_results(model, case):
    """The recorded results, but for those of empty inputs, which had a label when they were recorded."""
    empty = {"classify": {"label": None, "labels": [], "probabilities": {}}, "regress": {"value": None}}
    empty |= {"tag": {"label": None, "tags": []}}
    return [
        empty.get(model.task.name, result) if isinstance(input, str | list | np.ndarray) and not len(input) else result
        for input, result in zip(case["inputs"], case["results"], strict=True)
    ]


COMMITTED = {
    f"{folder.name}/{name}": case for folder in sorted(FIXTURES.iterdir()) for name, case in cases(folder).items()
}


@pytest.mark.parametrize("name", COMMITTED)
def test_a_committed_model_gives_its_results_and_again_once_it_is_saved(name, tmp_path):
    models = [rnnkit.load(FIXTURES / name)]
    if name.endswith(".rnn"):
        models[0].save(tmp_path / "again.rnn")
        models.append(rnnkit.load(tmp_path / "again.rnn"))
    for model in models:
        results = as_json(model.predict(COMMITTED[name]["inputs"]))
        assert_alike(results, expected_results(model, COMMITTED[name]), 0.02 if model.int8 else 1e-3)


@pytest.mark.parametrize("path", sorted((FIXTURES / "format-1" / "exports").iterdir()), ids=lambda path: path.name)
def test_a_graph_that_version_1_exported_gives_the_results_of_its_model(path):
    case = COMMITTED[f"format-1/{path.stem}.rnn"]
    model = rnnkit.load(path)
    assert_alike(as_json(model.predict(case["inputs"])), expected_results(model, case), 1e-3)


def test_every_task_has_a_committed_model():
    assert {f"{task}.rnn" for task in TASKS} <= set(CASES)


def _hostile(value):
    """Other values for one of a state's."""
    yield from (None, "x", [], {}, -1, 0, 8192, 10**9, 10**30, 1e300, float("nan"), [[10**9]])
    if isinstance(value, np.ndarray):
        yield from (value[:0], value[1:], value[..., None], value.astype(np.float64), value.astype(np.int8))
        yield np.full_like(value, np.nan) if value.dtype.kind == "f" else ~value
    elif isinstance(value, list) and value:
        yield from (value[1:], value + value[:1], *([other, *value[1:]] for other in (None, 10**9, -1, "", [10**9])))
    elif isinstance(value, bool):
        yield not value
    elif isinstance(value, str):
        yield from ("lm", "subword", "BIO", "series", "hashed", "os:system")


def alterations(state, path=()):
    """The path and the new value of each way to alter a state. One of its weights stands for all."""
    for key, value in list(state.items())[: 1 if path[-1:] in [("weights",), ("best",), ("optimizer",)] else None]:
        yield from (((*path, key), other) for other in _hostile(value))
        if isinstance(value, dict):
            yield from alterations(value, (*path, key))


def altered(state, path, value):
    return state | {path[0]: altered(state[path[0]], path[1:], value) if path[1:] else value}


def use_altered(name, graph, state, path, value, file):
    """All that a user might do with the file either works, or raises an rnnkit.Error."""
    state = altered(state, path, value)
    file.unlink(missing_ok=True)
    if graph:
        file.write_bytes(graph + state_as_text(state, graph).encode())
    else:
        write_state(file, state)
    with warnings.catch_warnings(action="ignore"):
        try:
            model = rnnkit.load(file)
            list(info_lines(SavedModel.read(file)[0]))
            json.dumps(as_json(model.predict(CASES[name]["inputs"][:2])))
            if model.task.name in ("lm", "music"):
                model.sample(1, length=3)
        except rnnkit.Error as error:
            if "allocate" in str(error):
                raise


def read(name):
    return read_onnx(FOLDER / name) if name.endswith(".onnx") else (None, read_state(FOLDER / name))


@pytest.mark.parametrize("name", CASES)
def test_an_altered_model_with_a_fresh_checksum_gives_no_traceback(name, tmp_path):
    graph, state = read(name)
    of_task = [each for each in alterations(state) if each[0][0] == "task"]
    chosen = random.Random(name).sample(of_task, 12) + random.Random(name).sample(list(alterations(state)), 6)
    for path, value in chosen:
        use_altered(name, graph, state, path, value, tmp_path / name)


@pytest.mark.parametrize(
    ("name", "path", "value", "message"),
    [
        ("tag.rnn", "options/hidden", 10**9, "--hidden must be at most"),
        ("tag.rnn", "options/hidden", 4096, "the network would have"),
        ("tag.rnn", "task/tags", ["O", "O"], "distinct labels"),
        ("tag.rnn", "weights/head.crf.transitions", np.full(1, np.nan), "finite numbers"),
        ("tag.rnn", "name", "os:system", "custom task"),
        ("tag.onnx", "task/features/embedded/windows", [[10**9]], r"<= 64 .*embedded.windows"),
        ("keywords.rnn", "task/width", "3", "Expected `int`.*task.width"),
        ("translate.rnn", "task/target/longest", 10**9, "task.target.longest"),
        ("regress.rnn", "task/mean", float("nan"), "damaged"),
        ("regress-series.rnn", "task/features/preprocessor/channels", 0, ">= 1 .*preprocessor.channels"),
        ("classify-audio.rnn", "task/features/mean", np.zeros(3, np.float32), r"an array \(40,\)"),
        ("lm.rnn", "task/features/type", "media", "Invalid value 'media'"),
        ("lm.rnn", "task/extra", 1, "unknown field"),
    ],
)
def test_loading_names_what_is_wrong(name, path, value, message, tmp_path):
    use_altered(name, *read(name), path.split("/"), value, tmp_path / name)
    with pytest.raises(rnnkit.Error, match=f"{name}.*{message}"):
        rnnkit.load(tmp_path / name)


RUN = {"data": TEXTS[:8], "stream": True, "batch_tokens": 32, "window": 8, "checkpoint": "run", **SMALL}


def checkpoint_state(monkeypatch):
    """That of a run's last epoch."""
    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "due", True)
        rnnkit.train("lm", **RUN)
    return read_state("run")


def resume_altered(state, path, value):
    write_state("run", altered(state, path, value))
    with suppress(rnnkit.Error):
        rnnkit.train("lm", resume=True, **RUN)


def test_an_altered_checkpoint_with_a_fresh_checksum_gives_no_traceback(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = checkpoint_state(monkeypatch)
    for path, value in random.Random(0).sample(list(alterations(state)), 40):
        resume_altered(state, path, value)
    write_state("run", altered(state, ("checkpoint", "position", "epoch"), -1))
    with pytest.raises(rnnkit.ModelFileError, match=r"run: not a checkpoint .*>= 1 .*epoch"):
        rnnkit.train("lm", resume=True, **RUN)


@pytest.mark.parametrize(
    ("version", "message"),
    [
        (1, "run: this checkpoint is from an earlier rnnkit.* leave out --resume"),
        (modelfile.FORMAT_VERSION + 1, "run: .* upgrade rnnkit"),
    ],
)
def test_a_checkpoint_of_another_format_version_is_named_as_such_and_kept(version, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    state = checkpoint_state(monkeypatch)
    with monkeypatch.context() as patch:
        patch.setattr(modelfile, "FORMAT_VERSION", version)
        write_state("run", state)
    content = (tmp_path / "run").read_bytes()
    with pytest.raises(rnnkit.ModelFileError, match=message):
        rnnkit.train("lm", resume=True, **RUN)
    rnnkit.train("lm", **RUN)
    assert (tmp_path / "run.previous").read_bytes() == content
