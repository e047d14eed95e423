"""Rates of rnnkit and of a peer, measured in turns in one process. Each figure is the median of its rounds."""

import random
import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice

import torch

import rnnkit
from benchmarks.quality import torch_peers
from benchmarks.quality.runs import Runs
from benchmarks.quality.sets import SETS, Predict
from benchmarks.quality.torch_networks import CharacterModel, Tagger

Rate = Callable[[], float]
_ROUNDS = 5
_BULK, _SINGLES = 5000, 500
_STEP_SENTENCES = 3200
_SAMPLED = 2000


def measure(runs: Runs, set_name: str) -> None:
    task = SETS[set_name].task
    if task in ("tag", "classify"):
        _prediction(runs, set_name)
    if task == "tag":
        _training_step(runs, set_name)
    if task == "lm" and SETS[set_name].options["unit"] == "char":
        _sampling(runs, set_name)


def _compare(runs: Runs, set_name: str, what: str, rates: dict[str, Rate]) -> None:
    """The first round warms every tool up, and is not counted."""
    rounds = [{tool: rate() for tool, rate in rates.items()} for _ in range(_ROUNDS + 1)][1:]
    medians = {tool: statistics.median(measured[tool] for measured in rounds) for tool in rates}
    ours = medians.pop("rnnkit")
    for peer, rate in medians.items():
        runs.record({"kind": "speed", "set": set_name, "what": what, "peer": peer, "rnnkit": ours, "theirs": rate})


def _seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def _prediction(runs: Runs, set_name: str) -> None:
    """From raw text to tags or labels. The texts all differ, and each is given singly only once."""
    data = runs.data(set_name)
    texts = list(dict.fromkeys(chain.from_iterable(map(data.raw_texts, ("test", "valid", "train")))))[:_BULK]
    peers = [peer for peer in data.set.peers if runs.model_path(set_name, peer, 0).exists()] or data.set.peers
    tools = {tool: runs.trained(set_name, tool) for tool in ("rnnkit", *peers)}

    def bulk(predict: Predict) -> float:
        return len(texts) / _seconds(lambda: predict(texts))

    def singly(predict: Predict, unseen: Iterator[str]) -> float:
        some = list(islice(unseen, min(_SINGLES, len(texts) // (_ROUNDS + 1))))
        return len(some) / _seconds(lambda: [predict([text]) for text in some])

    _compare(runs, set_name, "texts a second, in bulk", {tool: partial(bulk, run) for tool, run in tools.items()})
    rates = {tool: partial(singly, run, iter(texts)) for tool, run in tools.items()}
    _compare(runs, set_name, "texts a second, one at a time", rates)


def _training_step(runs: Runs, set_name: str) -> None:
    """Batching, forward, CRF loss, backward, clipping and update: a BiLSTM of 128, batches of 32 sentences' tokens."""
    sentences, tags = runs.data(set_name).read("train")
    examples = list(zip(sentences, tags, strict=True))
    tokens, some = sum(map(len, sentences)), slice(_STEP_SENTENCES)

    def ours(embedding: int) -> float:
        """Two epochs more, so that reading and hashing, which are done once, cancel out."""
        sizes = {"embedding": embedding, "hidden": 128, "layers": 1, "batch_tokens": 32 * tokens // len(sentences)}
        train = partial(rnnkit.train, "tag", examples, valid=examples[:8], quiet=True, **sizes)
        return 2 * tokens / (_seconds(lambda: train(epochs=3)) - _seconds(lambda: train(epochs=1)))

    def theirs(network: Tagger, optimizer: torch.optim.Optimizer) -> float:
        start = time.perf_counter()
        for batch in torch_peers.batches(network, sentences[some], tags[some], 32, random.Random(0)):
            torch_peers.step(network, optimizer, network.loss(*batch), progress=0)
        return sum(map(len, sentences[some])) / (time.perf_counter() - start)

    for peer, spell, embedding in (("pytorch", True, 164), ("pytorch, words only", False, 100)):
        network = Tagger(sentences, chain.from_iterable(tags), spell)
        rates = {"rnnkit": partial(ours, embedding), peer: partial(theirs, network, torch_peers.new_optimizer(network))}
        _compare(runs, set_name, "training tokens a second", rates)


def _sampling(runs: Runs, set_name: str) -> None:
    """One sequence from one LSTM layer. The weights do not affect the rate, so the models are barely trained."""
    text = runs.data(set_name).read("valid")[0][0]

    def rate(sample: Callable[[], str]) -> float:
        start = time.perf_counter()
        return len(sample()) / (time.perf_counter() - start)

    for hidden in (128, 256):
        sizes = {"cell": "lstm", "embedding": 64, "hidden": hidden, "layers": 1}
        ours = rnnkit.train("lm", [text], stream=True, unit="char", epochs=1, quiet=True, **sizes)
        theirs = CharacterModel(text, hidden).eval()
        rates = {
            "rnnkit": partial(rate, lambda ours=ours: ours.sample(n=1, length=_SAMPLED)[0]),
            "pytorch": partial(rate, partial(theirs.sample, _SAMPLED)),
        }
        _compare(runs, set_name, f"characters sampled a second, LSTM of {hidden}", rates)
