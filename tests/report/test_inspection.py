import re
from collections import Counter
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from toy_speech import say
from toy_tasks import DATA, SMALL, TEXTS, TOYS, Leaky, asked, audio, image, story, video

import rnnkit
from rnnkit.cli import main
from rnnkit.report.charts import Chart, Line
from rnnkit.report.excerpts import differences, tag_columns
from rnnkit.report.inspection import worst
from rnnkit.tasks.display import TagDiff
from rnnkit.tasks.transcribe.task import Transcript
from rnnkit.tasks.translate.task import Translation


@cache
def trained(toy):
    return rnnkit.train(*TOYS[toy][:2], layers=2, **SMALL)


@pytest.mark.parametrize("toy", TOYS)
def test_every_task_has_a_report(toy):
    model, (task, data, _) = trained(toy), TOYS[toy]
    report = rnnkit.inspect(model, data)
    assert report.scores == model.evaluate(data)
    assert list(report.gradient_flow) == ["forward", "backward"][: 1 + model.options.bidirectional]
    assert model.options.bidirectional == (task not in ("lm", "music", "forecast") and toy != "regress steps")
    assert bool(report.confusions) == (task in ("tag", "classify", "transcribe", "answer") and toy != "answer choices")
    assert bool(report.attention) == (task == "translate")
    assert report.activations
    costs = [mistake.cost for mistake in report.mistakes]
    assert costs == sorted(costs, reverse=True)
    for item in report.activations:
        assert len(item.values) == 2 * len(report.gradient_flow)
        assert {values.shape for values in item.values["layer 2 forward"].values()} == {(len(item.tokens), 9)}
    plotted = sum(block.macro == "plot" for mistake in report.mistakes for block in mistake.blocks)
    assert report.html().count("<figure>") == 4 + len(report.attention) + len(report.plots) + plotted
    assert all(weight.grad is None for weight in model.network.parameters())


@pytest.mark.parametrize(
    ("toy", "item", "labels"),
    [
        ("embed", "to Oslo", None),
        ("classify audio", {"audio": audio(10), "label": "a"}, [["0.00 s", "0.04 s", "0.08 s"]]),
        ("tag series", {"series": np.ones((3, 3)), "tags": ["rest"] * 3}, [["0", "1", "2"]]),
        ("classify video", {"video": video(5), "label": "a"}, [["0", "2", "4"]]),
        ("music roll", [[60, 64], [62]], [["▸", "E4", "C4", "|", "D4"]]),
        ("answer", story(0), [["where", "is", "ann"], ["ann", "went", "to", "the", "hall"], ["bob", "slept"]]),
        ("answer audio", asked("audio", [audio(6)])[0], [["which", "is", "it"], ["0.00 s", "0.04 s"]]),
    ],
)
def test_steps_are_labelled(toy, item, labels):
    model = trained(toy)
    labels = labels or [[*model.task.split([item]).sequences[0], "◂"]]
    assert [each.tokens for each in rnnkit.inspect(model, [item]).activations] == labels


