"""The linear model is solved, and stands alone where the recurrent layers add nothing."""

import numpy as np
import pytest
import torch

import rnnkit
from rnnkit.training import loop

RANDOM = np.random.default_rng(0)
BRIEF = {"epochs": 1, "learning_rate": 1e-9, "quiet": True}


def topics(count, labels):
    fillers = RANDOM.integers(50, size=(count, 3))
    return [(f"w{a} topic{n % labels} w{b} w{c}", f"label{n % labels}") for n, (a, b, c) in enumerate(fillers)]


def dense(matrix):
    result = np.zeros((len(matrix.indices.lengths), matrix.columns))
    np.add.at(result, (matrix.indices.row_ids(), matrix.indices.values), matrix.values)
    return result


def test_the_solver_sees_the_features_that_prediction_weighs():
    rows = [{"text": text, "size": float(n % 7), "label": label} for n, (text, label) in enumerate(topics(40, 3))]
    model = rnnkit.train("classify", rows, feature_column="size", **BRIEF)
    encoder, examples = model.network.encoder.eval(), model.examples(rows)
    inputs = model.task.batch(model.task.split([each.input for each in examples])).inputs
    items, terms = map(dense, encoder.linear_design(inputs))
    encoder.set_linear(weights := torch.randn(terms.shape[1] - 1, 3))
    expected = (items @ terms)[:, :-1] @ weights.numpy()
    np.testing.assert_allclose(encoder(inputs).linear_scores.detach(), expected, atol=1e-4)


def test_many_labels_need_no_gradient_descent():
    model = rnnkit.train("classify", topics(400, 70), hidden=4, **BRIEF)
    assert model.evaluate(topics(140, 70))["accuracy"] == 1
    assert model.options.layers == 1  # the user has asked for a size


def test_layers_that_add_nothing_are_dropped(tmp_path, capsys):
    model = rnnkit.train("classify", topics(400, 5), **BRIEF | {"quiet": False})
    assert "only the linear model is kept" in capsys.readouterr().err
    assert (model.network.stack, model.options.layers) == (None, 0)
    texts, labels = zip(*topics(20, 5), strict=True)
    model.save(tmp_path / "model.rnn")
    model.export(tmp_path / "model.onnx")
    for each in model, rnnkit.load(tmp_path / "model.rnn"), rnnkit.load(tmp_path / "model.onnx"):
        assert tuple(result.label for result in each.predict(list(texts))) == labels
    tuned = rnnkit.train("classify", topics(120, 6), start_from=model, quiet=True, epochs=20)
    assert tuned.evaluate(topics(30, 6))["accuracy"] > 0.9


def test_a_costly_network_that_never_helps_is_given_up(monkeypatch):
    monkeypatch.setattr(loop, "_IDLE_TOKENS", 2000)
    history = rnnkit.train("classify", topics(400, 5), **BRIEF | {"epochs": 50}).history
    assert (len(history.epochs), history.stopped) == (2, "the network added nothing to the linear model")


@pytest.mark.parametrize("refit", [False, True])
def test_refitting_learns_the_held_out_examples(refit):
    data = [("".join(RANDOM.choice(list("abcdefghij"), 8)), str(RANDOM.integers(4))) for _ in range(300)]
    model = rnnkit.train("classify", data, refit=refit, linear_cost=50, hidden=4, **BRIEF)
    assert (model.evaluate(data)["accuracy"] > 0.97) == refit
    assert model.history.best.score < 0.5
