"""The training loop: shuffled batches, clipped AdamW updates, validation after each epoch, and early stopping."""

import math
from collections.abc import Callable
from contextlib import nullcontext
from time import monotonic
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rnnkit.batch import Array, Batch
from rnnkit.errors import OptionError
from rnnkit.kernels.target import host
from rnnkit.network.base import Loss
from rnnkit.network.devices import generators
from rnnkit.network.network import Carry, Network, Stack, carrying
from rnnkit.nn import AdamW
from rnnkit.options import Options
from rnnkit.storage.history import INTERRUPTED, WARNING, Epoch, History
from rnnkit.storage.modelfile import as_model_file_error
from rnnkit.storage.schema import Count, Positive, Saved, State, expect, from_state, to_state
from rnnkit.training.checkpoint import Checkpoint, as_tensors
from rnnkit.training.distributed import ProcessGroup
from rnnkit.training.gradients import Gradients, SharedGradients, Signals, dense_parameters
from rnnkit.training.preparation import Prepared
from rnnkit.training.progress import Progress
from rnnkit.training.schedule import Schedule
from rnnkit.training.validation import Validator
from rnnkit.training.verdict import GROWTH, learned_nothing, still_learning

_VALIDATION_UPDATES = 5000  # an epoch of more than twice as many updates is also validated at this interval
_VALIDATION_FRACTION = 0.1  # the largest fraction of a time budget that one validation may take
_IDLE_TOKENS = 3_000_000  # a network that has never added to the linear model is given up after reading this many
REFIT_SHARE = 0.25
"""The length of the closing run on the training and validation examples, as a fraction of the main run's."""
_ALL_DONE = "all epochs were done"


class _NotFinite(Exception):
    pass


class _Position(Saved):
    """The run's position in its data, and the loop's counters. A checkpoint stores it."""

    shuffler: Any
    """The state of the random generator that shuffles the batches, at the start of the epoch."""
    epoch: Positive = 1
    batches: Count = 0
    """The number of batches of this epoch that are done."""
    loss: float = 0.0
    """The training loss since the last validation, summed over `terms` tokens or items."""
    terms: Count = 0
    stalled: bool = False
    network_helped: bool = False
    """Whether any validation has found a use for the network beside the task's linear model."""
    first_loss: float = 0.0
    """The mean loss of the first batch, before any update."""
    validation_size: Count = 0
    """How many validation examples the time budget allows; 0 without a budget."""


