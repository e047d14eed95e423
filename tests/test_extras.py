import re
import sys
import tomllib
from pathlib import Path

import numpy as np
import pytest
from model_fixtures import FOLDER
from packaging.requirements import Requirement
from toy_tasks import DATA, SPOKEN

import rnnkit
from rnnkit.errors import MissingExtraError
from rnnkit.inputs.audio import features as audio

EXTRAS = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]["optional-dependencies"]


def model(name):
    return rnnkit.load(FOLDER / name)


def file(name):
    Path(name).write_bytes(b"unread")
    return Path(name)


CASES = [
    ("soundfile", "soundfile", "audio", lambda: rnnkit.train("transcribe", [(file("a.wav"), "a")], quiet=True)),
    ("soxr", "soxr", "audio", lambda: model("transcribe.rnn").predict([(np.zeros(900), 44_100)])),
    ("kaldi_native_fbank", "kaldi-native-fbank", "audio", lambda: model("transcribe.rnn").predict([np.ones(900)])),
    ("jiwer", "jiwer", "audio", lambda: model("transcribe.rnn").evaluate(SPOKEN[:1])),
    ("mido", "mido", "music", lambda: rnnkit.train("music", file("a.mid"), quiet=True)),
    ("PIL.Image", "pillow", "music", lambda: model("music.rnn").sample(1, length=2)[0].draw("a.png")),
    ("av", "av", "video", lambda: model("classify-video.rnn").predict(file("a.mp4"))),
    ("PIL.Image", "pillow", "video", lambda: model("classify-image.rnn").predict(file("a.png"))),
    ("onnx", "onnx", "onnx", lambda: model("tag.rnn").export("a.onnx")),
    ("onnxruntime", "onnxruntime", "onnx", lambda: model("tag.onnx")),
    ("tokenizers", "tokenizers", "vectors", lambda: rnnkit.train("tag", DATA["tag"], vectors="a/b", quiet=True)),
]


@pytest.mark.parametrize(("module", "package", "extra", "use"), CASES, ids=[f"{case[2]} {case[1]}" for case in CASES])
def test_a_missing_extra_is_named_with_its_install_command(module, package, extra, use, tmp_path, monkeypatch):
    assert any(requirement.startswith(f"{package}>") for requirement in EXTRAS[extra])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, module, None)
    for name in "rnnkit.backends.onnx", "rnnkit.backends.onnx.tracer":  # these ask for onnx as they are imported
        monkeypatch.delitem(sys.modules, name, raising=False)
    audio._window_and_filters.cache_clear()
    with pytest.raises(MissingExtraError, match=rf"pip install '\.\[{extra}\]'"):
        use()


def test_all_brings_every_extra():
    assert EXTRAS["all"] == [f"rnnkit[{','.join(sorted({case[2] for case in CASES}))}]"]


def test_the_extras_allow_the_tokenizers_that_transformers_needs():
    (tokenizers,) = (each for each in map(Requirement, EXTRAS["vectors"]) if each.name == "tokenizers")
    assert "0.23.1" in tokenizers.specifier


def test_no_page_installs_rnnkit_by_name():
    root = Path(__file__).parents[1]
    for page in (root / "README.md", *root.glob("docs/*.md")):
        assert not re.search(r"pip install ['\"]?rnnkit", page.read_text("utf-8")), page
