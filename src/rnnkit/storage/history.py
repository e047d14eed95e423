"""The training history, which the model file stores."""

from dataclasses import dataclass, field

from rnnkit.storage.schema import Count, Positive, expect

_MAX_NORMS = 4096
INTERRUPTED = "it was interrupted"
WARNING = "warning: "
"""Begins the advice that even a quiet run prints."""


@dataclass(frozen=True)
class Epoch:
    """One entry of the training history: the losses and the validation score, usually at the end of an epoch."""

    number: int | float
    """The number of epochs completed, which is fractional if validation ran in the middle of an epoch."""
    updates: Count
    seconds: float
    """The time since the run began."""
    train_loss: float
    valid_loss: float
    score: float
    """The task's main metric on the validation data."""


@dataclass
class History:
    """The validation results and gradient norms of a training run."""

    metric: str
    clip: float
    """The clipping threshold; 0 if there was none."""
    clip_by: str
    epochs: list[Epoch] = field(default_factory=list)
    best_epoch: int | float = 0
    """The number of the epoch whose weights were kept."""
    stopped: str = ""
    """Why training ended."""
    gradient_norms: list[float] = field(default_factory=list)
    """Gradient norms before clipping: the maximum over each `norm_stride` consecutive updates."""
    norm_stride: Positive = 1
    updates: Count = 0
    sources: list[str] = field(default_factory=list)
    """Fingerprints of the training and validation files, which no output may replace."""
    advice: str = ""
    """What to do about a run that ended too early or learned too little. It is the last line that training prints."""

    def __post_init__(self) -> None:
        expect(not self.epochs or any(each.number == self.best_epoch for each in self.epochs), "a best epoch")

    @property
    def best(self) -> Epoch:
        return next(epoch for epoch in self.epochs if epoch.number == self.best_epoch)

    def record(self, norm: float) -> None:
        """Record one update's gradient norm. A long run is downsampled by taking maxima, so that no spike is lost."""
        norms, norm = self.gradient_norms, float(f"{norm:.4g}")
        if self.updates == _MAX_NORMS * self.norm_stride:
            norms[:] = map(max, norms[::2], norms[1::2], strict=True)
            self.norm_stride *= 2
        if self.updates % self.norm_stride:
            norms[-1] = max(norms[-1], norm)
        else:
            norms.append(norm)
        self.updates += 1
