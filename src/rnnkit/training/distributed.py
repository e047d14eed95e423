"""Data-parallel training under `torchrun`. A process that was started alone forms a group of one."""

import atexit
import os
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from datetime import timedelta
from functools import cache
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor, distributed

from rnnkit.errors import Error
from rnnkit.io.messages import say
from rnnkit.network.devices import device_named

_POLL_SECONDS = 0.02
_JOIN_SECONDS = 60.0  # how long the first process waits for the others to call `train` too


def rank_and_size() -> tuple[int, int]:
    """Return this process's rank and the world size. RANK alone is ignored, since other programs may set it."""
    if not {"RANK", "WORLD_SIZE", "MASTER_ADDR", "MASTER_PORT"} <= os.environ.keys():
        return 0, 1
    return int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])


def restarts() -> int:
    """Return how many times `torchrun` has restarted this job after a failure."""
    return int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))


class ProcessGroup(NamedTuple):
    """The processes of one run, with this process's rank and device."""

    rank: int
    size: int
    device: torch.device

    @classmethod
    def join(cls, device_name: str) -> Self:
        """Set up distributed training with the other `torchrun` processes. If they time out, rank 0 trains alone.

        The process group stays open for later runs, until the process ends.
        """
        rank, size = rank_and_size()
        if size > 1 and device_name == "cuda":
            device_name = f"cuda:{os.environ.get('LOCAL_RANK', 0)}"
        device = device_named(device_name)
        store = _rendezvous(rank, size) if size > 1 else None
        if store is None:
            return cls(0, 1, device)
        if not distributed.is_initialized():
            if device.type == "cuda":
                torch.cuda.set_device(device)
            backend = "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo"
            with _batch_priority():
                distributed.init_process_group(backend, store=store, rank=rank, world_size=size)
            atexit.register(_leave)
        return cls(rank, size, device)

    @property
    def leads(self) -> bool:
        """Whether this is the leader (rank 0), which prints progress and reads and writes the checkpoint."""
        return self.rank == 0

    def share(self, count: int) -> slice:
        """Return the slice of `count` items that this process handles. Rank 0's is empty only if `count` is 0."""
        first, stop = (-(-count * rank // self.size) for rank in (self.rank, self.rank + 1))
        return slice(first, stop)

    def gathered[T](self, value: T) -> list[T]:
        """Gather a value from every process, in the order of their ranks."""
        values = [value] * self.size
        if self.size > 1:
            distributed.all_gather_object(values, value)
        return values

    def from_leader[T](self, work: Callable[[], T]) -> T:
        """Run `work` in the leader only, and broadcast its result. An `rnnkit.Error` is raised in all processes."""
        if self.size == 1:
            return work()
        outcome: list[Any] = [None]
        if self.leads:
            try:
                outcome = [work()]
            except Error as error:
                outcome = [error]
        distributed.broadcast_object_list(outcome)
        if isinstance(outcome[0], Error):
            raise outcome[0]
        return outcome[0]

    def copy_leader(self, tensors: Iterable[Tensor]) -> None:
        """Broadcast the tensors in place from rank 0 to all processes."""
        for tensor in tensors if self.size > 1 else ():
            distributed.broadcast(tensor, 0)


@contextmanager
def pinned_to_core() -> Iterator[None]:
    """Pin this process to one core, if the machine runs one single-threaded process per core. Linux only.

    A process that wakes from a collective operation would otherwise often be queued behind another.
    """
    with ExitStack() as stack:
        if sys.platform == "linux" and torch.get_num_threads() == 1:
            cores = sorted(os.sched_getaffinity(0))
            if 1 < len(cores) == int(os.environ.get("LOCAL_WORLD_SIZE", 1)):
                os.sched_setaffinity(0, [cores[int(os.environ["LOCAL_RANK"])]])
                stack.callback(os.sched_setaffinity, 0, cores)
        yield


@cache
def _store() -> Any:
    """Connect to torchrun's key-value store. If the launcher has none, the leader serves one, as with `env://`."""
    api: Any = distributed  # its annotations leave out the stores
    serves = rank_and_size()[0] == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    address = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    options = {"timeout": timedelta(minutes=30), "wait_for_workers": False, "multi_tenant": True}
    return api.PrefixStore("rnnkit", api.TCPStore(*address, is_master=serves, **options))


def _rendezvous(rank: int, size: int) -> Any:
    """Wait for all processes to join, and return a key-value store for this attempt. Rank 0 gets None on timeout.

    The store outlives a restart, and keeps the dead processes' addresses. Nodes may count restarts differently, so the
    leader numbers the attempt: every other process takes a ticket, and reads that number as the answer to it.
    """
    api: Any = distributed
    store = _store()
    if rank:
        try:
            attempt = store.get(f"answer/{store.add('tickets', 1)}").decode()
            store.add(f"joined/{attempt}", 1)
            complete = store.get(f"complete/{attempt}") == b"True"
        except api.DistError:  # the store timed out, or the first process has ended
            complete = False
        if not complete:
            raise Error(f"process {rank} was not joined by all the others; call train in all, or only in process 0")
    else:
        attempt, answered, deadline = str(store.add("attempts", 1)), 0, time.monotonic() + _JOIN_SECONDS
        while not (complete := store.add(f"joined/{attempt}", 0) == size - 1) and time.monotonic() < deadline:
            for ticket in range(answered + 1, (answered := store.add("tickets", 0)) + 1):
                store.set(f"answer/{ticket}", attempt)
            time.sleep(_POLL_SECONDS)
        store.set(f"complete/{attempt}", str(complete))
        if not complete:
            say(f"not all of the {size} processes called train within {_JOIN_SECONDS:g} s: process 0 trains alone")
    return api.PrefixStore(attempt, store) if complete else None


@contextmanager
def _batch_priority() -> Iterator[None]:
    """Give threads that start in this block SCHED_BATCH on Linux, so that they do not preempt others on waking.

    Gloo's socket thread would otherwise preempt the thread whose lock it then spins on, and delay each exchange.
    """
    with ExitStack() as stack:
        if sys.platform == "linux":
            with suppress(OSError):
                usual = os.sched_getscheduler(0), os.sched_getparam(0)
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, *usual)
        yield


def _leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()
