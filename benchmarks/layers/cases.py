"""What is timed: a shape of work, and the weights and inputs that every contender gets for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

GATES = {"lstm": 4, "gru": 3, "rnn": 1}


@dataclass(frozen=True)
class Settings:
    """The command line's choices. Empty filters leave a suite its own cells and sizes."""

    seconds: float
    rounds: int
    cells: Sequence[str] = ()
    hidden: Sequence[int] = ()
    batch: Sequence[int] = ()
    steps: Sequence[int] = ()

    def among(self, cells: Sequence[str]) -> list[str]:
        return [cell for cell in cells if not self.cells or cell in self.cells]


@dataclass(frozen=True)
class Case:
    """One layer whose input size is its hidden size. Training is the forward pass and every gradient."""

    cell: str
    hidden: int
    batch: int = 32
    steps: int = 50
    ragged: bool = False  # lengths are uniform from a fifth of the steps to all of them
    bidirectional: bool = False
    training: bool = True

    def __str__(self) -> str:
        lengths = "ragged" if self.ragged else "equal"
        work = "train" if self.training else "infer"
        return f"{self.cell:4} {self.hidden:4} {self.batch:5} {self.steps:6} {lengths:6} {work}"

    def lengths(self) -> Tensor:
        shortest = max(1, self.steps // 5) if self.ragged else self.steps
        lengths = torch.randint(shortest, self.steps + 1, (self.batch,), generator=torch.Generator().manual_seed(0))
        lengths[0] = self.steps
        return lengths

    @property
    def flops(self) -> float:
        """Of the matrix products alone, at real positions; a multiply-add counts as two."""
        forward = 4.0 * GATES[self.cell] * self.hidden**2 * int(self.lengths().sum()) * (1 + self.bidirectional)
        return forward * (3 if self.training else 1)


CASE_HEADING = "cell size batch  steps length work "


class Problem:
    """A torch.nn layer, a padded input, and the gradient that arrives at the output."""

    def __init__(self, case: Case) -> None:
        torch.manual_seed(0)
        self.case, self.lengths = case, case.lengths()
        self.layer = getattr(torch.nn, case.cell.upper())(case.hidden, case.hidden, bidirectional=case.bidirectional)
        self.mask = (torch.arange(case.steps)[:, None] < self.lengths).unsqueeze(-1)
        self.x = torch.randn(case.steps, case.batch, case.hidden).mul_(self.mask)
        self.gradient = torch.randn(case.steps, case.batch, case.hidden * (1 + case.bidirectional)).mul_(self.mask)


class Contender(NamedTuple):
    """`run` is what is timed. `read` turns its result into the padded output and then any gradients, input first."""

    run: Callable[[], Any]
    read: Callable[[Any], Sequence[Any]] = list
    tolerance: float = 1e-4


Entry = Callable[[Problem], Contender]


def relative_error(found: Any, expected: Any) -> float:
    """The root mean square of the difference, over that of the expected values."""
    found, expected = (torch.as_tensor(each).detach().double() for each in (found, expected))
    return float((found - expected).norm() / expected.norm().clamp_min(1e-30))


def check_agreement(contenders: dict[str, Contender], label: str) -> None:
    """Stop unless every contender computes what the first does."""
    results = {name: each.read(each.run()) for name, each in contenders.items()}
    first = next(iter(contenders))
    for name, result in results.items():
        tolerance = max(contenders[name].tolerance, contenders[first].tolerance)
        for found, expected in zip(result, results[first], strict=True):
            if not (error := relative_error(found, expected)) <= tolerance:
                raise SystemExit(f"{label}: {name} and {first} differ by {error:.2g}, more than {tolerance}")
