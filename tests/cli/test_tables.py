"""Models of several columns, and the tables that `predict` writes."""

import csv
import json
import random
from pathlib import Path

import pandas as pd
import polars as pl
import pytest

import rnnkit
from rnnkit.cli import main
from rnnkit.io.readers import read_labelled

SMALL = {"hidden": 8, "embedding": 8, "quiet": True}
AWKWARD = ["=1+1", "-so good", "@good", "'=good", 'a "good"\tone\nhere', "é, bad", "-5"]


@pytest.fixture(autouse=True)
def _in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("tables") / "model.rnn"
    rnnkit.train("classify", [("good film", "yes"), ("bad film", "no")] * 4, epochs=20, **SMALL).save(path)
    return str(path)


def rows_of(name):
    with open(name, newline="", encoding="utf-8") as file:
        return list(csv.reader(file, delimiter="\t" if name.endswith("tsv") else ","))


def test_a_table_keeps_its_columns_as_they_were_typed(model):
    Path("in.csv").write_text("Exported today\ncode;text;price\n007;good film;1,50\n\n008;;2,0\n009;bad film;-3\n")
    main(["predict", model, "in.csv", "-o", "out.csv"])
    header, *rows = rows_of("out.csv")
    assert header == ["code", "text", "price", "prediction", "confidence"]
    assert [row[:4] for row in rows] == [
        ["007", "good film", "1,50", "yes"],
        ["008", "", "2,0", ""],
        ["009", "bad film", "-3", "no"],
    ]
    assert float(rows[0][4]) == pytest.approx(rnnkit.load(model).predict("good film").probabilities["yes"], abs=1e-4)


