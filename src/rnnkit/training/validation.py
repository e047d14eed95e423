"""Computes a network's loss and score on the validation data."""

import math
from collections.abc import Sequence
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
from msgspec.structs import asdict

from rnnkit.backends.pytorch import TorchBackend
from rnnkit.inputs.base import Tokenized
from rnnkit.network.base import Loss
from rnnkit.network.network import Network
from rnnkit.options import BeamDecoding
from rnnkit.storage.schema import Saved, State, from_state, to_state
from rnnkit.tasks.backend import Outputs
from rnnkit.training.distributed import ProcessGroup
from rnnkit.training.preparation import Prepared

_MIN_EXAMPLES = 32  # a time budget never cuts the validation set below this
_GROWTH = 4  # size ratio of successive timed samples


class Validation(NamedTuple):
    loss: float
    score: float


class Validator:
    """Computes validation loss and score when called, and tunes thresholds if `tuning`. Processes share the work."""

    def __init__(self, network: Network, prepared: Prepared, processes: ProcessGroup) -> None:
        self.task, self.tuning, self.total = prepared.task, prepared.tuning, len(prepared.validation)
        self.held_out = prepared.held_out
        self._network = network
        self._all = prepared.validation, prepared.validation_inputs
        self._processes = processes
        self.limit(self.total)

    def limit(self, count: int) -> None:
        """Validate on a fixed random sample of this many examples from now on."""
        self._examples, self._tokenized = examples, tokenized = self._all
        if count < self.total:
            chosen = sorted(np.random.default_rng(0).permutation(self.total)[:count].tolist())
            self._examples, self._tokenized = examples, tokenized = _subset(examples, tokenized, chosen)
        if self._processes.size > 1:
            examples, tokenized = _subset(examples, tokenized, range(count)[self._processes.share(count)])
        self._batch = self.task.batch(tokenized, examples) if examples else None

    def fit_into(self, seconds: float) -> tuple[int, float]:
        """Subsample the validation set so that a pass takes about `seconds` at most. Returns its size and duration.

        Growing samples are timed, since a small one overstates the time per example.
        """
        if self.total <= _MIN_EXAMPLES:
            return self.total, 0.0
        tuned, count = self.tuned(), _MIN_EXAMPLES
        self._seconds_per_example(count)  # the first call compiles kernels
        while (cost := self._seconds_per_example(count)) * self.total > seconds:
            if _GROWTH * count >= min(seconds / cost, self.total):
                break
            count *= _GROWTH
        count = min(max(int(seconds / cost), _MIN_EXAMPLES), self.total)
        self.set_tuned(tuned)
        self.limit(count)
        return count, cost * count

    def _seconds_per_example(self, count: int) -> float:
        self.limit(count)
        began = monotonic()
        self()
        return max(1e-9, *self._processes.gathered((monotonic() - began) / count))

    def __call__(self, last: bool = False) -> Validation:
        outputs, loss = self._predictions()
        validation = Validation(loss, math.nan)
        if math.isfinite(loss):
            if self.tuning and (last or self.task.tunes_each_epoch):
                self.task.tune(self._examples, self._tokenized, outputs)
            scores = self.task.scores(self._examples, self.task.results(self._tokenized, outputs), interval=False)
            validation = Validation(loss, scores[self.task.metric])
        return self._processes.gathered(validation)[0]  # different CPUs may round differently

    def best_adjustment(self) -> float:
        """Return the head's adjustment that scores best. Each counts with its neighbours, since scores are noisy."""
        head, scores = self._network.head, []
        weights = {name: value.clone() for name, value in head.state_dict().items()}
        for value in head.adjustments:
            head.adjust(value)
            scores.append(self().score)
            head.load_state_dict(weights)
        smoothed = np.convolve(np.pad(scores, 1, mode="edge"), [1, 2, 1], "valid")
        return head.adjustments[int(smoothed.argmin() if self.task.lower_is_better else smoothed.argmax())]

    def _predictions(self) -> tuple[Outputs, float]:
        """Predict all validation examples. Returns the outputs and the mean loss."""
        parameters = dict(self._network.named_parameters())
        self._processes.copy_leader(each for name, each in self._network.state_dict().items() if name not in parameters)
        losses: list[Loss] = []
        greedy = {"beam": 1} if issubclass(self.task.decoding_class, BeamDecoding) else {}
        decoding = self.task.decoding_class(**greedy, **self.task.scoring)
        local = {} if self._batch is None else TorchBackend(self._network).predict(self._batch, decoding, losses)
        shard = local, sum(part.total.item() for part in losses), sum(part.terms for part in losses)
        parts, totals, terms = zip(*self._processes.gathered(shard), strict=True)
        outputs = {name: np.concatenate([part[name] for part in parts if part]) for name in parts[0]}
        return outputs, sum(totals) / max(sum(terms), 1)

    def tuned(self) -> State:
        """Return a snapshot of the task's tunable fields, such as thresholds, for `set_tuned` to restore."""
        return to_state({name: value for name, value in asdict(self.task).items() if not isinstance(value, Saved)})

    def set_tuned(self, state: State) -> None:
        restored = from_state(to_state(self.task) | state, type(self.task))
        for name in state:
            setattr(self.task, name, getattr(restored, name))


def _subset(examples: Sequence[Any], tokenized: Tokenized, chosen: Sequence[int]) -> tuple[list[Any], Tokenized]:
    return [examples[at] for at in chosen], tokenized.select(chosen)
