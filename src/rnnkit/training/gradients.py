"""The gradient of one batch: from one process, or from a shard in each of several."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, distributed, nn

from rnnkit.batch import Array, Batch
from rnnkit.network.base import Loss
from rnnkit.training.distributed import ProcessGroup

_MESSAGE_MB = 25  # PyTorch's default, but without its small first message
_UNUSED, _DENSE = -1, -2  # in place of the number of rows of a sparse gradient


class Signals(NamedTuple):
    """What a process wants to do after a step. All must act alike, so each acts on the largest that any has sent."""

    clock: float
    """The share of the time budget that is spent."""
    save: bool
    stop: bool


class Outcome(NamedTuple):
    loss: float
    terms: int
    """The number of tokens or items that `loss` is summed over."""
    scale: float
    """The factor from the parameters' `grad` to the gradient of the mean loss."""
    signals: Signals


class Gradients:
    def __init__(self, data: Batch, loss: Callable[[Batch], Loss]) -> None:
        self._data = data
        self._loss = loss

    def __call__(self, group: Array, signals: Callable[[], Signals]) -> Outcome:
        """Set the parameters' `grad` for one of the data's groups."""
        total, terms = self._loss(self._data.take(group))
        (total / max(terms, 1)).backward()
        return Outcome(total.item(), terms, 1.0, signals())


class SharedGradients(Gradients):
    """Every process ends with the gradient that one process would find on the whole group.

    DistributedDataParallel averages the parameters in `dense`. It takes sparse gradients only from torch.nn's own
    embeddings, and NCCL cannot add them, so the processes gather one another's rows of the other parameters.
    """

    def __init__(
        self, data: Batch, loss: Callable[[Batch], Loss], network: nn.Module, dense: set[str], processes: ProcessGroup
    ):
        super().__init__(data, loss)
        self._team = processes
        parameters = dict(network.named_parameters())
        self._others = [parameter for name, parameter in parameters.items() if name not in dense]
        self._parallel = nn.parallel.DistributedDataParallel(
            _Calling([parameter for name, parameter in parameters.items() if name in dense], loss),
            init_sync=False,
            bucket_cap_mb=_MESSAGE_MB,
            find_unused_parameters=True,
            gradient_as_bucket_view=True,
        )

    def __call__(self, group: Array, signals: Callable[[], Signals]) -> Outcome:
        shard = group[self._team.share(len(group))]
        # A process with no share must still join the backward pass. It reads the first item, which counts for nothing.
        weight = min(len(shard), 1)
        total, terms = self._parallel(self._data.take(shard if weight else group[:1]))
        (total * weight).backward()

        own = [total.item() * weight, terms * weight, *signals(), *map(_height, self._others)]
        notes = self._gathered(torch.tensor(own, dtype=torch.float64, device="cpu")).T.tolist()
        (losses, counts, *wishes), heights = (
            notes[: len(own) - len(self._others)],
            notes[len(own) - len(self._others) :],
        )
        for parameter, each in zip(self._others, heights, strict=True):
            self._average(parameter, list(map(int, each)))
        terms, (clock, save, stop) = int(sum(counts)), map(max, wishes)
        return Outcome(sum(losses), terms, self._team.size / max(terms, 1), Signals(clock, bool(save), bool(stop)))

    def _gathered(self, tensor: Tensor) -> Tensor:
        """Every process's tensor, stacked."""
        gathered = tensor.new_empty(self._team.size, *tensor.shape)
        distributed.all_gather(list(gathered), tensor)
        return gathered

    def _average(self, parameter: Tensor, heights: list[int]) -> None:
        """`heights` are what `_height` gave in each process."""
        gradient = parameter.grad
        if _DENSE in heights:
            parameter.grad = torch.zeros_like(parameter) if gradient is None else gradient.to_dense() / len(heights)
            distributed.all_reduce(parameter.grad)
        elif max(heights) != _UNUSED:
            # One message holds both: the last column has the bits of each row's number.
            message = parameter.new_zeros(max(*heights, 1), parameter.shape[1] + 1)
            if gradient is not None:
                own = message[: heights[self._team.rank]]
                torch.div(gradient._values(), len(heights), out=own[:, :-1])
                own.view(torch.int32)[:, -1] = gradient._indices()[0]
            parts = zip(self._gathered(message), heights, strict=True)
            table = torch.cat([part[: max(height, 0)] for part, height in parts])
            rows, values = table.view(torch.int32)[None, :, -1].long(), table[:, :-1].contiguous()
            parameter.grad = torch.sparse_coo_tensor(rows, values, parameter.shape, check_invariants=False)


def _height(parameter: Tensor) -> int:
    if parameter.grad is None:
        return _UNUSED
    return len(parameter.grad._values()) if parameter.grad.is_sparse else _DENSE


def dense_parameters(network: nn.Module, loss: Loss) -> set[str]:
    """Those that get a dense gradient from this loss. Only a backward pass can tell: a tied table is used both ways."""
    loss.total.backward()
    names = {name for name, parameter in network.named_parameters() if _height(parameter) == _DENSE}
    network.zero_grad()
    return names


class _Calling(nn.Module):
    """A function, as a module that owns only these parameters."""

    def __init__(self, parameters: list[nn.Parameter], function: Callable[[Batch], Loss]) -> None:
        super().__init__()
        self.own = nn.ParameterList(parameters)
        self.idle = nn.Parameter(
            parameters[0].new_zeros(1)
        )  # else PyTorch warns that it looked for unused ones in vain
        self._function = function

    def forward(self, batch: Batch) -> Loss:
        return self._function(batch)
