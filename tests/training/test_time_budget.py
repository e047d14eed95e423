"""A run keeps to --minutes, by a simulated clock, and says so if that was too short."""

import pytest
from toy_tasks import DATA, SMALL

import rnnkit
from rnnkit.nn import AdamW
from rnnkit.tasks.classify.task import Classify
from rnnkit.training import loop, run, validation


@pytest.fixture
def clock(monkeypatch):
    """An update takes `clock["update"]` seconds, and scoring an example a tenth of a second."""
    clock, update, scores = {"now": 0.0, "update": 0.25}, AdamW.step, Classify.scores

    def timed_update(*args, **kwargs):
        clock["now"] += clock["update"]
        return update(*args, **kwargs)

    def timed_scores(self, examples, *args, **kwargs):
        clock["now"] += 0.1 * len(examples)
        return scores(self, examples, *args, **kwargs)

    monkeypatch.setattr(AdamW, "step", timed_update)
    monkeypatch.setattr(Classify, "scores", timed_scores)
    for module in loop, run, validation:
        monkeypatch.setattr(module, "monotonic", lambda: clock["now"], raising=False)
    return clock


def test_slow_validation_is_cut_to_fit_the_budget(clock, capsys):
    valid = DATA["classify"] * (2000 // len(DATA["classify"]))  # 200 seconds of scoring
    options = SMALL | {"epochs": 10**4, "keep": "last", "quiet": False}
    model = rnnkit.train("classify", DATA["classify"] * 10, valid=valid, minutes=1, **options)
    assert model.history.stopped == "the time was up"
    assert 54 < clock["now"] < 66
    printed = capsys.readouterr().err
    assert "validation examples are used" in printed
    assert "learned next to nothing" not in printed


def test_even_a_quiet_run_says_that_it_had_no_time_to_learn(clock, capsys):
    clock["update"] = 60
    examples = [(f"word{number % 50}", f"label{number % 50}") for number in range(200)]
    rnnkit.train("classify", examples, minutes=1, **SMALL)
    assert "learned next to nothing" in capsys.readouterr().err
