import numpy as np
import pandas as pd
import pytest

import rnnkit
from rnnkit.cli import main
from rnnkit.errors import DataError

OPTIONS = {"hidden": 9, "embedding": 7, "quiet": True, "threads": 1}


def machine(number, steps=30):
    """Its label is the sum of its last three loads."""
    load = np.random.default_rng(number).normal(size=steps)
    return pd.DataFrame(
        {"unit": number, "cycle": range(steps), "load": load, "label": np.convolve(load, [1, 1, 1])[:steps]}
    )


@pytest.fixture(scope="module")
def model():
    table = pd.concat(map(machine, range(16)), ignore_index=True)
    return rnnkit.train(
        "regress",
        table.assign(label=table.label.mask(table.index % 9 == 0)),
        epochs=25,
        learning_rate=0.03,
        dropout=0,
        **OPTIONS,
    )


def test_a_label_that_changes_gives_a_number_for_each_row_from_the_past_alone(model):
    table = machine(99)
    (result,), scores = model.predict(table), model.evaluate(table)
    assert scores["rmse"] == pytest.approx(np.sqrt(np.mean((table.label - result.values) ** 2)))
    assert scores["rmse"] < 0.3 * scores["constant_rmse"]
    assert scores["last_step_rmse"] == pytest.approx(abs(table.label.iloc[-1] - result.value))
    assert model.predict(table[:12])[0].values == pytest.approx(result.values[:12], abs=1e-5)
    assert model.evaluate(table.assign(label=1.0))["steps"] == 30


def test_each_row_of_a_table_gets_its_own_number(model, tmp_path):
    table = pd.concat([machine(50), machine(51)]).drop(columns="label")
    expected = [value for result in model.predict(table) for value in result.values]
    table[::-1].to_csv(tmp_path / "t.csv", index=False)
    model.save(tmp_path / "m.rnn")
    main(["predict", str(tmp_path / "m.rnn"), str(tmp_path / "t.csv"), "-o", str(tmp_path / "out.csv")])
    assert list(pd.read_csv(tmp_path / "out.csv").prediction) == pytest.approx(expected[::-1], abs=1e-4)


def test_one_long_series_and_labels_that_do_not_fit(model):
    table = machine(0, 600).drop(columns="unit")
    assert len(rnnkit.train("regress", table, epochs=1, **OPTIONS).predict(table)[0].values) == 600
    with pytest.raises(DataError, match="expected a number for each of 3 step"):
        model.evaluate([(np.zeros(3), [1, 2])])
    with pytest.raises(DataError, match="expected a number for each step"):
        model.evaluate([(np.zeros(3), 1)])
