"""Media and questions in the forms that users bring, from the file or object to the result. All are synthetic."""

import io
import json
import sys
from pathlib import Path

import numpy as np
import pytest
import soundfile
from PIL import Image
from toy_tasks import SMALL, SPOKEN, TOYS, image, story, video

import rnnkit
from rnnkit.cli import main
from rnnkit.io.readers import read_labelled, read_tagged
from rnnkit.nn import Recurrent

ONCE = SMALL | {"epochs": 1}


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def trained(name, **options):
    return rnnkit.train(TOYS[name].task, TOYS[name].data, **ONCE, **options)


def refused(capsys, command):
    with pytest.raises(SystemExit, match="2"):
        main(command.split())
    return capsys.readouterr().err


def gif(path, frames):
    first, *rest = map(Image.fromarray, video(frames))
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    first.save(path, save_all=True, append_images=rest, duration=100)
    return Path(path)


def test_a_gif_is_a_video_if_it_moves():
    rows = [(gif(f"moving/{label}/1.gif", 5), label) for label in "ab"]
    Path("t.csv").write_text("video,label\nmoving/a/1.gif,a\nmoving/b/1.gif,b\n")
    assert [read_labelled(source).kind for source in (rows, "moving", "t.csv")] == ["video"] * 3
    assert read_labelled([{"image": path, "label": label} for path, label in rows]).kind == "image"
    assert read_labelled([(gif("still.gif", 1), "a")]).kind == "image"
    model = rnnkit.train("classify", "t.csv", **ONCE)
    assert len(model.task.split([rows[0][0]]).sequences[0]) == 5
    assert model.evaluate("moving")["items"] == 2


def test_an_opened_image_is_read_as_its_file_is():
    model = trained("classify image")
    for mode in "P", "CMYK", "L", "LA", "1":
        Image.fromarray(image(1)).convert(mode).save("picture.tif")
        with Image.open("picture.tif") as opened:
            assert model.predict([opened]) == model.predict([Path("picture.tif")])
            assert read_labelled([(opened, "a")]).kind == "image"


def test_one_array_of_pictures_is_never_taken_for_a_batch():
    for name, one in ("classify image", image(1)), ("classify video", video(5)):
        model = trained(name)
        with pytest.raises(rnnkit.Error, match="put a single input in a list"):
            model.predict(one)
        assert len(model.predict(np.stack([one, one]))) == len(model.predict(np.stack([one, one])[..., 0])) == 2
    with pytest.raises(rnnkit.Error, match="found one image"):
        model.predict([image(1)])


def test_a_masked_value_is_missing():
    (example,) = read_tagged([{"series": np.ma.masked_equal([1, -999], -999), "tags": ["a", "b"]}]).examples
    np.testing.assert_array_equal(example.tokens, [[1], [np.nan]])


def test_the_encoding_holds_for_each_file_of_a_series():
    for label in "ab":
        Path("runs", label).mkdir(parents=True)
        Path("runs", label, "1.csv").write_bytes("°C,bar\n1,2\n3,4\n".encode("cp1252"))
    model = rnnkit.train("classify", "runs", encoding="cp1252", **ONCE)
    assert model.task.features.preprocessor.names == ["°c", "bar"]


def test_a_broken_file_of_a_tagged_series_is_skipped_only_in_training():
    np.save("good.npy", np.zeros((2, 3)))
    Path("bad.npy").write_text("x")
    rows = [{"series": name, "tags": ["rest", "move"]} for name in ("bad.npy", "good.npy")]
    data = read_tagged(rows)
    assert (len(data.examples), data.skipped) == (1, {"cannot be read": 1})
    assert "bad.npy" in data.notes[1]
    with pytest.raises(rnnkit.Error, match=r"bad\.npy"):
        read_tagged(rows[:1] * 2)
    with pytest.raises(rnnkit.Error, match=r"bad\.npy"):
        trained("tag series").evaluate(rows)


def test_samples_of_sequences_are_fasta_that_a_pipe_reads_back_however_short(monkeypatch, capsys):
    Path("genes.fa").write_text(">a\nACGTACGTAC\n>b\nGGCATTACA\n")
    rnnkit.train("lm", "genes.fa", **ONCE).save("m.rnn")
    main(["sample", "m.rnn", "-n", "3", "--prefix", "A", "--length", "4", "-o", "new.fa"])
    main(["predict", "m.rnn", "new.fa"])
    from_file = capsys.readouterr().out
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(Path("new.fa").read_bytes())))
    main(["predict", "m.rnn"])
    assert capsys.readouterr().out == from_file
    assert len(from_file.splitlines()) == 3


def test_no_command_writes_over_a_piece_a_table_or_a_trained_model(capsys):
    model = trained("music")
    model.save("m.rnn")
    model.save("other.rnn")
    Path("solos").mkdir()
    model.sample(1, length=3)[0].save("solos/a.mid")
    Path("train.csv").write_text("text,label\n")
    assert "overwrite" in refused(capsys, "predict m.rnn solos -o solos/a.mid")
    assert "overwrite" in refused(capsys, "export m.rnn -o train.csv")
    assert "overwrite" in refused(capsys, "quantize m.rnn -o solos/a.mid")
    assert "trained model" in refused(capsys, "export m.rnn -o other.rnn")
    main(["quantize", "m.rnn", "-o", "other.rnn"])
    assert rnnkit.load("other.rnn").int8


def test_questions_may_be_pairs():
    dicts = list(map(story, range(6)))
    pairs = [({key: each[key] for key in ("context", "question")}, each["answer"]) for each in dicts]
    model = rnnkit.train("answer", iter(pairs), **ONCE)
    assert model.examples(pairs) == model.examples(dicts)


def test_training_through_a_transcriber_names_and_skips_a_broken_recording(capsys):
    soundfile.write("good.wav", *SPOKEN[0][0])
    Path("bad.wav").write_text("x")
    rows = [
        {"audio": f"{name}.wav", "question": "Is it?", "answer": at} for at, name in enumerate(["good", "bad", "good"])
    ]
    Path("q.jsonl").write_text("\n".join(map(json.dumps, rows)))
    rnnkit.train("answer", "q.jsonl", transcriber=trained("transcribe"), **ONCE | {"quiet": False})
    said = capsys.readouterr().err
    assert "q.jsonl: JSONL; read 3, kept 2, skipped 1 (cannot be read)" in said
    assert "skipped bad.wav" in said


def test_an_int8_model_listens_in_the_precision_that_it_predicts_in(monkeypatch):
    model, precisions, freeze = trained("transcribe", bidirectional=False).quantize(), [], Recurrent.freeze

    def noted(self, precision="float32"):
        precisions.append(precision)
        return freeze(self, precision)

    monkeypatch.setattr(Recurrent, "freeze", noted)
    listener = model.listen()
    assert listener.feed(*SPOKEN[0][0]) + listener.finish() == model.predict([SPOKEN[0][0]])[0].text
    assert set(precisions) == {"int8"}


@pytest.mark.parametrize(("task", "column"), [("classify", "label"), ("translate", "target"), ("embed", "note")])
def test_every_task_reads_segments(task, column):
    soundfile.write("1.wav", np.sin(np.arange(8000)), 8000)
    Path("uncut.csv").write_text(f"audio,offset,duration,{column}\n1.wav,0,0.25,one\n1.wav,0.5,,two\n")
    model = rnnkit.train(task, "uncut.csv", **ONCE)
    segments = list(map(model.task.input_of, model.examples("uncut.csv")))
    assert list(map(len, model.task.split(segments).sequences)) == [25, 50]
