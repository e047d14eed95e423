"""Layers, snapshots and models that are shared among threads, and with the forked workers of a data loader."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from oracles import assert_agree
from torch.utils.data import DataLoader
from toy_tasks import SMALL, TASKS

import rnnkit
from rnnkit import nn
from rnnkit.compiler import assemble, engine
from rnnkit.kernels.builder import Builder
from rnnkit.kernels.kernel import kernel


@pytest.fixture(autouse=True)
def _eager_to_switch(threads, monkeypatch):
    """Even small layers use PyTorch's threads, and Python's take turns as often as they can."""
    threads(2)
    monkeypatch.setattr(assemble, "_MIN_THREAD_WORK", 1)
    engine.plan_of.cache_clear()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(interval)
    engine.plan_of.cache_clear()


def in_threads(function, items):
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(function, items))


def in_workers(function, items):
    loader = DataLoader(items, None, num_workers=2, collate_fn=function, multiprocessing_context="fork", timeout=60)
    return list(loader)


@pytest.mark.parametrize("apply", [in_threads, in_workers])
def test_a_shared_layer_and_its_snapshots(apply):
    layer, dense, crf = nn.LSTM(5, 19, bidirectional=True), nn.Linear(38, 5), nn.CRF(5)
    snapshots, packed = [layer.freeze(each) for each in ("float32", "bfloat16", "int8")], dense.freeze()

    def work(x):
        output = layer(x)[0].flatten(0, 1)
        scores = nn.Ragged(dense(output), torch.tensor([len(output)]))
        loss = crf.loss(scores, torch.arange(len(output)) % 5) + nn.attend(scores, scores, scores.data).sum()
        gradients = torch.autograd.grad(loss + nn.max_pool(scores).sum(), [*layer.parameters(), dense.weight])
        return gradients, [each(x, each(x)[1]) for each in snapshots], packed(output)

    inputs = [torch.randn(steps, batch, 5) for steps, batch in [(1, 1), (3, 2), (9, 7), (30, 9)] * 4]
    first = in_threads(work, inputs)  # these find nothing ready, and leave threads behind for the fork
    expected = list(map(work, inputs))
    assert_agree([first, apply(work, inputs)], [expected, expected], 1e-3)


@pytest.mark.parametrize("task", ["tag", "lm"])
def test_a_shared_model(task):
    _, data, inputs = TASKS[task]
    model = rnnkit.train(task, data, **SMALL | {"epochs": 1, "cell": "rnn", "precision": "float32", "threads": 2})

    def work(number):
        return repr(model.sample(3, seed=number, length=9) if task == "lm" else model.predict(inputs[number % 5 :]))

    items = list(range(16))
    assert in_threads(work, items) == in_workers(work, items) == list(map(work, items))


def test_a_fork_while_another_thread_compiles():
    started, forked = threading.Event(), threading.Event()

    @kernel
    def nothing(b: Builder, *, slow: bool) -> None:
        if slow:
            started.set()
            forked.wait()

    thread = threading.Thread(target=lambda: nothing(slow=True).address)
    thread.start()
    started.wait()
    try:
        assert in_workers(lambda _: nothing(slow=False).address > 0, [0]) == [True]
    finally:
        forked.set()
        thread.join()
