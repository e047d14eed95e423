"""A run that is stopped and resumed is the run that was never stopped."""

import errno
import os
import signal
from itertools import count

import pytest
import torch
from toy_tasks import DATA, SMALL, TEXTS, TOYS

import rnnkit
from rnnkit.cli import main
from rnnkit.nn import AdamW
from rnnkit.storage.schema import to_state
from rnnkit.training import checkpoint, loop, run
from rnnkit.training.checkpoint import Checkpoint, checksum
from rnnkit.training.progress import Progress

CASES = {name: (toy.task, toy.data, {}) for name, toy in TOYS.items()} | {
    "forecast": (*TOYS["forecast"][:2], {"refit": False}),  # whose updates the test would have to count too
    "stream": ("lm", ["\n".join(TEXTS)], {"stream": True, "window": 5, "layers": 2, "recurrent_dropout": 0.2}),
    "stream of matrices": ("lm", ["\n".join(TEXTS)], {"stream": True, "window": 5, "cell": "delta-net"}),
    "stalled": ("classify", DATA["classify"], {"epochs": 50, "patience": 1, "learning_rate": 0.3}),
}


class Killed(Exception):
    pass


def kill():
    raise Killed


@pytest.fixture
def at_step(monkeypatch):
    """`at_step(n, event)` calls `event` during the n-th update from now. A checkpoint is due just before."""
    update = AdamW.step

    def arrange(step, event):
        taken = []

        def counted(self, *args, **kwargs):
            taken.append(None)
            if len(taken) == step:
                event()
            return update(self, *args, **kwargs)

        monkeypatch.setattr(AdamW, "step", counted)
        monkeypatch.setattr(Checkpoint, "due", property(lambda _: len(taken) == step - 2))
        return taken

    return arrange


def outcome(model):
    epochs = [
        (each.number, each.updates, each.train_loss, each.valid_loss, each.score) for each in model.history.epochs
    ]
    weights = {name: checksum(value.numpy()) for name, value in model.network.state_dict().items()}
    return weights, epochs, checksum(to_state(model.task)), model.history.stopped, model.options


@pytest.mark.parametrize("case", CASES)
def test_a_killed_run_resumes_to_the_same_model(case, tmp_path, at_step):
    task, data, options = CASES[case]
    options = SMALL | options
    whole = rnnkit.train(task, data, **options)
    options |= {"checkpoint": tmp_path / "state", "resume": True}
    done, steps = 0, whole.history.updates
    for saved in whole.history.epochs[0].updates, steps - 2:  # at the end of an epoch, and inside the last
        at_step(saved - done + 1, kill)
        with pytest.raises(Killed):
            rnnkit.train(task, data, **options)
        done = saved
    taken = at_step(steps + 9, kill)
    assert outcome(rnnkit.train(task, data, **options)) == outcome(whole)
    assert len(taken) == 2


def test_a_long_epoch_is_validated_on_the_way_and_resumes(tmp_path, at_step, monkeypatch):
    monkeypatch.setattr(loop, "_VALIDATION_UPDATES", 3)
    options = SMALL | {"epochs": 2, "checkpoint": tmp_path / "state"}
    whole = rnnkit.train("tag", DATA["tag"], **options)
    assert [epoch.number for epoch in whole.history.epochs] == [3 / 8, 6 / 8, 1, 11 / 8, 14 / 8, 2]
    at_step(7, kill)
    with pytest.raises(Killed):
        rnnkit.train("tag", DATA["tag"], **options)
    assert outcome(rnnkit.train("tag", DATA["tag"], resume=True, **options)) == outcome(whole)


def test_a_resumed_run_gets_the_time_that_was_left(tmp_path, at_step, monkeypatch):
    now = [0.0]
    for module in loop, run:
        monkeypatch.setattr(module, "monotonic", lambda: now[0])
    options = SMALL | {"epochs": 1000, "minutes": 1, "checkpoint": tmp_path / "state", "resume": True}
    at_step(21, kill)
    update = AdamW.step
    monkeypatch.setattr(AdamW, "step", lambda *args, **kwargs: (now.append(now.pop() + 2), update(*args, **kwargs))[1])
    with pytest.raises(Killed):
        rnnkit.train("tag", DATA["tag"], **options)
    now[0] += 5000
    history = rnnkit.train("tag", DATA["tag"], **options).history
    assert (history.stopped, history.updates, history.epochs[-1].seconds) == ("the time was up", 31, 62)


