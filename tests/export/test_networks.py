"""Every task's graph against its network, with random weights."""

import numpy as np
import onnx
import pytest
import torch
from toy_tasks import DATA, SENTENCES, SMALL, TEXTS, Leaky

import rnnkit
from rnnkit.features.batch import Rows
from rnnkit.features.streams import Passage
from rnnkit.features.vocabulary import END
from rnnkit.networks.network import Predictor
from rnnkit.options import Decoding
from rnnkit.runtime.feeds import feed
from rnnkit.runtime.session import Session

RANDOM = np.random.default_rng(0)
NEW_TEXTS = [TEXTS[0], "", "to Oslo to Oslo to Oslo unheard-of wörds", " ".join(TEXTS[1:5]), "x"]


def series(length):
    values = RANDOM.normal(size=(length, 3))
    return np.where(RANDOM.random(values.shape) < 0.05, np.nan, values)


def audio(length):
    return RANDOM.normal(0, 0.1, 80 * length + 1).astype(np.float32), 8000


def video(length):
    return RANDOM.integers(256, size=(length, 32, 32, 3), dtype=np.uint8)


def labelled(kind, make, length):
    return [{kind: make(length + number), "label": "ab"[number % 2]} for number in range(6)]


def notes(count):
    rows = [[at / 2, 0.5 + at % 2, int(RANDOM.integers(50, 70)), 40 + at % 3 * 20, at % 2 * 40] for at in range(count)]
    return {"notes": rows}


def roll(count):
    return [RANDOM.choice(range(50, 70), RANDOM.integers(4), replace=False).tolist() for _ in range(count)]


RECORDINGS = [audio(length) for length in (37, 4, 22, 23, 61)]
SPOKEN = [(audio(40 + number), text) for number, text in enumerate(["a b", "ba", "cab", "b c"])]
PAIRS = [(text, text.split()[-1]) for text in TEXTS[:12]]
CASES = {
    "tag": ("tag", SENTENCES, {"direct": True, "layers": 2, "deep_output": 1}, NEW_TEXTS),
    "tag characters": ("tag", [(list("abcd"), ["B-X", "I-X", "O", "B-Y"])] * 2, {"cell": Leaky}, ["dcab", "", "aab"]),
    "classify": ("classify", DATA["classify"], {}, NEW_TEXTS),
    "classify 40": ("classify", [(text, str(at % 40)) for at, text in enumerate(TEXTS)], {"unit": "char"}, NEW_TEXTS),
    "regress": ("regress", DATA["regress"], {"layers": 0}, NEW_TEXTS),
    "keywords": ("keywords", [(text, [" ".join(text.split()[1:4])]) for text in TEXTS], {}, NEW_TEXTS),
    "lm": ("lm", TEXTS, {"tied": True, "layers": 2}, NEW_TEXTS),
    "lm stream": ("lm", TEXTS, {"stream": True, "tied": False}, [Passage(text) for text in TEXTS[:3]]),
    "series": ("classify", labelled("series", series, 200), {}, [series(length) for length in (50, 1, 0, 7)]),
    "audio": ("classify", labelled("audio", audio, 30), {}, [*RECORDINGS, np.zeros(0)]),
    "video": ("classify", labelled("video", video, 4), {}, [video(length) for length in (5, 1, 0, 2)]),
    "image": ("classify", labelled("image", lambda _: video(1)[0], 1), {}, [*video(2), np.zeros(0)]),
    "music": ("music", [roll(9) for _ in range(3)], {}, [roll(5), roll(1), roll(11)]),
    "music notes": ("music", [notes(9) for _ in range(3)], {}, [notes(5), notes(0), notes(11)]),
    "embed": ("embed", TEXTS[:12], {}, NEW_TEXTS),
    "embed audio": ("embed", [recording for recording, _ in SPOKEN], {}, [*RECORDINGS, np.zeros(0)]),
    "transcribe": ("transcribe", SPOKEN, {}, [*RECORDINGS, np.zeros(0)]),
}


def exported(task, data, options, path):
    model = rnnkit.train(task, data, **SMALL | {"epochs": 1} | options)
    with torch.no_grad():
        for parameter in model.network.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.3)
    model.export(path := path / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    return model, Session(path)


def batch_of(model, inputs):
    return model.task.batch(model.task.split(model.task.check_inputs(inputs)))


def assert_close(found, expected, name=""):
    np.testing.assert_allclose(found, expected, atol=1e-4, rtol=0, err_msg=name)


@pytest.mark.parametrize("case", CASES)
def test_a_network_agrees_with_onnx_runtime(case, tmp_path):
    task, data, options, inputs = CASES[case]
    model, session = exported(task, data, options, tmp_path)
    for chosen in inputs, *([each] for each in inputs):
        batch = batch_of(model, chosen)
        expected, found = Predictor(model.network)(batch, Decoding()), session(batch, Decoding())
        if task == "transcribe":
            with torch.no_grad():
                log_probs = model.network.head.log_probs(model.network.read(batch).states.data)
            assert_close(session.outputs(batch)["log_probs"], log_probs)
            expected = {name: expected[name] for name in ("characters", "lengths")}
        for name, values in expected.items():
            assert found[name].shape == values.shape, name
            assert_close(found[name], values, name)


@pytest.mark.parametrize(
    ("task", "data", "options", "inputs"),
    [
        ("translate", PAIRS, {"embedding": 128, "cell": "gru"}, NEW_TEXTS),
        ("translate", PAIRS, {"attention": False, "cell": Leaky}, NEW_TEXTS),
        ("translate", SPOKEN, {}, RECORDINGS),
        ("embed", TEXTS[:12], {}, NEW_TEXTS),
    ],
)
def test_a_decoder_goes_on_from_its_state(task, data, options, inputs, tmp_path):
    model, session = exported(task, data, options, tmp_path)
    batch, head = batch_of(model, inputs), model.network.head
    written = RANDOM.integers(2, len(head.bias), (len(inputs), 4))
    written[:, -1] = END
    batch.targets["references"] = Rows.of(written)
    with torch.no_grad():
        expected = head.follow(model.network.read(batch), batch).log_softmax(1).view(*written.shape, -1)
    outputs = session.run(feed(model.task.features, batch.inputs))
    for step, previous in enumerate(written.T):
        assert_close(outputs.pop("log_probs"), expected[:, step])
        state = {name.removeprefix("next_"): values for name, values in outputs.items()}
        outputs = session.run(state | {"previous": previous.copy()})


def test_a_recording_is_decoded_from_its_vector(tmp_path):
    model, session = exported(*CASES["embed audio"][:3], tmp_path)
    inputs = batch_of(model, RECORDINGS).inputs
    decoded = session.run(feed(model.task.features, inputs) | {"decoded_lengths": inputs.lengths})["decoded"]
    for frames, result in zip(decoded, model.predict(RECORDINGS, reconstruct=True), strict=True):
        assert_close(frames[: result.length], result.reconstruction)


def test_a_one_directional_transcriber_streams(tmp_path):
    _, session = exported("transcribe", SPOKEN, {"bidirectional": False}, tmp_path)
    frames, state, parts = RANDOM.normal(size=(1, 23, 40)).astype(np.float32), session._blank_state(1), []
    whole = session.run({"frames": frames, "lengths": np.array([23])} | state)["log_probs"]
    for chunk in np.split(frames, [4, 16], axis=1):
        outputs = session.run({"frames": chunk, "lengths": np.array([chunk.shape[1]])} | state)
        state = {name: outputs[f"next_{name}"] for name in state}
        parts.append(outputs["log_probs"])
    assert_close(np.concatenate(parts, axis=1), whole)