@pytest.mark.parametrize("name", ["out.csv", "out.tsv"])
def test_no_cell_is_a_formula_and_the_table_is_read_back(model, name):
    Path("in.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in AWKWARD))
    main(["predict", model, "in.jsonl", "-o", name])
    assert [row[0] for row in rows_of(name)[1:]] == ["'=1+1", "'-so good", "'@good", "''=good", *AWKWARD[4:]]
    assert [text for text, _ in read_labelled(name).examples] == AWKWARD


def test_parquet_and_jsonl_keep_their_types(model, monkeypatch):
    monkeypatch.setattr("rnnkit.io.inputs.PART_LINES", 1)
    rows = [{"n": n, "text": text, "meta": {"tags": ["a"]}} for n, text in enumerate(["", "good film", "bad film"])]
    frame = pl.DataFrame(rows, schema_overrides={"n": pl.Int8})
    frame.write_parquet("in.parquet")
    frame.write_ndjson("in.jsonl")
    for _ in range(2):  # results replace earlier results
        main(["predict", model, "in.parquet", "-o", "out.parquet"])
    main(["predict", model, "in.jsonl", "-o", "out.jsonl"])
    assert pl.read_parquet("out.parquet").drop("prediction", "confidence").schema == frame.schema
    for found in pl.read_parquet("out.parquet"), pl.read_ndjson("out.jsonl"):
        assert found.drop("confidence").to_dicts() == [
            row | {"prediction": label} for row, label in zip(rows, [None, "yes", "no"], strict=True)
        ]
    with pytest.raises(SystemExit, match="2"):
        main(["predict", model, "in.jsonl", "-o", "in.parquet"])


@pytest.mark.parametrize("labels", [(0, 7), (False, True), ("0", "7")])
def test_labels_come_back_as_they_were_given(labels):
    frame = pd.DataFrame({"text": ["bad film", "good film"] * 4, "label": labels * 4})
    rnnkit.train("classify", frame, epochs=20, **SMALL).save("m.rnn")
    model = rnnkit.load("m.rnn")
    results = model.predict(frame[:2])
    assert repr([result.label for result in results]) == repr(list(labels)) == repr(list(results[0].probabilities))
    assert model.evaluate(frame).items() >= {"accuracy": 1, "majority_accuracy": 0.5}.items()


def orders(count, seed):
    """Rows whose label depends on a second text, a number and a category."""
    choose = random.Random(seed).choice
    rows = [
        {
            "text": choose(["an order", "the order"]),
            "note": choose(["rush", "calm"]),
            "weight": choose([1, 2, 8, 9]),
            "zone": choose("AB"),
        }
        for _ in range(count)
    ]
    return [
        row | {"label": 4 * (row["note"] == "rush") + 2 * (row["weight"] > 5) + (row["zone"] == "A")} for row in rows
    ]


@pytest.mark.parametrize(
    ("task", "metric", "low", "high"), [("classify", "accuracy", 0.95, 1), ("regress", "rmse", 0, 0.4)]
)
def test_several_columns_are_learned_and_exported(task, metric, low, high, capsys):
    pd.DataFrame(orders(200, 0)).to_csv("train.csv")
    columns = "--text-column text --text-column note --feature-column weight --feature-column zone"
    sizes = "--hidden 8 --embedding 8 --epochs 15 --learning-rate 0.02"
    main(f"train {task} train.csv -o m.rnn {columns} {sizes} --quiet".split())
    model, test = rnnkit.load("m.rnn"), orders(40, 1)
    assert low <= model.evaluate(pl.DataFrame(test))[metric] <= high
    model.export("m.onnx")
    unusual = [*test, test[0] | {"weight": None, "zone": "new"}]
    found, expected = (
        [each.value if task == "regress" else each.probabilities["0"] for each in own.predict(unusual)]
        for own in (rnnkit.load("m.onnx"), model)
    )
    assert found == pytest.approx(expected, abs=1e-4)
    with pytest.raises(rnnkit.DataError, match="example 1, column 'weight': expected a finite number"):
        model.predict(test[0] | {"weight": "heavy"})
    with pytest.raises(rnnkit.DataError, match="this model reads the columns of a table"):
        model.predict("order 1")


def test_predicted_spans_can_be_corrected_and_trained_on():
    data = [(f"{name}'s at home", [(0, len(name), "PER")]) for name in ("Al Ek", "Bo", "Cy Ray")] * 3
    rnnkit.train("tag", data, epochs=25, learning_rate=0.03, **SMALL).save("m.rnn")
    Path("new.txt").write_text("Al Ek's at home\n=Bo's at home\n")
    main(["predict", "m.rnn", "new.txt", "-o", "out.csv"])
    assert json.loads(rows_of("out.csv")[1][1]) == [{"start": 0, "end": 5, "label": "PER", "text": "Al Ek"}]
    Path("out.csv").write_text(Path("out.csv").read_text().replace("PER", "NAME"))
    again = rnnkit.train("tag", "out.csv", epochs=1, **SMALL)
    first, second = again.examples("out.csv")
    assert (first.tags, second.tokens[:2]) == (["B-NAME", "I-NAME", "O", "O", "O"], ["=", "Bo"])

    Path("tokens.csv").write_text("sentence_id,word\n1,Bo\n1,'s\n2,Cy\n2,Ray\n2,'s\n")
    main(["predict", "m.rnn", "tokens.csv", "-o", "tags.csv"])
    assert [row[2] for row in rows_of("tags.csv")[1:]] == ["B-PER", "O", "B-PER", "I-PER", "O"]


def test_each_row_of_a_series_gets_its_own_tag(monkeypatch):
    monkeypatch.setattr("rnnkit.io.inputs.PART_LINES", 10)
    rows = [
        {"user": n % 4, "time": n // 4, "x": (x := random.Random(n).choice([-1.5, 1.5])), "label": int(x > 0)}
        for n in range(80)
    ]
    model = rnnkit.train("tag", frame := pd.DataFrame(rows[::-1]), epochs=25, learning_rate=0.03, **SMALL)
    assert model.predict(frame)[0].tags == [row["label"] for row in rows if row["user"] == 3]
    model.save("m.rnn")
    frame.to_csv("in.csv", index=False)
    main(["predict", "m.rnn", "in.csv", "-o", "out.csv"])
    assert pd.read_csv("out.csv")["prediction"].tolist() == frame["label"].tolist()


@pytest.mark.parametrize("task", ["classify", "lm"])
def test_input_in_another_script_is_pointed_out(task, capsys):
    texts = ["a good film to see", "the bad film is long"] * 4
    data = texts if task == "lm" else [(text, text[0]) for text in texts]
    rnnkit.train(task, data, epochs=1, **SMALL).save("model.rnn")
    for text, is_unknown in ("these films are good and long", False), ("очень хороший и длинный фильм", True):
        Path("in.txt").write_text(f"{text}\n\n", encoding="utf-8")
        main(["predict", "model.rnn", "in.txt"])
        out, err = capsys.readouterr()
        assert (out.count("\n"), "does not know 100% of the letters" in err, bool(err)) == (2, is_unknown, is_unknown)