@pytest.mark.parametrize("step", [2, 11])
def test_ctrl_c_saves_the_best_model_so_far_and_the_run_can_go_on(step, tmp_path, at_step, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lines.txt").write_text("\n".join(TEXTS))
    command = ["train", "lm", "lines.txt", "--hidden", "9", "--epochs", "3", "--quiet", "-o"]
    main([*command, "whole.rnn"])
    at_step(step - 1, lambda: signal.raise_signal(signal.SIGINT))
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    with pytest.raises(SystemExit, match="130"):
        main([*command, "model.rnn"])
    assert signal.signal(signal.SIGINT, usual) is signal.default_int_handler
    history = rnnkit.load("model.rnn").history
    assert (history.updates, history.stopped) == (step, "it was interrupted")
    assert history.best.score == min(epoch.score for epoch in history.epochs)

    main([*command, "model.rnn", "--resume"])
    assert outcome(rnnkit.load("model.rnn")) == outcome(rnnkit.load("whole.rnn"))
    assert {path.name for path in tmp_path.iterdir()} == {"lines.txt", "whole.rnn", "model.rnn"}


def test_ctrl_c_does_not_cost_the_finished_model_that_it_replaces(tmp_path, at_step, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("RANK", "1")  # without torchrun, it does not keep this process from saving
    (tmp_path / "lines.txt").write_text("\n".join(TEXTS))
    command = ["train", "lm", "lines.txt", "--hidden", "9", "--epochs", "2", "--quiet", "-o", "model.rnn"]
    main(command)
    finished = (tmp_path / "model.rnn").read_bytes()
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    for more in ["--start-from", "model.rnn"], ["--start-from", "model.rnn.previous", "--resume"]:
        at_step(1, lambda: signal.raise_signal(signal.SIGINT))
        with pytest.raises(SystemExit, match="130"):
            main([*command, *more])
        assert (tmp_path / "model.rnn.previous").read_bytes() == finished
    signal.signal(signal.SIGINT, usual)
    assert rnnkit.load("model.rnn").history.updates == 4  # two in each run


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"data": DATA["classify"][1:]}, "other training data"),
        ({"valid": DATA["classify"][:9]}, "other validation data"),
        ({"hidden": 5, "clip": 1}, "--hidden is 9 there, 5 here; --clip is 5.0 there, 1.0 here"),
        ({"minutes": 1}, "--minutes is not set there, 1.0 here"),
        ({"task": "lm", "data": TEXTS}, "the task is classify there, lm here"),
    ],
)
def test_the_checkpoint_of_another_run_is_refused(change, message, tmp_path, at_step):
    options = SMALL | {"task": "classify", "data": DATA["classify"], "checkpoint": tmp_path / "state", "resume": True}
    at_step(3, kill)
    with pytest.raises(Killed):
        rnnkit.train(**options)
    with pytest.raises(rnnkit.OptionError, match=f"state is the checkpoint of another run: {message}\\."):
        rnnkit.train(**options | change)


def test_no_other_file_is_taken_for_a_checkpoint_or_replaced_by_one(tmp_path):
    rnnkit.train("lm", TEXTS, **SMALL).save(model := tmp_path / "model")
    (notes := tmp_path / "notes").write_text("keep me")
    for path, message in (
        (model, "a trained model with a checkpoint"),
        (notes, "text with a checkpoint"),
        (tmp_path, "a folder"),
    ):
        with pytest.raises(rnnkit.ModelFileError, match=message):
            rnnkit.train("lm", TEXTS, checkpoint=path, **SMALL)
    with pytest.raises(rnnkit.OptionError, match="resume needs checkpoint"):
        rnnkit.train("lm", TEXTS, resume=True, **SMALL)
    with pytest.raises(SystemExit, match="2"):
        main(["train", "lm", str(notes), "-o", str(tmp_path / "new"), "--checkpoint", str(tmp_path / "new")])


def test_a_new_run_sets_the_checkpoint_of_an_unfinished_one_aside(tmp_path, at_step, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lines.txt").write_text("\n".join(TEXTS))
    command = ["train", "lm", "lines.txt", "--hidden", "9", "--epochs", "3", "--quiet", "-o", "model.rnn"]
    at_step(4, kill)
    with pytest.raises(Killed):
        main(command)
    main(command)
    assert "--resume --checkpoint model.rnn.checkpoint.previous" in capsys.readouterr().err
    whole, taken = rnnkit.load("model.rnn"), at_step(10**6, kill)
    main([*command, "--resume", "--checkpoint", "model.rnn.checkpoint.previous"])
    assert outcome(rnnkit.load("model.rnn")) == outcome(whole)
    assert len(taken) == whole.history.updates - 3


@pytest.mark.parametrize("room", ["model", "checkpoint"])
def test_a_disk_too_small_for_model_and_checkpoint_gets_the_model(room, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lines.txt").write_text("\n".join(TEXTS))
    command = ["train", "lm", "lines.txt", "--hidden", "40", "--epochs", "2", "--quiet", "-o", "model.rnn"]
    main(command)
    whole, model_size = rnnkit.load("model.rnn"), os.path.getsize("model.rnn")
    os.remove("model.rnn")

    def fsync(file):
        too_large = room == "model" and os.fstat(file).st_size > 1.1 * model_size
        if too_large or os.path.exists("model.rnn.checkpoint"):
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", fsync)
    monkeypatch.setattr(Checkpoint, "due", True)
    main(command)
    assert outcome(rnnkit.load("model.rnn")) == outcome(whole)
    assert capsys.readouterr().err.count("the checkpoint was not saved") == 1
    assert {path.name for path in tmp_path.iterdir()} == {"lines.txt", "model.rnn"}


def test_media_count_by_their_bytes_and_arrays_by_all_their_values(tmp_path):
    for name, content in ("a", "same"), ("b", "same"), ("c", "sane"):
        (tmp_path / name).write_text(content)
    assert checksum([tmp_path / "a"]) == checksum([tmp_path / "b"]) != checksum([tmp_path / "c"])
    assert checksum(torch.zeros(9999).numpy()) != checksum((torch.arange(9999) == 5000).float().numpy())


def test_a_slow_checkpoint_is_written_less_often(tmp_path, monkeypatch):
    ticks = count()
    monkeypatch.setattr(checkpoint, "monotonic", lambda: next(ticks))
    file = Checkpoint(tmp_path / "state", {}, None, Progress())
    assert [file.due, file.due] == [False, True]
    file.write(dict, leads=True)  # takes one tick
    assert [file.due for _ in range(40)] == [False] * 39 + [True]
