"""Every task's graph against its network, with random weights."""

import numpy as np
import onnx
import pytest
import torch
from toy_tasks import SENTENCES, SMALL, SPOKEN, TEXTS, TOYS, FastWeights, Leaky, audio, labelled, series, story

import rnnkit
from rnnkit.backends.pytorch import TorchBackend
from rnnkit.batch import Batch, Rows
from rnnkit.inputs.text.vocabulary import END
from rnnkit.runtime.feeds import feed
from rnnkit.tasks.lm.streams import Passage

RANDOM = np.random.default_rng(0)
NEW_TEXTS = [TEXTS[0], "", "to Oslo to Oslo to Oslo unheard-of wörds", " ".join(TEXTS[1:5]), "x"]


RECORDINGS = [audio(length) for length in (37, 4, 22, 23, 61)]
CASES = {name: (toy.task, toy.data, {}, toy.inputs) for name, toy in TOYS.items()} | {
    "tag": ("tag", SENTENCES, {"direct": True, "layers": 2, "deep_output": 1}, NEW_TEXTS),
    "tag characters": ("tag", [(list("abcd"), ["B-X", "I-X", "O", "B-Y"])] * 2, {"cell": Leaky}, ["dcab", "", "aab"]),
    "classify 40": ("classify", [(text, str(at % 40)) for at, text in enumerate(TEXTS)], {"unit": "char"}, NEW_TEXTS),
    "classify series": ("classify", labelled("series", series, 200), {}, [series(size) for size in (50, 1, 0, 7)]),
    "regress": ("regress", TOYS["regress"].data, {"layers": 0}, NEW_TEXTS),
    "keywords": ("keywords", [(text, [" ".join(text.split()[1:4])]) for text in TEXTS], {}, NEW_TEXTS),
    "lm": ("lm", TEXTS, {"tied": True, "layers": 2}, NEW_TEXTS),
    "lm matrix state": ("lm", TEXTS, {"cell": "mamba"}, NEW_TEXTS),
    "lm stream": ("lm", TEXTS, {"stream": True, "tied": False}, [Passage(text) for text in TEXTS[:3]]),
    "answer several": (
        "answer",
        [story(0, "hall", "shed", "attic") | {"answer": ["hall", "shed"]}, story(1)],
        {"hops": 2},
        [story(0, "attic", "old hall"), story(2), story(1) | {"question": ""}],
    ),
}


def exported(task, data, options, path):
    # A graph computes in float32. By default a translator decodes in bfloat16 where the processor has it.
    model = rnnkit.train(task, data, **SMALL | {"epochs": 1, "precision": "float32"} | options)
    with torch.no_grad():
        for parameter in model.network.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.3)
    model.export(path := path / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    return model, rnnkit.load(path).backend


def run(session, inputs):
    """Calls the graph as another program would."""
    return dict(zip(session._axes, session._session.run(None, inputs), strict=True))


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
        expected, found = (
            each.predict(batch, model.task.decoding_class()) for each in (TorchBackend(model.network), session)
        )
        if task == "transcribe":
            with torch.no_grad():
                log_probs = model.network.head.log_probs(model.network.read(batch), model.task.spelling)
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
        ("translate", TOYS["translate"].data, {"cell": FastWeights}, NEW_TEXTS),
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
        expected = head.teacher_force(model.network.read(batch), batch).log_softmax(1).view(*written.shape, -1)
    outputs = run(session, feed(model.task.features, batch.inputs))
    for step, previous in enumerate(written.T):
        assert_close(outputs.pop("log_probs"), expected[:, step])
        state = {name.removeprefix("next_"): values for name, values in outputs.items() if name != "vectors"}
        outputs = run(session, state | {"previous": previous.copy()})


def test_a_recording_is_decoded_from_its_vector(tmp_path):
    model, session = exported(*CASES["embed audio"][:3], tmp_path)
    inputs = batch_of(model, RECORDINGS).inputs
    decoded = run(session, feed(model.task.features, inputs) | {"decoded_lengths": inputs.lengths})["decoded"]
    for frames, result in zip(decoded, model.predict(RECORDINGS, reconstruct=True), strict=True):
        assert_close(frames[: result.length], result.reconstruction)


def test_a_one_directional_transcriber_streams(tmp_path):
    _, session = exported("transcribe", SPOKEN, {"bidirectional": False}, tmp_path)
    frames, state, parts = (
        RANDOM.normal(size=(1, 23, 40)).astype(np.float32),
        session._zeros({"frames": np.zeros((1, 1, 40)), "lengths": np.ones(1)}),
        [],
    )
    whole = run(session, {"frames": frames, "lengths": np.array([23])} | state)["log_probs"]
    for chunk in np.split(frames, [4, 16], axis=1):
        outputs = run(session, {"frames": chunk, "lengths": np.array([chunk.shape[1]])} | state)
        state = {name: outputs[f"next_{name}"] for name in state}
        parts.append(outputs["log_probs"])
    assert_close(np.concatenate(parts, axis=1), whole)


def test_an_exported_transcriber_listens_with_an_exported_language_model(tmp_path):
    model, _ = exported("transcribe", SPOKEN, {"bidirectional": False}, tmp_path)
    graph = rnnkit.load(tmp_path / "model.onnx")
    lm = rnnkit.train("lm", [text for _, text in SPOKEN], unit="char", **SMALL)
    lm.export(tmp_path / "lm.onnx")
    listener, (samples, rate) = graph.listen(lm=tmp_path / "lm.onnx"), SPOKEN[0][0]
    said = "".join(listener.feed(chunk, rate) for chunk in np.array_split(samples, 5)) + listener.finish()
    assert said == model.predict([SPOKEN[0][0]], lm=lm)[0].text != ""


@pytest.mark.parametrize("task", ["lm", "music"])
@pytest.mark.parametrize("options", [{"temperature": 0}, {"top_k": 3, "seed": 1}, {"top_p": 0.8, "seed": 2}])
def test_an_exported_model_samples_what_its_network_does(task, options, tmp_path):
    model, _ = exported(task, TOYS[task].data, {"precision": "float32"}, tmp_path)
    samples = [each.sample(1, length=9, **options) for each in (model, rnnkit.load(tmp_path / "model.onnx"))]
    first, second = (list(model.task.sample_lines(each)) for each in samples)
    assert first == second != [""]


@pytest.mark.parametrize("task", ["lm", "music", "transcribe"])
def test_stepping_through_a_sequence_equals_reading_it_whole(task):
    model = rnnkit.train(task, TOYS[task].data, **SMALL | {"epochs": 1, "bidirectional": False, "layers": 2})
    inputs, network = batch_of(model, TOYS[task].inputs[:1]).inputs, model.network
    state, pieces = None, []
    with torch.no_grad():
        for values in np.split(inputs.values, [4]):
            output, state = network.step(Rows(values, np.array([len(values)])), state)
            pieces.append(output.states.data)
        assert_close(torch.cat(pieces), network.read(Batch(inputs, {})).states.data)
