"""Every task's graph against its network, with random weights."""

import numpy as np
import onnx
import pytest
import torch
from toy_tasks import SENTENCES, SMALL, SPOKEN, TEXTS, TOYS, Leaky, audio, labelled, series, story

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


RECORDINGS = [audio(length) for length in (37, 4, 22, 23, 61)]
CASES = {name: (toy.task, toy.data, {}, toy.inputs) for name, toy in TOYS.items() if toy.task != "translate"} | {
    "tag": ("tag", SENTENCES, {"direct": True, "layers": 2, "deep_output": 1}, NEW_TEXTS),
    "tag characters": ("tag", [(list("abcd"), ["B-X", "I-X", "O", "B-Y"])] * 2, {"cell": Leaky}, ["dcab", "", "aab"]),
    "classify 40": ("classify", [(text, str(at % 40)) for at, text in enumerate(TEXTS)], {"unit": "char"}, NEW_TEXTS),
    "classify series": ("classify", labelled("series", series, 200), {}, [series(size) for size in (50, 1, 0, 7)]),
    "regress": ("regress", TOYS["regress"].data, {"layers": 0}, NEW_TEXTS),
    "keywords": ("keywords", [(text, [" ".join(text.split()[1:4])]) for text in TEXTS], {}, NEW_TEXTS),
    "lm": ("lm", TEXTS, {"tied": True, "layers": 2}, NEW_TEXTS),
    "lm stream": ("lm", TEXTS, {"stream": True, "tied": False}, [Passage(text) for text in TEXTS[:3]]),
    "answer several": (
        "answer",
        [story(0, "hall", "shed", "attic") | {"answer": ["hall", "shed"]}, story(1)],
        {"hops": 2},
        [story(0, "attic", "old hall"), story(2), story(1) | {"question": ""}],
    ),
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
        ("translate", TOYS["translate"].data, {"embedding": 128, "cell": "gru"}, NEW_TEXTS),
        ("translate", TOYS["translate"].data, {"attention": False, "cell": Leaky}, NEW_TEXTS),
        ("translate", SPOKEN, {}, RECORDINGS),
        ("embed", TEXTS[:12], {}, NEW_TEXTS),
    ],
)
def test_a_decoder_goes_on_from_its_state(task, data, options, inputs, tmp_path):
    model, session = exported(task, data, options, tmp_path)
    batch, head = batch_of(model, inputs), model.network.head
    written = RANDOM.integers(2, head.output.out_features, (len(inputs), 4))
    written[:, -1] = END
    batch.targets["references"] = Rows.of(written)
    with torch.no_grad():
        expected = head.follow(model.network.read(batch), batch).log_softmax(1).view(*written.shape, -1)
    outputs = session.run(feed(model.task.features, batch.inputs))
    for step, previous in enumerate(written.T):
        assert_close(outputs.pop("log_probs"), expected[:, step])
        state = {name.removeprefix("next_"): values for name, values in outputs.items() if name != "vectors"}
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
