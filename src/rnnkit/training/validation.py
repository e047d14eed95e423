"""The loss and the score of a network on the validation data."""

import math
from collections.abc import Sequence
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np

from rnnkit.features.base import Stored
from rnnkit.features.batch import State
from rnnkit.networks.network import Network, Predictor
from rnnkit.networks.parts import Loss
from rnnkit.options import Decoding
from rnnkit.tasks.base import Outputs, Split, Task
from rnnkit.training.team import Team


class Validation(NamedTuple):
    loss: float
    score: float


class Validator:
    """Each process predicts its share of the examples. With `tuning`, the task is tuned on them."""

    def __init__(
        self, task: Task[Any, Any], network: Network, examples: Sequence[Any], split: Split, tuning: bool, team: Team
    ) -> None:
        self.task = task
        self._network = network
        self._examples = examples
        self._split = split
        self._tuning = tuning
        self._team = team
        if team.size > 1:
            own = range(len(examples))[team.share(len(examples))]
            examples, inputs, steps = ([each[at] for at in own] for each in (examples, split.inputs, split.steps))
            split = Split(inputs, steps, split.splitter)
        self._batch = task.batch(split, examples) if examples else None

    def __call__(self, last: bool = False) -> Validation:
        outputs, loss = self._predictions()
        validation = Validation(loss, math.nan)
        if math.isfinite(loss):
            if self._tuning and (last or self.task.tunes_each_epoch):
                self.task.tune(self._examples, self._split, outputs)
            scores = self.task.scores(self._examples, self.task.results(self._split, outputs), interval=False)
            validation = Validation(loss, scores[self.task.headline])
        return self._team.gathered(validation)[0]  # unlike processors may round differently

    def _predictions(self) -> tuple[Outputs, float]:
        """The outputs for all examples, and the mean loss."""
        parameters = dict(self._network.named_parameters())
        self._team.copy_leader(each for name, each in self._network.state_dict().items() if name not in parameters)
        losses: list[Loss] = []
        decoding = Decoding(beam=1, **self.task.scoring)
        own = {} if self._batch is None else Predictor(self._network)(self._batch, decoding, losses)
        shares = self._team.gathered(
            (own, sum(part.total.item() for part in losses), sum(part.terms for part in losses))
        )
        parts, totals, terms = zip(*shares, strict=True)
        outputs = {name: np.concatenate([part[name] for part in parts if part]) for name in parts[0]}
        return outputs, sum(totals) / max(sum(terms), 1)

    def tuned(self) -> State:
        """All of the task that tuning may have set."""
        own = [field.name for field in fields(self.task) if not isinstance(getattr(self.task, field.name), Stored)]
        return {name: value for name, value in self.task.state().items() if name in own}

    def set_tuned(self, state: State) -> None:
        restored = self.task.from_state(self.task.state() | state)
        for name in state:
            setattr(self.task, name, getattr(restored, name))
