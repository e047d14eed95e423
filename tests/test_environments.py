"""Layers and tasks in processes that are forked, restricted, or set up in an unusual way."""

import json
import multiprocessing
import os
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
from toy_tasks import SMALL, TEXTS, TOYS

import rnnkit


def results(task):
    """Trains a model. Gives it, and what it predicts, as text."""
    toy = TOYS[task]
    model = rnnkit.train(toy.task, toy.data[:12], **SMALL | {"epochs": 1})
    return model, repr(model.predict(toy.inputs))


def scores():
    """Of a tagger, of a model with convolutions, and of a layer by itself."""
    torch.manual_seed(0)
    found = rnnkit.nn.LSTM(3, 5)(torch.randn(4, 2, 3))[0].flatten().tolist()
    for task in "classify image", "tag":
        model, _ = results(task)
        found += [each.norm().item() for each in model.network.parameters()]
    return found


DENY_EXECUTABLE_MEMORY = """
import ctypes, sys
PR_SET_MDWE, REFUSE_EXEC_GAIN = 65, 1
if sys.platform != "linux" or ctypes.CDLL(None).prctl(PR_SET_MDWE, *map(ctypes.c_ulong, (REFUSE_EXEC_GAIN, 0, 0, 0))):
    sys.exit("unsupported")
"""
REMOVE_HOME = """
import os, pwd
for name in "HOME", "USER", "LOGNAME", "XDG_CACHE_HOME", "RNNKIT_CACHE":
    os.environ.pop(name, None)
pwd.getpwuid = {}.__getitem__
"""


@pytest.mark.parametrize("restriction", [DENY_EXECUTABLE_MEMORY, REMOVE_HOME], ids=["no execution", "no home"])
def test_a_restricted_process_gives_the_same_results(restriction, tmp_path):
    expected = scores()
    program = restriction + "import test_environments; print(test_environments.scores())"
    paths = os.pathsep.join(str(each) for each in (Path(rnnkit.__file__).parents[1], Path(__file__).parent))
    environment = os.environ | {"PYTHONPATH": paths, "TMPDIR": str(tmp_path)}
    child = subprocess.run(
        [sys.executable, "-c", program], env=environment, cwd=tmp_path, capture_output=True, text=True, check=False
    )
    if child.stderr.strip() == "unsupported":
        pytest.skip("needs Linux 6.3")
    assert (child.returncode, child.stderr) == (0, "")
    assert json.loads(child.stdout) == pytest.approx(expected, rel=1e-3, abs=1e-4)
    assert not [*tmp_path.glob("rnnkit*"), *tmp_path.glob("~")]


def in_forked_child(function):
    context = multiprocessing.get_context("fork")
    answers = context.Queue()
    child = context.Process(target=lambda: answers.put(function()), daemon=True)
    with warnings.catch_warnings(action="ignore"):
        child.start()
    try:
        return answers.get(timeout=60)
    finally:
        child.kill()


def test_a_layer_with_lengths_runs_in_a_forked_child(threads):
    threads(2)
    layer, x = rnnkit.nn.GRU(8, 64), torch.randn(40, 32, 8)

    def run():
        return layer(x, lengths=range(32))[0][0].flatten().tolist()

    expected = run()
    assert in_forked_child(run) == pytest.approx(expected, abs=1e-5)


def test_a_model_predicts_in_a_forked_child(threads):
    model, _ = results("tag")
    threads(2)

    def run():
        return [each.tags for each in model.predict(TEXTS * 40)]

    expected = run()
    assert in_forked_child(run) == expected


@pytest.fixture
def use_float64():
    yield lambda: torch.set_default_dtype(torch.float64)
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize("task", TOYS)
def test_the_default_dtype_does_not_reach_a_model(task, use_float64, tmp_path):
    expected, _ = results(task)
    use_float64()
    model, predictions = results(task)
    torch.testing.assert_close(model.network.state_dict(), expected.network.state_dict(), rtol=1e-3, atol=1e-3)
    model.save(tmp_path / "model")
    assert repr(rnnkit.load(tmp_path / "model").predict(TOYS[task].inputs)) == predictions
    assert torch.get_default_dtype() is torch.float64


def test_the_default_dtype_does_not_reach_sampling_or_export(use_float64, tmp_path):
    model, _ = results("lm")
    samples = model.sample(3, seed=1)
    model.save(tmp_path / "model")
    use_float64()
    model = rnnkit.load(tmp_path / "model")
    assert model.sample(3, seed=1) == samples
    model.export(tmp_path / "model.onnx")
    found, expected = (each.evaluate(TEXTS)["perplexity"] for each in (rnnkit.load(tmp_path / "model.onnx"), model))
    assert found == pytest.approx(expected, rel=1e-4)
