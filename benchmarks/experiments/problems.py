"""Synthetic problems whose answers depend on inputs long past; and a network that answers them."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import rnnkit.nn
from rnnkit.cells import CellFactory

HIDDEN = 64
BATCH = 32

_NOUNS = 10
_FILLERS = 20
_SYMBOLS = 16  # of keys, of values and of fillers, in `recall`


class Problem(NamedTuple):
    draw: Callable[[int], tuple[Tensor, Tensor]]  # so many new inputs (time, batch, features), and their answers
    loss: Callable[[Tensor, Tensor], Tensor]
    error: Callable[[Tensor, Tensor], Tensor]
    answers: int = 1  # the last so many steps each give one
    scores: int = 1  # in an answer


def agreement(distance: int) -> Problem:
    """A singular or plural noun, then `distance` words that have no number: is the verb "was" or "were"?"""

    def draw(count: int) -> tuple[Tensor, Tensor]:
        subjects = torch.randint(2 * _NOUNS, (1, count))
        words = torch.cat([subjects, 2 * _NOUNS + torch.randint(_FILLERS, (distance, count))])
        return torch.eye(2 * _NOUNS + _FILLERS)[words], (subjects[0] >= _NOUNS).float()

    def error(scores: Tensor, plural: Tensor) -> Tensor:
        return ((scores > 0) != plural).float().mean()

    return Problem(draw, functional.binary_cross_entropy_with_logits, error)


def adding(steps: int) -> Problem:
    """Numbers uniform in 0 to 1, with one marked in each half: what is the sum of the two?

    Hochreiter and Schmidhuber (1997). Always answering 1 has a mean squared error of 1/6.
    """

    def draw(count: int) -> tuple[Tensor, Tensor]:
        numbers, marks = torch.rand(steps, count), torch.zeros(steps, count)
        for start, stop in ((0, steps // 2), (steps // 2, steps)):
            marks.scatter_(0, torch.randint(start, stop, (1, count)), 1.0)
        return torch.stack([numbers, marks], -1), (numbers * marks).sum(0)

    return Problem(draw, functional.mse_loss, functional.mse_loss)


def recall(pairs: int, distance: int) -> Problem:
    """`pairs` steps that each show a key with its value, `distance` fillers, then the keys alone in a new order.

    The answers are their values. Each sequence pairs them anew, so they cannot be learned into the weights.
    """

    def draw(count: int) -> tuple[Tensor, Tensor]:
        keys, values = torch.rand(_SYMBOLS, count).argsort(0)[:pairs], torch.randint(_SYMBOLS, (pairs, count))
        fillers, order = torch.randint(_SYMBOLS, (distance, count)), torch.rand(pairs, count).argsort(0)
        as_key, as_value, as_filler = torch.eye(3 * _SYMBOLS).chunk(3)
        steps = as_key[keys] + as_value[values], as_filler[fillers], as_key[keys.gather(0, order)]
        return torch.cat(steps), values.gather(0, order).flatten()

    def error(scores: Tensor, values: Tensor) -> Tensor:
        return (scores.argmax(1) != values).float().mean()

    return Problem(draw, functional.cross_entropy, error, pairs, _SYMBOLS)


class Learner(torch.nn.Module):
    """One recurrent layer, a linear map of its last outputs, and 512 test sequences that are never trained on."""

    def __init__(self, cell: str | CellFactory, problem: Problem, seed: int) -> None:
        super().__init__()
        torch.manual_seed(seed)
        self.problem, self.test = problem, problem.draw(512)
        self.layer = rnnkit.nn.Recurrent(cell, self.test[0].shape[-1], HIDDEN)
        self.answer = torch.nn.Linear(HIDDEN, problem.scores)

    def forward(self, x: Tensor) -> Tensor:
        outputs, _ = self.layer(x)
        return self.answer(outputs[-self.problem.answers :].flatten(0, 1)).squeeze(-1)

    def loss_on_new_batch(self) -> Tensor:
        x, answers = self.problem.draw(BATCH)
        return self.problem.loss(self(x), answers)

    @torch.no_grad()
    def test_error(self) -> float:
        return float(self.problem.error(self(self.test[0]), self.test[1]))
