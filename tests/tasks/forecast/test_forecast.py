import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import rnnkit
from rnnkit.cli import main
from rnnkit.errors import DataError, OptionError
from rnnkit.tasks.forecast.anomalies import THRESHOLD
from rnnkit.tasks.forecast.scaling import scaled

OPTIONS = {"horizon": 7, "hidden": 9, "embedding": 7, "quiet": True, "threads": 1}
DAYS = pd.date_range("2023-01-02", periods=300)


def shop(number):
    """Sales with a weekly season, which double on the days of an offer."""
    random = np.random.default_rng(number)
    offer = random.random(len(DAYS)) < 0.2
    usual = (number + 2) * 20 * random.uniform(0.6, 1.4, 7)[DAYS.day_of_week]
    sales = usual * (1 + offer) * random.normal(1, 0.05, len(DAYS))
    kind = np.where(offer, "offer", "none")
    return pd.DataFrame({"shop": f"s{number}", "date": DAYS, "sales": sales, "kind": kind, "visits": sales // 3})


WHOLE = pd.concat(map(shop, range(12)), ignore_index=True)
PAST = WHOLE[WHOLE.date < DAYS[230]]
FUTURE = WHOLE[WHOLE.date >= DAYS[230]][["shop", "date", "kind"]]


@pytest.fixture(scope="module")
def model():
    return rnnkit.train("forecast", PAST, known_column="kind", feature_column="visits", learning_rate=0.02, **OPTIONS)


@pytest.fixture(scope="module")
def plain():
    return rnnkit.train("forecast", PAST, epochs=2, **OPTIONS)


def test_known_columns_are_used_and_the_intervals_cover(model):
    scores = model.evaluate(WHOLE)
    assert scores["forecasts"] == 12 * 10
    assert scores["mase"] < 0.3 * scores["seasonal_naive_mase"]
    assert 0.7 < scores["coverage_80"] < 0.9
    assert scores["members"]["network"]["weight"] > 0.8


def test_the_scores_are_those_of_the_forecasts(model):
    errors, naive, relative, covered = [], [], [], []
    for result in model.predict(PAST, future=FUTURE):
        values = WHOLE[WHOLE.shop == result.id].sales.to_numpy()
        true, scale = values[230:237], np.abs(values[7:230] - values[:223]).mean()
        assert result.times == list(DAYS[230:237])
        assert result.values == result.quantiles[0.5]
        assert (np.diff(list(result.quantiles.values()), axis=0) >= 0).all()
        errors.append(np.abs(true - result.values) / scale)
        naive.append(np.abs(true - values[223:230]) / scale)
        relative.append(200 * np.abs(true - result.values) / (true + result.values))
        covered.append((result.quantiles[0.1] <= true) & (true <= result.quantiles[0.9]))
    scores = model.evaluate(WHOLE[WHOLE.date < DAYS[237]])
    found = [scores[name] for name in ("mase", "seasonal_naive_mase", "smape", "coverage_80")]
    assert found == pytest.approx(np.mean([errors, naive, relative, covered], axis=(1, 2)))


def test_nothing_before_a_change_of_the_future_moves(model):
    """The values and the column that is known only for the past change from day 251 on."""
    changed, is_later = WHOLE.copy(), WHOLE.date >= DAYS[251]
    changed.loc[is_later, ["sales", "visits"]] *= -30

    def before_the_change(table):
        windows = [each for each in model.examples(table) if each.origin <= 251]
        scaling = model.task.features.encode(windows).scaling
        forecasts = [each.rows for each in model.assess(windows)[0]]
        return (
            forecasts,
            *scaling,
            [each.scale for each in windows],
            [each.scores[:251] for each in model.anomalies(table)],
        )

    for one, other in zip(before_the_change(WHOLE), before_the_change(changed), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-5, atol=1e-6)
    assert model.anomalies(changed)[0].scores[251] > 100


def test_validation_does_not_reach_the_weights():
    changed = PAST.assign(sales=PAST.sales.where(PAST.date < DAYS[207], 1.0))  # the last tenth is held out
    one, other = (rnnkit.train("forecast", each, epochs=1, refit=False, **OPTIONS) for each in (PAST, changed))
    np.testing.assert_array_equal(one.task.ridge.weights, other.task.ridge.weights)
    for name, weights in one.network.state_dict().items():
        assert weights.equal(other.network.state_dict()[name])


def test_the_future_may_be_in_the_table_and_a_missing_row_is_named(model):
    expected = model.predict(PAST, future=FUTURE)
    assert model.predict(pd.concat([PAST, FUTURE])) == expected
    assert model.predict(PAST, future=FUTURE[FUTURE.shop == "s0"].drop(columns="shop"))[0] == expected[0]
    with pytest.raises(DataError, match="'kind' for the series 's3' at 2023-08-22; 1 of its next 7 steps"):
        model.predict(PAST, future=FUTURE[(FUTURE.shop != "s3") | (FUTURE.date != "2023-08-22")])
    with pytest.raises(DataError, match=r"'s0' at 2023-08-20; 7 of .* --future"):
        model.predict(PAST)
    with pytest.raises(DataError, match="expected the column 'visits'"):
        model.predict(PAST.drop(columns="visits"), future=FUTURE)


def test_short_new_constant_and_sparse_series(plain):
    random, gap = np.random.default_rng(0), [np.nan] * 200
    series = {"one": [4.0], "few": [3, 9, 4], "flat": [2.5] * 30, "zeros": [0] * 30, "old": [5, 6, 7, *gap]}
    series |= {"counts": random.poisson(0.2, 90), "falling": np.linspace(50, 0, 40), "far": 1e9 + np.arange(42) % 7}
    series |= {"cold": -20 + random.normal(size=40)}
    table = pd.concat(pd.DataFrame({"shop": id, "date": DAYS[: len(own)], "sales": own}) for id, own in series.items())
    results = {each.id: np.array(list(each.quantiles.values())) for each in plain.predict(table)}
    assert all(np.isfinite(own).all() and (own.min() >= 0 or id == "cold") for id, own in results.items())
    assert (results["flat"] == 2.5).all()
    assert (results["zeros"] == 0).all()
    assert results["one"][0, 0] < 4 < results["one"][-1, 0]
    for id, expected, tolerance in ("old", 6, 2), ("far", 1e9 + np.arange(7), 1), ("cold", -20, 2), ("counts", 0, 0):
        assert results[id][4] == pytest.approx(expected + np.zeros(7), abs=tolerance), id


def test_a_series_that_starts_late_is_trained_on_from_its_first_value(plain):
    late = plain.task.split(plain.task.check_inputs(shop(0).assign(sales=shop(0).sales.mask(DAYS[280] > DAYS))))
    batch = plain.task.training_batch(late, late.inputs, plain.options)
    assert batch.take(batch.groups(700)[0]).inputs.observed.any(axis=1).all()


def test_scaling_is_undone_exactly():
    values = np.random.default_rng(0).uniform(0, 9, (4, 30)) - [[0], [0], [5], [1e6]]
    values[1, :15] = np.nan
    scaling = scaled(values[:, :24], np.array([True, True, False, False]), 4, 6, False).scaling
    np.testing.assert_allclose(
        scaling.values(scaling.residuals(values[:, 24:])[:, None])[:, 0], values[:, 24:], atol=1e-4
    )


def test_a_table_that_does_not_suit_the_model_is_refused(plain):
    with pytest.raises(DataError, match="expected rows every day, found them 7 steps apart"):
        plain.predict(PAST[PAST.date.dt.day_of_week == 0])
    with pytest.raises(DataError, match="expected a column of dates"):
        plain.predict([1, 2, 3])
    with pytest.raises(DataError, match="rows of training followed by the new ones"):
        plain.evaluate(WHOLE[WHOLE.date.between(DAYS[230], DAYS[236])])
    assert "scored on steps trained on" in next(iter(plain.evaluate(PAST)["changed"]))


def test_anomalies_are_found_and_normal_series_have_few(model):
    table = WHOLE.copy()
    table.loc[100, "sales"] *= 3
    table.loc[250:254, "sales"] *= 0.3
    table.loc[40, "sales"] = np.nan
    odd, *normal = model.anomalies(table)
    assert odd.times == list(DAYS)
    assert (odd.scores[40], odd.values[40]) == (0, None)
    worst = sorted(odd.spans, key=lambda span: span.score)[-2:]
    assert sorted((span.start, span.end) for span in worst) == [(DAYS[100], DAYS[100]), (DAYS[250], DAYS[254])]
    assert np.mean([np.greater(each.scores, THRESHOLD) for each in normal]) < 0.003
    with pytest.raises(OptionError, match="only a model for forecast can find anomalies"):
        rnnkit.train("regress", [("a", 1), ("b", 2)], epochs=1, quiet=True).anomalies(table)


def test_training_goes_on_from_a_model_with_other_series(plain):
    tuned = rnnkit.train("forecast", shop(20), start_from=plain, epochs=1, quiet=True)
    assert tuned.task.sizes is plain.task.sizes
    assert {"s0", "s20"} <= tuned.task.ends.indices.keys()
    with pytest.raises(OptionError, match="--horizon is 3, but the model to start from has 7"):
        rnnkit.train("forecast", PAST, start_from=plain, horizon=3)


def test_the_commands(model, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model.save("m.rnn")
    for name, table in {"past": PAST, "whole": WHOLE, "future": FUTURE}.items():
        table[table.shop == "s0"].assign(shop="=s0").to_csv(f"{name}.csv", index=False)

    def run(command):
        main(command.split())
        return capsys.readouterr().out

    predict, (expected,) = "predict m.rnn past.csv --future future.csv", model.predict("past.csv", future="future.csv")
    assert json.loads(run(f"{predict} --json"))["quantiles"]["0.9"] == expected.quantiles[0.9]
    assert run(predict).startswith("shop\ttime\tprediction\tq0.025")
    for suffix in "csv", "csv", "jsonl", "parquet", "png":
        run(f"{predict} -o out.{suffix}")
    for written in pd.read_csv("out.csv"), pd.read_json("out.jsonl", lines=True), pd.read_parquet("out.parquet"):
        assert list(written.prediction) == pytest.approx(expected.values)
        assert list(pd.to_datetime(written.time)) == expected.times
    assert pd.read_csv("out.csv").shop[0] == "'=s0"
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    assert "seasonal_naive_mase" in run("test m.rnn whole.csv")
    run("anomalies m.rnn whole.csv -o scores.csv")
    assert list(pd.read_csv("scores.csv").score) == pytest.approx(model.anomalies("whole.csv")[0].scores)


def test_an_exported_forecaster_needs_no_pytorch(model, tmp_path):
    model.export(tmp_path / "m.onnx")
    pd.concat([PAST, FUTURE]).to_csv(tmp_path / "t.csv", index=False)
    program = (
        "import sys, rnnkit; print(rnnkit.load('m.onnx').predict('t.csv')[3].values); assert 'torch' not in sys.modules"
    )
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path)
    assert json.loads(printed) == pytest.approx(model.predict(PAST, future=FUTURE)[3].values, rel=1e-4)
