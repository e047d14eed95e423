import numpy as np
import pytest
import torch
from toy_tasks import DATA, SMALL, TEXTS, Leaky

import rnnkit
from rnnkit.cli import main
from rnnkit.report.charts import Chart, Line


@pytest.mark.parametrize("task", DATA)
def test_every_task_has_a_report(task):
    model = rnnkit.train(task, DATA[task], layers=2, **SMALL)
    report = rnnkit.inspect(model, DATA[task])
    assert report.scores == model.evaluate(DATA[task])
    assert list(report.gradient_flow) == (["forward"] if task == "lm" else ["forward", "backward"])
    assert bool(report.confusions) == (task in ("tag", "classify"))
    costs = [mistake.cost for mistake in report.mistakes]
    assert costs == sorted(costs, reverse=True)
    for item in report.activations:
        assert len(item.values) == 2 * len(report.gradient_flow)
        assert {values.shape for values in item.values["layer 2 forward"].values()} == {(len(item.tokens), 9)}
    assert report.html().count("<figure>") == 4
    assert all(weight.grad is None for weight in model.network.parameters())


def test_activations_obey_the_cells_equations():
    model = rnnkit.train("tag", DATA["tag"], cell="lstm", **SMALL)
    item = rnnkit.inspect(model, DATA["tag"]).activations[3]
    assert item.tokens == DATA["tag"][3].tokens
    for direction, order in (("forward", slice(None)), ("backward", slice(None, None, -1))):
        own = {name: values[order] for name, values in item.values[f"layer 1 {direction}"].items()}
        previous = np.concatenate([np.zeros((1, 9)), own["state c"][:-1]])
        np.testing.assert_allclose(
            own["state c"], own["forget"] * previous + own["input"] * own["candidate"], atol=1e-5
        )
        np.testing.assert_allclose(own["state h"], own["output"] * np.tanh(own["state c"]), atol=1e-5)


class Halving(rnnkit.Cell):
    def __init__(self, input_size, hidden_size):
        super().__init__(state_sizes=(hidden_size,))
        self.input = torch.nn.Linear(input_size, hidden_size)

    def forward(self, x, h):
        return self.input(x) + 0.5 * h


def test_the_gradient_of_a_halving_state_halves():
    model = rnnkit.train("tag", DATA["tag"], cell=Halving, **SMALL)
    with torch.inference_mode():
        flows = rnnkit.inspect(model, DATA["tag"]).gradient_flow
    lengths = np.array([len(example.tokens) for example in DATA["tag"]])
    assert len(flows) == 2
    for flow in flows.values():
        distances = np.arange(lengths.max())
        np.testing.assert_allclose([flow.low, flow.median, flow.high], [0.5**distances] * 3, rtol=1e-4)
        assert flow.items.tolist() == [(lengths > distance).sum() for distance in distances]


def test_a_language_models_step_is_labelled_with_the_token_it_reads():
    model = rnnkit.train("lm", DATA["lm"], cell=Leaky, unit="char", **SMALL)
    first, second = rnnkit.inspect(model, ["the a", "the e"]).activations
    assert first.tokens == ["▸", *"the a"]
    states = [item.values["layer 1 forward"]["state h"] for item in (first, second)]
    assert np.isclose(*states).all(axis=1).tolist() == [True] * 5 + [False]


def test_a_mislabelled_example_is_the_worst():
    data = [(f"{word} {text}", word) for text in TEXTS for word in ("yes", "no")]
    model = rnnkit.train("classify", data, **SMALL | {"epochs": 10})
    report = rnnkit.inspect(model, [*data[:4], (data[0][0], "no")])
    assert [(mistake.index, mistake.result.label) for mistake in report.mistakes] == [(4, "yes")]
    assert report.confusions == {("yes", "yes"): 2, ("no", "no"): 2, ("no", "yes"): 1}


def test_a_long_item_is_cut():
    model = rnnkit.train("lm", DATA["lm"], unit="char", **SMALL)
    report = rnnkit.inspect(model, [" ".join(TEXTS * 5)])
    assert (len(report.activations[0].tokens), len(report.gradient_flow["forward"].median)) == (300, 201)


def test_running_text(tmp_path):
    (path := tmp_path / "text.txt").write_text("\n".join(TEXTS))
    model = rnnkit.train("lm", path, stream=True, unit="char", **SMALL)
    report = rnnkit.inspect(model, path)
    assert report.scores == model.evaluate(path)
    assert "\n".join(TEXTS).startswith("".join(token for item in report.activations for token in item.tokens[1:]))
    assert "nats a token" in report.html()


def test_a_model_without_layers_or_clipping():
    model = rnnkit.train("tag", DATA["tag"], layers=0, clip=0, **SMALL | {"epochs": 1})
    report = rnnkit.inspect(model, DATA["tag"])
    assert (report.activations, report.gradient_flow) == ([], {})
    assert "Clipping was off" in report.html()


@pytest.mark.parametrize("log", [False, True])
@pytest.mark.parametrize("values", [[0], [0, 0], [3, 3], [1e-30, 1e30], [0.1234, 0.1235], [-5, 2], [1, np.inf, np.nan]])
def test_a_chart_keeps_its_points_inside(values, log):
    line = Line("", "", range(len(values)), values)
    chart = Chart("x", "y", [line], log)
    points = chart.points(line, 100, 100)
    assert len(points) == np.isfinite(values).sum()
    assert 0 <= np.min(points) <= np.max(points) <= 100
    assert len(set(chart.y.ticks.values())) == len(chart.y.ticks) >= 2


def test_the_command(tmp_path, capsys):
    data, model, page = (tmp_path / name for name in ("lines.txt", "model.rnn", "report.html"))
    data.write_text("\n".join(TEXTS), "utf-16")
    rnnkit.train("lm", TEXTS, **SMALL).save(model)
    command = ["inspect", str(model), str(data), "--encoding", "utf-16", "-o"]
    main([*command, str(page)])
    assert page.read_text("utf-8") == rnnkit.inspect(rnnkit.load(model), TEXTS).html()
    for path, message in ((model, "overwrite"), (data, "overwrite"), (tmp_path / "no" / "page.html", "no folder")):
        with pytest.raises(SystemExit, match="2"):
            main([*command, str(path)])
        assert message in capsys.readouterr().err
