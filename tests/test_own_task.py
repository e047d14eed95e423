"""A task from outside the package, as docs/extending.md writes it, has all that a built-in one has."""

import re
from dataclasses import dataclass
from pathlib import Path

import pytest
from toy_tasks import SMALL, TOYS

import rnnkit
from rnnkit.options import FeatureOptions, option
from rnnkit.tasks.base import Task

_EXAMPLE = re.search(r"```python\n(.*?)\nwords = ", (Path(__file__).parents[1] / "docs/extending.md").read_text(), re.S)
exec(_EXAMPLE[1], names := {"__name__": __name__})
Ordinal, DATA = names["Ordinal"], TOYS["regress"].data


@pytest.mark.parametrize("toy", ["regress", "regress series"])
def test_it_is_saved_exported_quantized_and_fine_tuned(toy, tmp_path):
    _, data, inputs = TOYS[toy]
    model = rnnkit.train(Ordinal, data, checkpoint=tmp_path / "run", **SMALL)
    model.save(tmp_path / "m.rnn")
    model.export(tmp_path / "m.onnx")
    for name in "m.rnn", "m.onnx":
        assert rnnkit.load(tmp_path / name, task=Ordinal).predict(inputs) == model.predict(inputs)
    assert len(model.quantize().predict(inputs)) == len(inputs)
    tuned = rnnkit.train(Ordinal, data[:4], start_from=tmp_path / "m.rnn", epochs=1, quiet=True)
    assert tuned.task.levels == model.task.levels
    assert "stars off" in rnnkit.inspect(model, data).html()


def test_its_file_asks_for_the_class(tmp_path):
    rnnkit.train(Ordinal, DATA, **SMALL).save(path := tmp_path / "m.rnn")
    with pytest.raises(rnnkit.OptionError, match=r"custom task 'ordinal'.*task=TheClass"):
        rnnkit.load(path)
    with pytest.raises(rnnkit.OptionError, match="is a model for ordinal, not for tag"):
        rnnkit.load(path, task=rnnkit.tasks.task_named("tag"))


def test_it_may_have_options_of_its_own(tmp_path):
    @dataclass(frozen=True)
    class Smoothed(FeatureOptions):
        smoothing: float = option(0.0, "Training", "Label smoothing.", ge=0, lt=1)

    class WithOption(Ordinal):
        options_class = Smoothed

    rnnkit.train(WithOption, DATA, smoothing=0.25, **SMALL).save(tmp_path / "m.rnn")
    assert rnnkit.load(tmp_path / "m.rnn", task=WithOption).options.smoothing == 0.25
    with pytest.raises(rnnkit.OptionError, match="--smoothing must be below 1"):
        rnnkit.train(WithOption, DATA, smoothing=2)


def test_an_incomplete_task_is_refused_before_training():
    class Incomplete(Task):
        metric = "mae"

    class Unsaveable(Ordinal):
        extra: object = print

    with pytest.raises(rnnkit.OptionError, match="must define cost, head, name, read, results, scores, targets"):
        rnnkit.train(Incomplete, DATA)
    with pytest.raises(rnnkit.OptionError, match="Unsaveable has a field that cannot be saved"):
        rnnkit.train(Unsaveable, DATA, **SMALL)
