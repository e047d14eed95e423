"""Every tool behind one interface: train and save, then load and predict."""

import time
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import rnnkit
from benchmarks.quality import linear_peers, torch_peers
from benchmarks.quality.sets import Data, Predict
from benchmarks.settings import parse_settings

_ANSWERS = {"tag": "tags", "classify": "label", "regress": "value", "keywords": "keywords", "lm": "log_prob"}


class Tool(NamedTuple):
    train: Callable[[Data, int, Path], float]  # data, seed, where to save; returns seconds
    load: Callable[[Data, Path], Predict]
    seeded: bool = True  # whether another seed gives another model


PEERS = {
    "crfsuite": Tool(linear_peers.train_crfsuite, linear_peers.load_crfsuite, seeded=False),
    "fasttext": Tool(linear_peers.train_fasttext, linear_peers.load_fasttext),
    "svm": Tool(linear_peers.train_svm, linear_peers.load_scikit, seeded=False),
    "ridge": Tool(linear_peers.train_ridge, linear_peers.load_scikit, seeded=False),
    "pytorch": Tool(torch_peers.train_pytorch, torch_peers.load_pytorch),
}


def find_tool(name: str) -> Tool:
    """A peer, or `rnnkit` with any options of `train` after it, as in `rnnkit,layers=0,minutes=1`."""
    if name in PEERS:
        return PEERS[name]
    first, *settings = name.split(",")
    if first != "rnnkit":
        raise SystemExit(f"unknown tool {name!r}; expected rnnkit or one of {', '.join(PEERS)}")
    return Tool(partial(_train_rnnkit, options=parse_settings(settings)), _load_rnnkit)


def _train_rnnkit(data: Data, seed: int, path: Path, options: dict[str, Any]) -> float:
    """The time is from the files to the trained model: reading, compiling and validation are all in it."""
    start = time.perf_counter()
    model = rnnkit.train(
        data.set.task, data.path("train"), valid=data.path("valid"), seed=seed, **data.set.options | options
    )
    seconds = time.perf_counter() - start
    model.save(path)
    return seconds


def _load_rnnkit(data: Data, path: Path) -> Predict:
    model, answer = rnnkit.load(path), attrgetter(_ANSWERS[data.set.task])
    return lambda inputs: [answer(result) for result in model.predict(inputs)]