class Trainer:
    """Runs the training loop on a network. `started` is the `time.monotonic()` at which the time budget began."""

    def __init__(
        self, network: Network, prepared: Prepared, processes: ProcessGroup, progress: Progress, started: float
    ) -> None:
        self._network = network
        self._data = data = prepared.batch
        self._validate = Validator(network, prepared, processes)
        self._options = options = prepared.options
        self._processes = processes
        self._progress = progress
        self._started = started
        self._stack = carrying(network.stack, data)
        self._autocast = options.precision == "bfloat16" and processes.device.type == "cpu" and host().bfloat16
        self._tokens = options.batch_tokens * processes.size
        self._epoch_updates = len(data.groups(self._tokens))
        self._max_updates = prepared.max_epochs * self._epoch_updates
        self._gradients = Gradients(data, self._loss) if processes.size == 1 else self._shared_gradients()
        self._optimizer = _optimizer(network, options)
        self._random = np.random.default_rng(options.seed)
        self._position = _Position(self._random.bit_generator.state)
        deadline = options.minutes and 60 * options.minutes / (1 + REFIT_SHARE * bool(prepared.refit_examples))
        self._idle_epochs = _IDLE_TOKENS / prepared.size if prepared.may_drop_layers else math.inf
        self._schedule = Schedule(options.epochs * self._epoch_updates, monotonic() - started, deadline)
        self._best_weights: dict[str, Tensor] = {}
        self._kept_latest = False  # whether `_best_weights` are from the latest validation
        self.history = History(prepared.task.metric, options.clip, options.clip_by)

    def _shared_gradients(self) -> Gradients:
        """Set up data-parallel training. All processes start from the same weights, with different dropout seeds."""
        probe = self._data.take(self._data.groups(self._options.batch_tokens)[0])
        self._network.train()
        dense = dense_parameters(self._network, self._loss(probe, self._network.stack))
        self._processes.copy_leader(self._network.state_dict().values())
        for generator in generators(self._processes.device):
            generator.manual_seed(self._options.seed + 1 + self._processes.rank)
        return SharedGradients(self._data, self._loss, self._network, dense, self._processes)

    def run(self, checkpoint: Checkpoint | None, interrupted: Callable[[], bool]) -> History:
        """Train, leave the network with the weights of its best epoch, and tune the task for those weights."""
        if checkpoint and checkpoint.saved:
            with as_model_file_error(checkpoint.path, "checkpoint"):
                self._restore(checkpoint.saved)
            checkpoint.saved = None
            self._progress.say(f"resuming from {checkpoint.path}, after update {self.history.updates:,}")
        elif self._options.minutes is not None:
            self._budget_validation(60 * self._options.minutes)
        try:
            with self._progress.bar(self._schedule.progress):
                self.history.stopped = self._epochs(checkpoint, interrupted)
        except _NotFinite:
            self.history.stopped = f"the loss or its gradient was not finite at update {self.history.updates + 1}"
            if not self._best_weights:
                raise OptionError(f"{self.history.stopped}; try a lower --learning-rate or --clip") from None
        self._network.load_state_dict(self._best_weights)
        self.history.advice = self._advice()
        if self._validate.tuning and not (self._validate.task.tunes_each_epoch and self._kept_latest):
            self._validate(last=True)
        return self.history

    def _budget_validation(self, budget: float) -> None:
        """Keep each validation to a small part of the time budget, and leave time for the last one."""
        count, seconds = self._validate.fit_into(_VALIDATION_FRACTION * budget)
        self._position.validation_size = count
        self._schedule.reserved = seconds
        if count < self._validate.total:
            self._progress.say(
                f"to keep to --minutes, only {count:,} of the {self._validate.total:,} validation examples are used"
            )

    def _advice(self) -> str:
        """Say what to do about a run that a limit ended too early, or return "" if it ran its course."""
        history, untrained, out_of_time = self.history, self._position.first_loss, self._schedule.out_of_time
        if out_of_time and learned_nothing(history, untrained, self._validate.task.lower_is_better):
            return (
                f"{WARNING}the model has learned next to nothing ({history.metric} {history.best.score:.4f}). The time "
                f"was up after {history.updates:,} updates, and an epoch has {self._epoch_updates:,}; raise --minutes"
            )
        at_limit = out_of_time or (self._schedule.total >= self._max_updates and history.stopped == _ALL_DONE)
        if not (at_limit and self._validate.held_out and still_learning(history)):
            return ""
        epochs = history.epochs[-1].number
        remedy = f"--minutes {2 * (self._options.minutes or 0):g}" if out_of_time else f"--epochs {2 * epochs:.0f}"
        return f"the model was still improving when training ended; for a better one, try {remedy}"

    def _epochs(self, checkpoint: Checkpoint | None, interrupted: Callable[[], bool]) -> str:
        """Run the remaining epochs, and return the reason why training ended."""
        position, schedule = self._position, self._schedule
        while self._epoch(checkpoint, interrupted):
            if schedule.out_of_time:
                return "the time was up"
            if max(schedule.updates, position.epoch * self._epoch_updates) >= schedule.total:
                return _ALL_DONE
            if position.epoch >= self._idle_epochs and not position.network_helped:
                return "the network added nothing to the linear model"
            if position.stalled:
                return "validation stopped improving"
            # A stalled run gets one last epoch with a learning rate that decays to 0, which is often its best.
            position.stalled = position.epoch - self.history.best_epoch >= self._options.patience
            if position.stalled:
                schedule.wind_down(self._epoch_updates)
            position.epoch += 1
            position.batches, position.shuffler = 0, self._random.bit_generator.state
        return INTERRUPTED

    def _epoch(self, checkpoint: Checkpoint | None, interrupted: Callable[[], bool]) -> bool:
        """Train on the rest of this epoch, as far as time allows, and validate. Returns False after Ctrl-C."""

        def signals() -> Signals:
            time_spent = self._schedule.time_spent(monotonic() - self._started)
            return Signals(time_spent, checkpoint is not None and checkpoint.due, interrupted())

        position, groups = self._position, self._data.groups(self._tokens, self._random)
        long_epoch, stop = len(groups) > 2 * _VALIDATION_UPDATES, False
        self._network.train()
        while position.batches < len(groups) and not stop:
            if long_epoch and position.terms and position.batches % _VALIDATION_UPDATES == 0:
                self._validate_and_keep_best(position.epoch - 1 + position.batches / len(groups))
                self._network.train()
            time_spent, save, stop = self._update(groups[position.batches], signals)
            self._schedule.advance(time_spent)
            self._progress.update(self._schedule.progress)
            if self._schedule.progress >= 1:
                stop = False  # the run is at its end anyway
                break
            if checkpoint and (save or stop):
                checkpoint.write(self._state, self._processes.leads)
        partial = (long_epoch or stop) and position.batches < len(groups)
        self._validate_and_keep_best(position.epoch - 1 + position.batches / len(groups) if partial else position.epoch)
        return not stop

    def _loss(self, batch: Batch, stack: Stack | None = None) -> Loss:
        with torch.autocast("cpu", torch.bfloat16) if self._autocast else nullcontext():
            return self._network(batch, stack or self._stack)

    def _update(self, group: Array, signals: Callable[[], Signals]) -> Signals:
        """Make one optimizer update on a batch. Returns the signals that all processes have agreed on."""
        loss, terms, scale, agreed = self._gradients(group, signals)
        clipping = {f"clip_{self._options.clip_by}": self._options.clip or None}
        norm = self._optimizer.step(self._schedule.rate, gradient_scale=scale, **clipping)
        if not math.isfinite(loss + norm):
            raise _NotFinite
        if not self.history.updates:
            self._position.first_loss = loss / max(terms, 1)
        self.history.record(norm)
        self._position.batches += 1
        self._position.loss += loss
        self._position.terms += terms
        return agreed

    def _validate_and_keep_best(self, number: float) -> None:
        """Validate, and keep the weights if they are the best so far."""
        began, history, position = monotonic(), self.history, self._position
        self._kept_latest = False
        loss, score = self._validate()
        if not math.isfinite(loss + score):
            raise _NotFinite
        train_loss, position.loss, position.terms = position.loss / max(position.terms, 1), 0.0, 0
        epoch = Epoch(number, history.updates, monotonic() - self._started, train_loss, loss, score)
        sign = -1 if self._validate.task.lower_is_better else 1
        best = max([*history.epochs, epoch], key=lambda each: (sign * each.score, -each.valid_loss))
        if kept := best is epoch or self._options.keep == "last":
            weights = {name: value.clone() for name, value in self._network.state_dict().items()}
            if not all(np.isfinite(value.cpu().numpy()).all() for value in weights.values()):
                raise _NotFinite
            history.best_epoch, self._best_weights, self._kept_latest = number, weights, True
        history.epochs.append(epoch)
        self._progress.epoch(epoch, history.metric, kept)
        self._schedule.reserved = monotonic() - began
        if self._idle_epochs < math.inf and not position.network_helped:
            position.network_helped = self._processes.from_leader(lambda: self._validate.task.without_network() is None)
        if still_learning(history):
            epochs = math.ceil(GROWTH * history.updates / self._epoch_updates)
            self._schedule.extend(min(epochs * self._epoch_updates, self._max_updates))

    def _state(self) -> State:
        """Collect the state for a checkpoint. Random generators and carried recurrent states are per process."""
        local = {"generators": {each.device.type: each.get_state() for each in generators(self._processes.device)}}
        if isinstance(self._stack, Carry):
            local["carried"] = self._stack.state_dict()
        tensors = {
            "weights": self._network.state_dict(),
            "best": self._best_weights,
            "optimizer": self._optimizer.state_dict(),
            "processes": {str(rank): each for rank, each in enumerate(self._processes.gathered(local))},
        }
        return {
            "tensors": tensors,
            "tuned": self._validate.tuned(),
            "position": to_state(self._position),
            "schedule": to_state(self._schedule),
            "history": to_state(self.history),
            "seconds": monotonic() - self._started,
        }

    def _restore(self, state: State) -> None:
        tensors = as_tensors(state["tensors"])
        for weights in tensors["best"] or tensors["weights"], tensors["weights"]:  # loading checks their shapes
            self._network.load_state_dict(weights)
        self._best_weights = tensors["best"]
        for each in tensors["optimizer"].values():
            from_state(each["steps"], Count)
        self._optimizer.load_state_dict(tensors["optimizer"])
        local = tensors["processes"][str(self._processes.rank)]
        for generator in generators(self._processes.device):  # the run may have begun on another kind of device
            generator.set_state(local["generators"].get(generator.device.type, generator.get_state()))
        if isinstance(self._stack, Carry):
            self._stack.load_state_dict(local["carried"], self._processes.device)
        self._validate.set_tuned(state["tuned"])
        self._position = from_state(state["position"], _Position)
        self._random.bit_generator.state = self._position.shuffler
        if self._position.validation_size:
            self._validate.limit(self._position.validation_size)
        self._schedule = from_state(state["schedule"], Schedule)
        self.history = from_state(state["history"], History)
        self._started = monotonic() - state["seconds"]
        expect(bool(self._best_weights) == bool(self.history.epochs), "the best weights once an epoch is done")


def _optimizer(network: Network, options: Options) -> AdamW:
    factors, groups = network.encoder.rate_factors(options), []
    for parameter in network.parameters():
        rate = options.learning_rate * factors.get(parameter, 1)
        groups.append({"params": [parameter], "lr": rate, "weight_decay": options.weight_decay * (parameter.dim() > 1)})
    return AdamW(groups)
