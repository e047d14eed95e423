import json

import pytest
from toy_tasks import SMALL, TOYS

import rnnkit
from rnnkit.cli import main


@pytest.mark.parametrize("toy", ["classify", "translate", "answer", "answer choices", "regress series"])
def test_predict_gives_a_result_for_a_blank_line_of_jsonl(toy, tmp_path, capsys):
    task, data, (first, *_) = TOYS[toy]
    rnnkit.train(task, data, **SMALL | {"epochs": 1}).save(tmp_path / "model.rnn")
    fields = (
        {"text": first} if isinstance(first, str) else first if isinstance(first, dict) else {"series": first.tolist()}
    )
    (tmp_path / "in.jsonl").write_text(f"{json.dumps(fields)}\n\n{json.dumps(fields)}\n")
    main(["predict", str(tmp_path / "model.rnn"), str(tmp_path / "in.jsonl"), "--json"])
    before, blank, after = map(json.loads, capsys.readouterr().out.splitlines())
    assert before.keys() == blank.keys() == after.keys()
    assert before != blank != after
