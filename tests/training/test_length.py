"""Validation decides how long a run is, and its last line says if more would help."""

from itertools import count

import numpy as np
import pytest
from toy_tasks import DATA

import rnnkit
from rnnkit.cli import main
from rnnkit.tasks.classify.task import Classify
from rnnkit.training.validation import Validation, Validator

TINY = {"hidden": 4, "embedding": 4, "batch_tokens": 10**6}


@pytest.fixture
def epochs_run(monkeypatch):
    """Trains with a plan of 8 epochs, and a validation loss that is a given function of the epoch."""
    monkeypatch.setattr(Classify, "defaults", staticmethod(lambda *_: {"epochs": 8}))

    def train(loss, **options):
        epochs = count(1)
        monkeypatch.setattr(Validator, "__call__", lambda *_, **__: Validation(value := loss(next(epochs)), 2 - value))
        model = rnnkit.train("classify", DATA["classify"], valid=DATA["classify"], **TINY, **options)
        return len(model.history.epochs)

    return train


def test_a_converged_run_keeps_to_its_plan(epochs_run, capsys):
    assert epochs_run(lambda epoch: 1 - 0.001 * epoch) == 8
    assert "still improving" not in capsys.readouterr().err


def test_a_run_goes_on_until_more_epochs_stop_paying(epochs_run):
    assert epochs_run(lambda epoch: 0.9 ** min(epoch, 9) - 0.001 * epoch) == 20  # 1.5 times 13


def test_a_run_that_never_converges_ends_with_advice(epochs_run, capsys):
    assert epochs_run(lambda epoch: 0.9**epoch) == 32
    assert capsys.readouterr().err.splitlines()[-1].endswith("try --epochs 64")


def test_given_epochs_are_exact(epochs_run, capsys):
    assert epochs_run(lambda epoch: 0.9**epoch, epochs=6) == 6
    assert capsys.readouterr().err.splitlines()[-1].endswith("try --epochs 12")


def test_the_last_line_says_that_random_labels_were_not_learned(tmp_path, capsys):
    random = np.random.default_rng(0)
    rows = "".join(f"w{a} w{b},{label % 2}\n" for a, b, label in random.integers(40, size=(600, 3)))
    (path := tmp_path / "random.csv").write_text("text,label\n" + rows)
    main(["train", "classify", str(path), "-o", str(tmp_path / "model.rnn"), "--epochs", "2"])
    assert "no better than always giving" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.parametrize(("good_enough", "attempts"), [(0.6, 2), (1.0, 3)])
def test_the_best_attempt_is_kept(monkeypatch, good_enough, attempts):
    scores, weights = [0.3, 0.7, 0.5], []

    def validate(self, last=False):
        weights.append(self._network.head.output.weight.detach().clone())
        return Validation(1.0, scores[len(weights) - 1])

    monkeypatch.setattr(Validator, "__call__", validate)
    monkeypatch.setattr(Classify, "good_enough", good_enough)
    model = rnnkit.train("classify", DATA["classify"], valid=DATA["classify"], epochs=1, attempts=3, **TINY)
    assert (len(weights), model.history.best.score) == (attempts, 0.7)
    assert [model.network.head.output.weight.equal(each) for each in weights[:2]] == [False, True]
