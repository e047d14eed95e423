"""Shuffled batches, clipped AdamW steps on a schedule, validation after each epoch, and the best weights kept."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from itertools import count
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from rnnkit.errors import OptionError
from rnnkit.features.batch import Batch
from rnnkit.kernels.target import host
from rnnkit.networks.carry import carrying
from rnnkit.networks.network import Network
from rnnkit.nn import AdamW
from rnnkit.options import Options
from rnnkit.tasks.base import Task
from rnnkit.training.history import Epoch, History
from rnnkit.training.progress import Progress
from rnnkit.training.schedule import Schedule

_LINEAR_MODEL_RATE = 6.0  # times the learning rate: its weights start at 0 and its inputs are small


class Validation(NamedTuple):
    loss: float
    score: float


class _NotFinite(Exception):
    pass


class Trainer:
    """`started` is when the user's clock began, by `time.monotonic`."""

    def __init__(
        self, network: Network, task: Task[Any, Any], data: Batch, options: Options, progress: Progress, started: float
    ) -> None:
        self._network = network
        self._data = data
        self._stack = carrying(network.stack, data)
        self._lowered = options.precision == "bfloat16" and host().bfloat16
        self._options = options
        self._progress = progress
        self._started = started
        self._sign = -1 if task.lower_is_better else 1
        self._optimizer = _optimizer(network, options)
        self._random = np.random.default_rng(options.seed)
        self._epoch_steps = len(data.groups(options.batch_tokens))
        deadline = None if options.minutes is None else started + 60 * options.minutes
        self._schedule = Schedule(options.epochs * self._epoch_steps, deadline)
        self._best_weights: dict[str, Tensor] = {}
        self.history = History(task.headline, options.clip, options.clip_by)

    def run(self, validate: Callable[[], Validation]) -> History:
        """Train, and leave the network with the weights of its best epoch."""
        try:
            with self._progress:
                self.history.stopped = self._epochs(validate)
        except _NotFinite:
            self.history.stopped = f"the loss or its gradient was not finite at step {self.history.steps + 1}"
            if not self._best_weights:
                raise OptionError(f"{self.history.stopped}; try a lower --learning-rate or --clip") from None
        self._network.load_state_dict(self._best_weights)
        return self.history

    def _epochs(self, validate: Callable[[], Validation]) -> str:
        """Returns why training ended."""
        stalled = False
        for number in count(1):
            train_loss = self._epoch()
            began = monotonic()
            loss, score = validate()
            if not math.isfinite(loss + score):
                raise _NotFinite
            self._note(Epoch(number, self.history.steps, monotonic() - self._started, train_loss, loss, score))
            if self._schedule.progress >= 1 and self._schedule.out_of_time:
                return "the time was up"
            if number == self._options.epochs:
                return "all epochs were done"
            if stalled:
                break
            self._schedule.reserve(monotonic() - began)
            # A stalled run gets one last epoch on a rate that falls to 0, which is often its best.
            if stalled := number - self.history.best_epoch >= self._options.patience:
                self._schedule.wind_down(self._epoch_steps)
        return "validation stopped improving"

    def _epoch(self) -> float:
        """One pass, or as much of one as there is time for. Returns the mean loss."""
        self._network.train()
        total, terms = 0.0, 0
        for items in self._data.groups(self._options.batch_tokens, self._random):
            loss, size = self.step(self._data.take(items))
            total, terms = total + loss, terms + size
            self._schedule.advance()
            self._progress.step(self._schedule.progress)
            if self._schedule.progress >= 1:
                break
        return total / max(terms, 1)

    def step(self, batch: Batch) -> tuple[float, int]:
        """One update. Returns the summed loss and the number of its terms."""
        with torch.autocast("cpu", torch.bfloat16) if self._lowered else nullcontext():
            total, terms = self._network(batch, self._stack)
        (total / max(terms, 1)).backward()
        clipping = {f"clip_{self._options.clip_by}": self._options.clip or None}
        norm = self._optimizer.step(self._schedule.rate, **clipping)
        if not math.isfinite((loss := total.item()) + norm):
            raise _NotFinite
        self.history.record(norm)
        return loss, terms

    def _note(self, epoch: Epoch) -> None:
        history = self.history
        history.epochs.append(epoch)
        best = max(history.epochs, key=lambda each: (self._sign * each.score, -each.valid_loss))
        if best is epoch:
            weights = {name: value.clone() for name, value in self._network.state_dict().items()}
            if not all(np.isfinite(value.numpy()).all() for value in weights.values()):
                history.epochs.pop()
                raise _NotFinite
            history.best_epoch, self._best_weights = epoch.number, weights
        self._progress.epoch(epoch, history.metric, best is epoch)


def _optimizer(network: Network, options: Options) -> AdamW:
    factors = {"encoder.embedding.table": options.embedding_rate, "encoder.linear.weights": _LINEAR_MODEL_RATE}
    groups = []
    for name, parameter in network.named_parameters():
        decay = options.weight_decay if parameter.dim() > 1 else 0.0
        groups.append(
            {"params": [parameter], "lr": options.learning_rate * factors.get(name, 1), "weight_decay": decay}
        )
    return AdamW(groups)
