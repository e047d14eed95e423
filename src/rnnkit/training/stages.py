"""The stages of a run: solving any linear model, training, refitting on all the data, and dropping idle layers."""

import math
import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from copy import copy
from dataclasses import dataclass, replace
from time import monotonic
from typing import Any

from rnnkit.backends.build import build
from rnnkit.cells import CellFactory
from rnnkit.errors import OptionError
from rnnkit.network.base import Head
from rnnkit.network.devices import default_device
from rnnkit.network.network import Network
from rnnkit.options import Options
from rnnkit.storage.history import INTERRUPTED, History
from rnnkit.training.checkpoint import Checkpoint
from rnnkit.training.distributed import ProcessGroup, pinned_to_core
from rnnkit.training.loop import REFIT_SHARE, Trainer
from rnnkit.training.preparation import Prepared, with_held_out
from rnnkit.training.progress import Progress
from rnnkit.training.validation import Validator

_SOLVING_SHARE = 0.4  # the part of the time that is left which solving may take
_DUPLICATE_SIGNAL_SECONDS = 1.0  # a launcher that forwards the signal makes one Ctrl-C arrive twice


@dataclass
class Stages:
    """Takes a network through the stages of a run that began at the `time.monotonic()` of `started`."""

    cell: CellFactory
    processes: ProcessGroup
    progress: Progress
    started: float
    from_scratch: bool
    """False when fine-tuning, where a new attempt or a newly solved linear model would forget the earlier data."""

    def run(
        self, prepared: Prepared, network: Network, checkpoint: Checkpoint | None
    ) -> tuple[Prepared, Network, History]:
        """Train, and return `prepared` with the final task and options, the final network and the history."""
        described = prepared.task.describe()
        prepared, network, history = self._best_attempt(prepared, network, checkpoint)
        best = history.best
        self.progress.say(f"kept epoch {best.number:.5g}, with {history.metric} {best.score:.4f}; {history.stopped}")
        for fact, value in prepared.task.describe().items():
            if fact not in described:  # what validation has chosen
                self.progress.say(f"{fact}: {value}")
        if history.stopped == INTERRUPTED:
            return prepared, network, history
        idle = prepared.may_drop_layers and self.processes.from_leader(lambda: bool(prepared.task.without_network()))
        prepared = self._adjusted(prepared, network)
        if prepared.refit_examples:
            prepared, network = self._refitted(prepared, network, history, idle)
        if name := network.head.adjusted_option:
            network.head.adjust(getattr(prepared.options, name) or 0.0)
        if idle:
            self.progress.say("the recurrent layers added nothing on validation data, so only the linear model is kept")
            prepared, network = self._without_layers(prepared, network)
        return prepared, network, history

    def _best_attempt(
        self, unsolved: Prepared, network: Network, checkpoint: Checkpoint | None
    ) -> tuple[Prepared, Network, History]:
        """Train until an attempt is good enough. Only the first has a checkpoint; a resumed run repeats the others."""
        task, options, best = unsolved.task, unsolved.options, None
        sign = -1 if task.lower_is_better else 1
        for number in range(1, options.attempts + 1 if self.from_scratch and unsolved.held_out else 2):
            if number > 1:
                self.progress.say(f"attempt {number} of up to {options.attempts}, from new random weights")
                unsolved = unsolved._replace(task=copy(task))  # each attempt tunes its own
                network, checkpoint = build(task, options, self.cell), None
            began, prepared = monotonic(), self._solved(unsolved, network)
            history = self._train(prepared, network, checkpoint, self.progress)
            if best is None or sign * history.best.score > sign * best[2].best.score:
                best = prepared, network, history
            if history.stopped == INTERRUPTED:
                best[2].stopped = INTERRUPTED
            no_time = monotonic() - began > self._seconds_left(options) / (1 + REFIT_SHARE)
            done = history.stopped == INTERRUPTED or history.best.score >= task.good_enough
            if done or any(self.processes.gathered(no_time)):
                break
        assert best is not None
        return best

    def _seconds_left(self, options: Options) -> float:
        return self.started + 60 * (options.minutes or math.inf) - monotonic()

    def _solved(self, prepared: Prepared, network: Network) -> Prepared:
        if not self.from_scratch or type(network.head).solve is Head.solve:
            return prepared
        options, began = prepared.options, monotonic()
        allowed = _SOLVING_SHARE * self._seconds_left(options)
        validation = prepared.task.batch(prepared.validation_inputs, prepared.validation) if prepared.tuning else None
        batch, chosen = network.head.solve(
            network.encoder, options, prepared.batch, validation, lambda: monotonic() - began > allowed
        )
        options = replace(options, **self.processes.from_leader(lambda: chosen))
        if options != prepared.options:
            self.progress.say(f"solved the linear model, with {options.summary(chosen)}")
        return prepared._replace(batch=batch, options=options)

    def _train(
        self, prepared: Prepared, network: Network, checkpoint: Checkpoint | None, progress: Progress
    ) -> History:
        network.to(self.processes.device)
        with default_device(self.processes.device), pinned_to_core(), _deferred_interrupt() as interrupted:
            history = Trainer(network, prepared, self.processes, progress, self.started).run(checkpoint, interrupted)
        network.cpu()
        return history

    def _adjusted(self, prepared: Prepared, network: Network) -> Prepared:
        """Choose the option that the head applies after training, unless the user has set it."""
        name = network.head.adjusted_option
        if not (name and prepared.tuning) or getattr(prepared.options, name) is not None:
            return prepared
        chosen: dict[str, Any] = {name: Validator(network, prepared, self.processes).best_adjustment()}
        options = replace(prepared.options, **chosen)
        self.progress.say(f"validation chose {options.summary(chosen)}")
        return prepared._replace(options=options)

    def _refitted(self, prepared: Prepared, network: Network, history: History, idle: bool) -> tuple[Prepared, Network]:
        """Go on training with the held-out examples too. What was tuned on them, such as a threshold, stays."""
        self.progress.say(f"refitting on all the data, with the {len(prepared.validation):,} held-out examples")
        whole = with_held_out(prepared, max(round(REFIT_SHARE * history.best_epoch), 1))
        larger = build(whole.task, whole.options, self.cell)
        larger.inherit(network)
        solved = self._solved(whole, larger)
        if not idle or solved.batch is whole.batch:  # a linear model that is kept alone and was solved needs no epochs
            try:
                stopped = self._train(solved, larger, None, Progress(quiet=True)).stopped
            except OptionError as error:  # its loss was not finite
                self.progress.say(f"kept the model from before refitting: {error}")
                return prepared, network
            if stopped == INTERRUPTED:
                history.stopped = INTERRUPTED
                return prepared, network
        return prepared._replace(task=whole.task), larger

    def _without_layers(self, prepared: Prepared, network: Network) -> tuple[Prepared, Network]:
        task = prepared.task.without_network() or prepared.task
        options = replace(prepared.options, layers=0, deep_output=0)
        smaller = build(task, options, self.cell)
        own, trained = smaller.state_dict(), network.state_dict()
        smaller.load_state_dict(own | {name: trained[name] for name in own if trained[name].shape == own[name].shape})
        return prepared._replace(task=task, options=options), smaller


@contextmanager
def _deferred_interrupt() -> Iterator[Callable[[], bool]]:
    """Defer Ctrl-C, so that it never lands inside an update. Yields a function that says whether it was pressed.

    A second Ctrl-C raises KeyboardInterrupt as usual. A program's own signal handler is left in place.
    """
    times: list[float] = []

    def handle(*signal_and_frame: object) -> None:
        times.append(monotonic())
        if times[-1] - times[0] > _DUPLICATE_SIGNAL_SECONDS:
            raise KeyboardInterrupt

    with ExitStack() as stack:
        is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        if is_default and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, handle))
        yield lambda: bool(times)
