import copy
import pickle
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
from toy_tasks import DATA, SENTENCES, SMALL, TASKS, TEXTS, TOYS, FastWeights, Leaky

import rnnkit
from rnnkit import tasks as registry
from rnnkit.cells import CELLS
from rnnkit.storage.modelfile import read_state, write_state

# A cell's kernels are then compiled once for all tasks, decoders included.
ONE_SIZE = SMALL | {"embedding": SMALL["hidden"], "precision": "float32", "batch_tokens": 10_000, "dropout": 0}


def test_every_task_has_toy_data():
    assert set(TASKS) == set(registry.TASKS)


@pytest.mark.parametrize("toy", TOYS)
def test_a_saved_model_is_the_same_model(toy, tmp_path):
    task, data, inputs = TOYS[toy]
    model = rnnkit.train(task, data, layers=2, deep_output=1, **SMALL)
    model.save(tmp_path / "model.rnn")
    loaded = rnnkit.load(tmp_path / "model.rnn")
    expected = model.predict(inputs)
    assert len(expected) == len(inputs)
    for twin in loaded, copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert twin.predict(inputs) == expected
    assert loaded.evaluate(data) == model.evaluate(data)
    assert (loaded.options, loaded.history.epochs) == (model.options, model.history.epochs)
    assert loaded.history.gradient_norms == pytest.approx(model.history.gradient_norms)
    assert loaded.predict([]) == []
    assert len(loaded.network.deep) == 1


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize("cell", [*CELLS, FastWeights])
def test_every_cell_trains_in_every_task(cell, task, compiled_runs):
    data = TASKS[task].data[:12]
    epochs = rnnkit.train(task, data, valid=data, cell=cell, **ONE_SIZE).history.epochs
    assert "backward" in compiled_runs
    assert epochs[-1].valid_loss < epochs[0].valid_loss  # the training loss has the noise of augmentation


def test_a_users_cell(tmp_path, compiled_runs):
    model = rnnkit.train("tag", SENTENCES, cell=Leaky, **SMALL)
    assert "backward" in compiled_runs
    model.save(tmp_path / "model.rnn")
    assert rnnkit.load(tmp_path / "model.rnn", cell=Leaky).predict(TEXTS) == model.predict(TEXTS)
    with pytest.raises(rnnkit.Error, match=r"own cell Leaky.*cell=TheClass"):
        rnnkit.load(tmp_path / "model.rnn")
    with pytest.raises(rnnkit.Error, match="trained with cell Leaky, not with gru"):
        rnnkit.load(tmp_path / "model.rnn", cell=CELLS["gru"])


@pytest.mark.parametrize(
    ("task", "options", "message"),
    [
        ("tagg", {}, "no task 'tagg'"),
        ("tag", {"hiden": 3}, "did you mean 'hidden'"),
        ("tag", {"hidden": 0}, "--hidden must be at least 1"),
        ("tag", {"hidden": 10**7}, "--hidden must be at most 8192"),
        ("tag", {"hidden": 2.5}, "--hidden must be a whole number"),
        ("tag", {"minutes": float("nan")}, "--minutes must be a number"),
        ("tag", {"dropout": 1}, "--dropout must be below 1"),
        ("tag", {"unit": "byte"}, "one of word, char, subword"),
        ("tag", {"cell": "ltsm"}, "no cell 'ltsm'"),
        ("tag", {"balance": True}, "--balance is for classify"),
        ("lm", {"bidirectional": True}, "cannot be --bidirectional"),
    ],
)
def test_bad_options_are_named(task, options, message):
    with pytest.raises(rnnkit.OptionError, match=message):
        rnnkit.train(task, DATA.get(task, []), quiet=True, **options)


def test_weights_that_do_not_fit_are_a_model_file_error(tmp_path):
    rnnkit.train("tag", SENTENCES, **SMALL).save(tmp_path / "model.rnn")
    state = read_state(tmp_path / "model.rnn")
    state["weights"]["head.crf.transitions"] = np.zeros(1, np.float32)
    write_state(tmp_path / "model.rnn", state)
    with pytest.raises(rnnkit.ModelFileError, match="not a model that this version"):
        rnnkit.load(tmp_path / "model.rnn")


def test_help_and_the_lower_layers_do_not_import_torch():
    code = (
        "import sys, rnnkit.cli, rnnkit.cli.output; rnnkit.cli.main(['train', '--help']); print('torch' in sys.modules)"
    )
    output = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert "--minutes" in output
    assert output.endswith("False\n")


def test_replaced_options_are_saved_and_whole_epochs_stay_integers(tmp_path):
    model = rnnkit.train("tag", SENTENCES, **SMALL)
    model.options = replace(model.options, text_column="body")
    model.save(tmp_path / "model.rnn")
    loaded = rnnkit.load(tmp_path / "model.rnn")
    assert loaded.options.text_column == model.quantize().options.text_column == "body"
    assert loaded.history.epochs[loaded.history.best_epoch - 1] == model.history.best
