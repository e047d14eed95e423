import copy
import json
import os
import re
import subprocess
import sys
from importlib.metadata import distribution
from pathlib import Path

import onnx
import pytest
from packaging.requirements import Requirement
from toy_tasks import DATA, SMALL, TEXTS, Leaky

import rnnkit
from rnnkit.backends import onnx_runtime as session
from rnnkit.cli import main
from rnnkit.options import Decoding

ROOT = Path(__file__).parents[2]
INPUTS = [*TEXTS[:9], "", "unheard-of wörds", " ".join(TEXTS[:20])]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exported")
    for task in "tag", "classify", "lm":
        rnnkit.train(task, DATA[task], **SMALL).save(folder / f"{task}.rnn")
        main(["export", str(folder / f"{task}.rnn"), "-o", str(folder / f"{task}.onnx")])
    return folder


def test_an_exported_model_gives_the_same_results(folder, monkeypatch):
    monkeypatch.setattr(session, "_MAX_ITEMS", 4)
    monkeypatch.setattr("rnnkit.tasks.lm.task._SCORES_AT_ONCE", 1000)
    for task, field in ("tag", "tags"), ("classify", "probabilities"), ("lm", "log_prob"):
        model, exported = rnnkit.load(folder / f"{task}.rnn"), copy.deepcopy(rnnkit.load(folder / f"{task}.onnx"))
        for found, expected in zip(exported.predict(INPUTS), model.predict(INPUTS), strict=True):
            wanted = getattr(expected, field)
            assert getattr(found, field) == (wanted if task == "tag" else pytest.approx(wanted, rel=1e-5))
        metric = model.task.metric
        assert exported.evaluate(DATA[task])[metric] == pytest.approx(model.evaluate(DATA[task])[metric])


def test_pretrained_vectors_and_a_users_cell_travel_in_the_file(tmp_path):
    (tmp_path / "vectors.txt").write_text("leave 1 0 2\nto 0 3 1\nwörds 2 2 0\n", "utf-8")
    model = rnnkit.train("regress", DATA["regress"], cell=Leaky, vectors=tmp_path / "vectors.txt", **SMALL)
    model.export(tmp_path / "model.onnx")
    for inputs in INPUTS, [""]:
        found, expected = (  # through the task, since `Model.predict` gives no value for an empty input
            [result.value for result in each.task.predict(each.backend, inputs, Decoding())]
            for each in (rnnkit.load(tmp_path / "model.onnx"), model)
        )
        assert found == pytest.approx(expected, rel=1e-5)


def _linked(name, site):
    """Makes an installed package, and what it requires, importable from `site`."""
    package = distribution(name)
    for top in {file.parts[0] for file in package.files} - {"..", "__pycache__"}:
        if not (site / top).exists():
            (site / top).symlink_to(package.locate_file(top))
    for needed in map(Requirement, package.requires or ()):
        if not needed.marker or needed.marker.evaluate({"extra": ""}):
            _linked(needed.name, site)


def test_the_documented_install_predicts_without_torch(folder, tmp_path):
    (names,) = re.findall(r"pip install (.*)\npip install --no-deps \.", (ROOT / "docs/export.md").read_text("utf-8"))
    for name in names.split():
        _linked(name, tmp_path)
    (tmp_path / "rnnkit").symlink_to(Path(rnnkit.__file__).parent)

    def command(*arguments):
        settings = {"env": os.environ | {"PYTHONPATH": str(tmp_path)}, "cwd": folder, "capture_output": True}
        return subprocess.run([sys.executable, "-S", "-m", "rnnkit", *arguments], input=TEXTS[0], text=True, **settings)

    for task, field in ("tag", "tags"), ("classify", "label"):
        expected = getattr(rnnkit.load(folder / f"{task}.rnn").predict(TEXTS[0]), field)
        assert json.loads(command("predict", f"{task}.onnx", "--json").stdout)[field] == expected
    assert "task: tag" in command("info", "tag.onnx").stdout
    for refused in command("predict", "tag.rnn"), command("train", "lm", __file__, "-o", "new.rnn"):
        assert (refused.returncode, "run pip install ." in refused.stderr) == (2, True), refused.stderr


def test_torch_is_not_imported_even_where_it_is_installed(folder):
    code = "import sys, rnnkit.cli; rnnkit.cli.main(['predict', 'tag.onnx']); print({'torch', 'onnx'} & {*sys.modules})"
    run = subprocess.run([sys.executable, "-c", code], input="to Oslo", text=True, capture_output=True, cwd=folder)
    assert re.fullmatch(r"to/\S+ Oslo/.*\nset\(\)\n", run.stdout), run.stderr


@pytest.mark.parametrize(("chosen", "expected"), [(None, "1"), ("0", "0")])
def test_telemetry_is_off_before_onnx_runtime_is_imported_unless_the_user_chose(chosen, expected, folder, monkeypatch):
    def stop_at_the_import(*_):
        raise ImportError(os.environ.get("ORT_DISABLE_TELEMETRY"))

    monkeypatch.setattr(session, "require", stop_at_the_import)
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    if chosen:
        monkeypatch.setenv("ORT_DISABLE_TELEMETRY", chosen)
    with pytest.raises(ImportError, match=f"^{expected}$"):
        rnnkit.load(folder / "tag.onnx")


def test_what_needs_the_network_says_so(folder, tmp_path):
    model = rnnkit.load(folder / "lm.onnx")
    calls = model.quantize, lambda: model.save(tmp_path / "x"), lambda: rnnkit.inspect(model, TEXTS)
    for call in *calls, lambda: rnnkit.train("lm", TEXTS, start_from=model):
        with pytest.raises(rnnkit.OptionError, match=r"lm\.onnx .* use the model it was exported from"):
            call()


def test_a_bad_file_is_named(folder, tmp_path):
    content, path = (folder / "tag.onnx").read_bytes(), tmp_path / "bad.onnx"
    foreign = onnx.load(folder / "tag.onnx")
    del foreign.metadata_props[:]
    for bad, message in [
        (content[: len(content) // 9], "truncated"),
        (content[:-9], "truncated"),
        (content[:999] + bytes([content[999] ^ 1]) + content[1000:], "graph was altered"),
        (content.replace(b'"name": "tag"', b'"name": "gat"'), "altered"),
        (content.replace(b'{"version": ', b'{"version":9'), "upgrade rnnkit"),
        (foreign.SerializeToString(), "not of an rnnkit model"),
    ]:
        path.write_bytes(bad)
        with pytest.raises(rnnkit.ModelFileError, match=f"bad.onnx: .*{message}"):
            rnnkit.load(path)
