import math
import re
import sys
from itertools import count

import pytest
import torch

import rnnkit
from rnnkit.data.demo import travel_sentences
from rnnkit.network.base import Loss
from rnnkit.network.network import Network
from rnnkit.storage.history import History
from rnnkit.training import loop, run, validation

DATA = travel_sentences(80)


def train(**options):
    return rnnkit.train("tag", DATA, **{"hidden": 8, "embedding": 8, "epochs": 3, "quiet": True} | options)


def same_weights(first, second):
    return all(map(torch.equal, first.network.state_dict().values(), second.network.state_dict().values(), strict=True))


def test_the_seed_decides_the_model_and_the_callers_state_is_untouched():
    state, threads = torch.get_rng_state(), torch.get_num_threads()
    first, second, other = train(seed=1, threads=2), train(seed=1, threads=2), train(seed=2, threads=2)
    assert same_weights(first, second)
    assert not same_weights(first, other)
    assert torch.equal(state, torch.get_rng_state())
    assert torch.get_num_threads() == threads


def test_a_stalled_run_stops_early_with_its_best_weights(monkeypatch):
    weights = []

    def validate(self):
        weights.append(self._network.head.crf.transitions.detach().clone())
        return validation.Validation(1.0, 0.9 if len(weights) == 2 else 0.5)

    monkeypatch.setattr(validation.Validator, "__call__", validate)
    model = train(epochs=50, patience=3)
    assert (len(model.history.epochs), model.history.best_epoch) == (6, 2)
    assert torch.equal(model.network.head.crf.transitions, weights[1])
    assert not torch.equal(weights[1], weights[5])


def test_the_schedule_fits_itself_to_the_clock(monkeypatch):
    ticks, rates = count(), []
    for module in loop, run:
        monkeypatch.setattr(module, "monotonic", lambda: next(ticks))
    step = rnnkit.nn.AdamW.step
    monkeypatch.setattr(
        rnnkit.nn.AdamW, "step", lambda self, rate, **clip: rates.append(rate) or step(self, rate, **clip)
    )
    history = train(epochs=1000, minutes=2).history
    assert history.stopped == "the time was up"
    assert 100 < history.epochs[-1].seconds < 125
    assert rates[0] < 0.1 < 0.5 < max(rates)
    assert rates[-1] < 0.1


@pytest.mark.parametrize("good_updates", [0, 20])
def test_a_loss_that_is_not_finite_never_reaches_the_model(monkeypatch, good_updates):
    steps, forward = count(), Network.forward

    def poisoned(self, batch, stack):
        total, terms = forward(self, batch, stack)
        return Loss(total if next(steps) < good_updates else total * math.nan, terms)

    monkeypatch.setattr(Network, "forward", poisoned)
    if not good_updates:
        with pytest.raises(rnnkit.Error, match="not finite at update 1"):
            train()
        return
    model = train(epochs=10)
    assert "not finite at update 21" in model.history.stopped
    assert all(parameter.isfinite().all() for parameter in model.network.parameters())


def test_clipping_changes_the_run_only_if_it_bites():
    free = train(clip=0)
    assert same_weights(free, train(clip=1e9))
    assert not same_weights(free, train(clip=0.01))
    assert not same_weights(train(clip=0.01), train(clip=0.01, clip_by="value"))
    assert len(free.history.gradient_norms) == free.history.epochs[-1].updates


def test_thinning_keeps_every_spike():
    history, norms = History("f1", 1.0, "norm"), [float(step * 7919 % 1009) for step in range(20_001)]
    for norm in norms:
        history.record(norm)
    stride = history.norm_stride
    assert stride == 8
    assert history.gradient_norms == [max(norms[start : start + stride]) for start in range(0, len(norms), stride)]


def test_progress_is_plain_lines_on_standard_error(capsys):
    train(quiet=False)
    out, err = capsys.readouterr()
    assert out == ""
    assert "\x1b" not in err
    assert all(part in err for part in ("first example", "validating on 8", "unit: word", "epoch   3", "left"))


def test_a_terminal_gets_a_bar_with_the_time_left(capsys, monkeypatch):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    monkeypatch.setenv("TERM", "xterm")
    train(quiet=False)
    assert re.search(r"━.*100%.* 0:00 left", capsys.readouterr().err)
