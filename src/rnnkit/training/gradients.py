"""Computes the gradient of a batch, in one process or data-parallel across several."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, distributed, nn

from rnnkit.batch import Array, Batch
from rnnkit.network.base import Loss
from rnnkit.training.distributed import ProcessGroup

_BUCKET_MB = 25  # PyTorch's default, but without its small first bucket
_UNUSED, _DENSE = -1, -2  # row counts that mark a missing and a dense gradient


class Signals(NamedTuple):
    """Control values (time used, save a checkpoint, stop) that all processes agree on after each update."""

    time_spent: float
    """The fraction of the time budget that is used."""
    save: bool
    stop: bool


class BackwardResult(NamedTuple):
    loss: float
    terms: int
    """The number of tokens or items that `loss` is summed over."""
    scale: float
    """The factor that turns the parameters' `grad` into the gradient of the mean loss."""
    signals: Signals


class Gradients:
    """Computes the gradient of the mean loss in a single process."""

    def __init__(self, data: Batch, loss: Callable[[Batch], Loss]) -> None:
        self._data = data
        self._loss = loss

    def __call__(self, group: Array, signals: Callable[[], Signals]) -> BackwardResult:
        """Run the forward and backward pass on the minibatch with the indices `group`, and return its loss."""
        total, terms = self._loss(self._data.take(group))
        (total / max(terms, 1)).backward()
        return BackwardResult(total.item(), terms, 1.0, signals())


class SharedGradients(Gradients):
    """Computes the gradient data-parallel. Every process ends with the gradient of the whole batch.

    DistributedDataParallel averages the parameters in `dense`. It takes sparse gradients only from torch.nn's own
    embeddings, and NCCL cannot add them, so the processes gather one another's rows of the other parameters.
    """

    def __init__(
        self, data: Batch, loss: Callable[[Batch], Loss], network: nn.Module, dense: set[str], processes: ProcessGroup
    ):
        super().__init__(data, loss)
        self._processes = processes
        parameters = dict(network.named_parameters())
        self._not_dense = [parameter for name, parameter in parameters.items() if name not in dense]
        self._parallel = nn.parallel.DistributedDataParallel(
            _LossModule([parameter for name, parameter in parameters.items() if name in dense], loss),
            init_sync=False,
            bucket_cap_mb=_BUCKET_MB,
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
        )

    def __call__(self, group: Array, signals: Callable[[], Signals]) -> BackwardResult:
        shard = group[self._processes.share(len(group))]
        # A process with an empty shard must still join the backward pass. It reads the first item, with weight 0.
        weight = min(len(shard), 1)
        total, terms = self._parallel(self._data.take(shard if weight else group[:1]))
        (total * weight).backward()

        local = [total.item() * weight, terms * weight, *signals(), *map(_gradient_rows, self._not_dense)]
        by_field = self._gathered(torch.tensor(local, dtype=torch.float64, device="cpu")).T.tolist()
        losses, term_counts, times_spent, saves, stops, *row_counts = by_field
        for parameter, counts in zip(self._not_dense, row_counts, strict=True):
            self._average(parameter, list(map(int, counts)))
        terms, agreed = int(sum(term_counts)), Signals(max(times_spent), any(saves), any(stops))
        return BackwardResult(sum(losses), terms, self._processes.size / max(terms, 1), agreed)

    def _gathered(self, tensor: Tensor) -> Tensor:
        """Gather a tensor from every process, stacked by rank."""
        gathered = tensor.new_empty(self._processes.size, *tensor.shape)
        distributed.all_gather(list(gathered), tensor)
        return gathered

    def _average(self, parameter: Tensor, row_counts: list[int]) -> None:
        """All-reduce a parameter's sparse or dense gradient to its mean. `row_counts` has each process's row count."""
        gradient = parameter.grad
        if _DENSE in row_counts:
            parameter.grad = torch.zeros_like(parameter) if gradient is None else gradient.to_dense() / len(row_counts)
            distributed.all_reduce(parameter.grad)
        elif max(row_counts) != _UNUSED:
            # One message holds values and indices: its last column has the bits of each row's int32 index.
            message = parameter.new_zeros(max(*row_counts, 1), parameter.shape[1] + 1)
            if gradient is not None:
                local = message[: row_counts[self._processes.rank]]
                torch.div(gradient._values(), len(row_counts), out=local[:, :-1])
                local.view(torch.int32)[:, -1] = gradient._indices()[0]
            parts = zip(self._gathered(message), row_counts, strict=True)
            table = torch.cat([part[: max(count, 0)] for part, count in parts])
            rows, values = table.view(torch.int32)[None, :, -1].long(), table[:, :-1].contiguous()
            parameter.grad = torch.sparse_coo_tensor(rows, values, parameter.shape, check_invariants=False)


def _gradient_rows(parameter: Tensor) -> int:
    if parameter.grad is None:
        return _UNUSED
    return len(parameter.grad._values()) if parameter.grad.is_sparse else _DENSE


def dense_parameters(network: nn.Module, loss: Loss) -> set[str]:
    """Return the names of the parameters that get a dense gradient from this loss.

    Only a backward pass can tell, since a tied embedding table gets both a sparse and a dense one.
    """
    loss.total.backward()
    names = {name for name, parameter in network.named_parameters() if _gradient_rows(parameter) == _DENSE}
    network.zero_grad()
    return names


class _LossModule(nn.Module):
    """Wraps a loss function as a module that owns only these parameters, for DistributedDataParallel."""

    def __init__(self, parameters: list[nn.Parameter], function: Callable[[Batch], Loss]) -> None:
        super().__init__()
        self.local = nn.ParameterList(parameters)
        # Without a parameter that is never used, PyTorch warns that `find_unused_parameters` found none.
        self.idle = nn.Parameter(parameters[0].new_zeros(1))
        self._function = function

    def forward(self, batch: Batch) -> Loss:
        return self._function(batch)