def test_the_steps_of_a_strided_series_and_of_an_image():
    stride = trained("regress series").task.features.preprocessor.stride
    item = rnnkit.inspect(trained("regress series"), TOYS["regress series"].data).activations[0]
    assert stride > 1
    assert item.tokens == list(map(str, range(0, 200, stride)))
    wide = [{"image": np.tile(image(seed), (1, 2, 1)), "label": "ab"[seed % 2]} for seed in range(4)]
    report = rnnkit.inspect(rnnkit.train("classify", wide, **SMALL), [each | {"label": "c"} for each in wide])
    rows, columns = (side // 16 for side in report.mistakes[0].frames.shape[1:3])
    assert rows < columns
    assert report.activations[0].tokens == [f"{row},{column}" for row in range(rows) for column in range(columns)]


def test_attention_follows_a_reversal():
    words = ["".join(each) for each in np.random.default_rng(0).permuted([list("abcdefgh")] * 600, axis=1)[:, :5]]
    pairs = [(word, word[::-1].upper()) for word in words]
    model = rnnkit.train("translate", pairs, **SMALL | {"hidden": 16, "embedding": 32, "epochs": 8})
    maps = rnnkit.inspect(model, pairs[:4]).attention
    assert [item.index for item in maps] == [0, 1, 2, 3]
    for item, word in zip(maps, words, strict=False):
        assert (item.source, item.target) == ([*word, "◂"], [*model.predict(word).text, "◂"])
        assert item.weights.shape == (2, 1, len(item.target), 6)
        np.testing.assert_allclose(item.weights.sum(axis=-1), 1, atol=1e-5)
    means = np.mean([item.weights[:, 0, :5] for item in maps], axis=0)
    assert [4, 3, 2, 1, 0] in means.argmax(axis=-1).tolist()


def test_a_translator_without_attention_has_no_maps():
    task, data, _ = TOYS["translate"]
    report = rnnkit.inspect(rnnkit.train(task, data, attention=False, **SMALL), data)
    assert report.attention == []
    assert "Attention" not in report.html()


def test_long_inputs_make_a_small_page():
    text = " ".join(TEXTS * 10)
    items = {
        "translate": (text, text),
        "translate audio": {"audio": audio(6000), "target": text},
        "transcribe": (audio(1000), text),
        "answer": {"context": ". ".join(TEXTS * 10), "question": "Who?", "answer": "x" * 100_000},
        "classify": ("x" * 100_000, "y"),
    }
    for toy, item in items.items():
        report = rnnkit.inspect(trained(toy), [item])
        assert len(report.mistakes) == 1
        assert len(report.html()) < 300_000, toy
        assert all(len(each.source) == each.weights.shape[-1] > 1000 for each in report.attention)


def test_a_transcripts_errors():
    model = trained("transcribe")
    examples = model.examples([(say("ab"), text) for text in ("one two three", "four", "five six")])
    results = [Transcript(text, []) for text in ("one three", "four", "hive six six")]
    assert [(each.index, each.cost) for each in worst(model.task, examples, results)] == [(2, 2), (0, 1)]
    found = Counter(
        pair for each in zip(examples[:2], results[:2], strict=True) for pair in model.task.confusions(*each)
    )
    assert found == {("one", "one"): 1, ("two", ""): 1, ("three", "three"): 1, ("four", "four"): 1}


def test_a_translation_is_judged_by_its_closest_reference():
    model = trained("translate")
    examples = model.examples([(source, target) for source in "abcd" for target in ("a dog runs", "the hound ran")])
    results = [Translation(text, 0, []) for text in ("the hound ran", "the hound runs", "", "a cat sits")]
    assert [each.index for each in worst(model.task, examples, results)] == [2, 3, 1]


def test_the_wrong_answers_are_the_mistakes():
    data = [story(number) | {"answer": "Hall"} for number in range(6)]
    model = rnnkit.train("answer", TOYS["answer"].data, **SMALL | {"epochs": 20})
    report = rnnkit.inspect(model, data)
    assert sorted(mistake.index for mistake in report.mistakes) == [1, 3, 5]
    assert report.confusions == {("hall", "hall"): 3, ("Hall", "garden"): 3}
    assert len(re.findall("<mark.*(garden|slept)", report.html())) >= 3


def test_differences_are_marked():
    def marked(wanted, given):
        sides = differences(wanted, given)
        return ["".join(f"[{text}]" if differs else text for text, differs in side).strip() for side in sides]

    assert marked("a big dog runs", "a dog runs off") == ["a [big] dog runs", "a dog runs [off]"]
    assert marked("night", "nite") == ["ni[gh]t", "nit[e]"]
    assert marked("a b", "") == ["[a b]", ""]
    words = list(map(str, range(1000)))
    wanted, given = marked(" ".join(words), " ".join(words).replace(" 500 ", " x "))
    assert wanted == f"… {' '.join(words[490:640])} …".replace("500", "[500]")
    assert given == wanted.replace("500", "x")


def test_the_steps_of_a_series_are_shown_in_runs():
    columns = tag_columns(TagDiff("01234", "aabbb", "aaabb", merge=True))
    assert columns == [("0–1", "a", "a"), ("2", "b", "a"), ("3–4", "b", "b")]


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


def test_a_matrix_state_is_shown_as_a_row_of_its_entries():
    model = rnnkit.train("lm", DATA["lm"], cell="mamba", **SMALL | {"hidden": 20, "epochs": 1})
    report = rnnkit.inspect(model, TEXTS[:2])
    for item in report.activations:
        values = item.values["layer 1 forward"]
        assert (values["state h"].shape, values["state window"].shape) == (
            (len(item.tokens), 256),
            (len(item.tokens), 60),
        )
        np.testing.assert_array_equal(values["state window"][1:, :40], values["state window"][:-1, 20:])
    assert len(report.activations) == 2
    assert "state window" in report.html()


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
    assert "nats per token" in report.html()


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


def test_a_chart_of_part_of_an_epoch_has_ticks():
    assert len(Chart("x", "y", [Line("", "", [0.1, 0.25, 0.4], [1, 2, 3])]).x.ticks) >= 3


def test_an_exported_model_is_refused(tmp_path, capsys):
    trained("lm").export(model := tmp_path / "model.onnx")
    with pytest.raises(SystemExit, match="2"):
        main(["inspect", str(model), str(tmp_path / "unread.txt"), "-o", str(tmp_path / "report.html")])
    assert "use the model it was exported from" in capsys.readouterr().err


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


def test_the_confusion_matrix_shows_the_largest_confusion_and_counts_every_error(tmp_path):
    confused = Counter({(f"a{row}", f"a{column}"): 1 for row in range(20) for column in range(20)})
    confused += {("rare", "rare"): 31, ("rare", "twin"): 9}
    report = rnnkit.inspect(trained("classify"), TOYS["classify"].data[:2])
    replace(report, confusions=confused).save(tmp_path / "report.html")
    table = (tmp_path / "report.html").read_text().partition('id="confusions"')[2].partition("</table>")[0]
    rows = re.findall(r"<tr><th>(\w+)</th>(.*?)</tr>", table, re.DOTALL)
    shown = {label: list(map(int, re.findall(r">(\d+)</td>", cells))) for label, cells in rows}
    assert shown["rare"] == [31, 9]
    assert sum(shown["a0"]) == 20
