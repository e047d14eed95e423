"""Training the PyTorch peers: bucketed batches, fused AdamW, clipping, linear decay, and the best epoch kept."""

import random
import re
import time
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from benchmarks.quality.sets import Data, Predict
from benchmarks.quality.torch_networks import CharacterModel, Classifier, Labeller, Tagger, TokenScorer
from rnnkit.tasks.metrics import phrase_key

RATE = 4e-3
LM_SECONDS = 150
_EPOCHS = {"tag": 12, "classify": 8, "keywords": 12}
_WORD = re.compile(r"\w+(?:[-']\w+)*|\S")


def train_pytorch(data: Data, seed: int, path: Path) -> float:
    torch.manual_seed(seed)
    start = time.perf_counter()
    (_train_characters if data.set.task == "lm" else _train_labeller)(data, random.Random(seed), path)
    return time.perf_counter() - start


def load_pytorch(data: Data, path: Path) -> Predict:
    return _predictor(data, torch.load(path, weights_only=False).eval())  # written by `train_pytorch`


def new_optimizer(network: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(network.parameters(), lr=RATE, weight_decay=0.01, fused=True)


def step(network: nn.Module, optimizer: torch.optim.Optimizer, loss: Tensor, progress: float) -> None:
    optimizer.param_groups[0]["lr"] = RATE * (1 - progress)
    loss.backward()
    nn.utils.clip_grad_norm_(network.parameters(), 1.0, foreach=True)
    optimizer.step()
    optimizer.zero_grad()


def batches(network: Labeller, sentences: list[Any], targets: list[Any], size: int, rng: random.Random) -> list[Any]:
    """Shuffled batches of sentences of like length, as the arguments of `network.loss`."""
    order = sorted(range(len(sentences)), key=lambda at: (len(sentences[at]), rng.random()))
    groups = list(_groups(order, size))
    rng.shuffle(groups)
    return [
        (network.encoder.batch([sentences[at] for at in group]), network.targets([targets[at] for at in group]))
        for group in groups
    ]


def _groups(order: list[int], size: int) -> Iterator[list[int]]:
    return (order[start : start + size] for start in range(0, len(order), size))


def _train_labeller(data: Data, rng: random.Random, path: Path) -> None:
    task = data.set.task
    inputs, targets = data.read("train")
    if task == "keywords":
        sentences = [_WORD.findall(text) for text in inputs]
        targets = [_phrase_tags(tokens, phrases) for tokens, phrases in zip(sentences, targets, strict=True)]
    else:
        sentences = [data.tokens(text) for text in inputs]
        targets = targets if task == "tag" else [[label] for label in targets]
    kind = {"tag": Tagger, "classify": Classifier, "keywords": TokenScorer}[task]
    network = kind(sentences, chain.from_iterable(targets), spell=data.set.spaced and task != "classify")
    optimizer, best = new_optimizer(network), -1.0
    for epoch in range(_EPOCHS[task]):
        network.train()
        epoch_batches = batches(network, sentences, targets, 16 if task == "keywords" else 32, rng)
        for number, batch in enumerate(epoch_batches):
            step(network, optimizer, network.loss(*batch), (epoch + number / len(epoch_batches)) / _EPOCHS[task])
        network.eval()
        score = _tune_threshold(data, network) if task == "keywords" else _valid_score(data, _predictor(data, network))
        if score > best:
            best = score
            torch.save(network, path)


def _valid_score(data: Data, predict: Predict) -> float:
    return data.score(predict, "valid")[data.set.metric]


def _predictor(data: Data, network: Any) -> Predict:
    if data.set.task == "lm":
        return lambda texts: [_log_prob(network, text) for text in texts]
    if data.set.task == "keywords":
        return lambda texts: _above(_candidates(network, texts), network.threshold)
    return lambda texts: _run(network, [data.tokens(text) for text in texts])


@torch.inference_mode()
def _run(network: Any, sentences: list[list[str]]) -> list[Any]:
    results = {}
    for group in _groups(sorted(range(len(sentences)), key=lambda at: len(sentences[at])), 128):
        results.update(zip(group, network.predict(network.encoder.batch([sentences[at] for at in group])), strict=True))
    return [results[at] for at in range(len(sentences))]


def _phrase_tags(tokens: list[str], phrases: list[str]) -> list[str]:
    """BIOES tags for each place where a keyphrase occurs, the longest first."""
    words, tags = [token.lower() for token in tokens], ["O"] * len(tokens)
    for phrase in sorted((_WORD.findall(phrase.lower()) for phrase in phrases), key=len, reverse=True):
        for start in range(len(words)):
            end = start + len(phrase)
            if words[start:end] == phrase and set(tags[start:end]) == {"O"}:
                tags[start:end] = ["S"] if len(phrase) == 1 else ["B", *"I" * (len(phrase) - 2), "E"]
    return tags


def _candidates(network: Any, texts: list[str]) -> list[dict[str, float]]:
    """Each text's phrases of up to six words, scored by the least likely of their tags."""
    matches = [list(_WORD.finditer(text)) for text in texts]
    begin, inside, end, single = (network.label_ids[tag] for tag in "BIES")
    found = []
    for words, rows in zip(matches, _run(network, [[word[0] for word in words] for words in matches]), strict=True):
        scores: dict[str, float] = {}
        for first, row in enumerate(rows):
            spans, opening = [(first, row[single])], row[begin]
            for last in range(first + 1, min(first + 6, len(rows)) if opening > 0.1 else 0):
                spans.append((last, min(opening, rows[last][end])))
                opening = min(opening, rows[last][inside])
            for last, score in spans:
                if score > 0.1:
                    phrase = phrase_key(words[first].string[words[first].start() : words[last].end()])
                    scores[phrase] = max(score, scores.get(phrase, 0))
        found.append(scores)
    return found


def _above(candidates: list[dict[str, float]], threshold: float) -> list[list[str]]:
    return [[phrase for phrase, score in scores.items() if score > threshold] for scores in candidates]


def _tune_threshold(data: Data, network: Any) -> float:
    candidates = _candidates(network, data.read("valid")[0])
    score, network.threshold = max(
        (_valid_score(data, lambda _, threshold=threshold: _above(candidates, threshold)), threshold)
        for threshold in (0.2, 0.3, 0.4, 0.5)
    )
    return score


def _train_characters(data: Data, rng: random.Random, path: Path) -> None:
    """An LSTM of 384 on 32 streams, 64 characters a step with the state carried, for a fixed time."""
    start = time.perf_counter()
    (text,), _ = data.read("train")
    network = CharacterModel(text, hidden=384)
    optimizer, ids = new_optimizer(network), network.encode(text)
    while time.perf_counter() - start < LM_SECONDS:
        streams, state = ids.roll(rng.randrange(len(ids)))[: len(ids) // 32 * 32].view(32, -1), None
        for at in range(0, streams.shape[1] - 65, 64):
            if (progress := (time.perf_counter() - start) / LM_SECONDS) >= 1:
                break
            scores, state = network(streams[:, at : at + 64], state)
            loss = nn.functional.cross_entropy(scores.flatten(0, 1), streams[:, at + 1 : at + 65].flatten())
            step(network, optimizer, loss, progress)
    torch.save(network, path)


@torch.inference_mode()
def _log_prob(network: CharacterModel, text: str) -> float:
    ids = network.encode(text)
    return -float(nn.functional.cross_entropy(network(ids[None, :-1], None)[0][0], ids[1:], reduction="sum"))
