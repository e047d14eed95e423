"""The record of a run, which the model file keeps."""

from dataclasses import asdict, dataclass, field
from typing import Self

import numpy as np

from rnnkit.features.batch import State

_MOST_NORMS = 4096
INTERRUPTED = "it was interrupted"


@dataclass(frozen=True)
class Epoch:
    number: float
    """The passes over the data so far: a fraction inside a very long epoch, or after Ctrl-C."""
    steps: int
    """Updates so far."""
    seconds: float
    """Since the run began."""
    train_loss: float
    valid_loss: float
    score: float
    """The headline metric on the validation data."""


@dataclass
class History:
    metric: str
    clip: float
    """The clipping threshold; 0 if there was none."""
    clip_by: str
    epochs: list[Epoch] = field(default_factory=list)
    best_epoch: float = 0
    """The number of the epoch whose weights were kept."""
    stopped: str = ""
    """Why training ended."""
    gradient_norms: list[float] = field(default_factory=list)
    """Before clipping: the largest in each run of `norm_stride` steps."""
    norm_stride: int = 1
    steps: int = 0
    sources: list[str] = field(default_factory=list)
    """Fingerprints of the training and validation files, which no output may replace."""

    @property
    def best(self) -> Epoch:
        return next(epoch for epoch in self.epochs if epoch.number == self.best_epoch)

    def record(self, norm: float) -> None:
        """Note one step's gradient norm. A long run is thinned by taking maxima, so that no spike is lost."""
        norms = self.gradient_norms
        if self.steps == _MOST_NORMS * self.norm_stride:
            norms[:] = map(max, norms[::2], norms[1::2])
            self.norm_stride *= 2
        if self.steps % self.norm_stride:
            norms[-1] = max(norms[-1], norm)
        else:
            norms.append(norm)
        self.steps += 1

    def state(self) -> State:
        return asdict(self) | {"gradient_norms": np.array(self.gradient_norms, np.float32)}

    @classmethod
    def from_state(cls, state: State) -> Self:
        epochs = [Epoch(**epoch) for epoch in state["epochs"]]
        lists: State = {"epochs": epochs, "gradient_norms": state["gradient_norms"].tolist()}
        return cls(**state | lists)
