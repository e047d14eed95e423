"""The learning rate schedule, which follows the number of updates or the clock."""

from typing import Annotated

from msgspec import Meta

from rnnkit.storage.schema import Count, Positive, Saved

_WARM_UP_UPDATES = 20

_Fraction = Annotated[float, Meta(ge=0, le=1)]


class Schedule(Saved):
    """Learning rate schedule: a linear warm-up, then a linear decay to 0.

    The decay ends at the last update or at the deadline, whichever comes first, so a run that the clock cuts short
    still finishes at a low learning rate. A run that is still learning puts off the end of the decay.
    Times are in seconds since `train` was called.
    """

    total: Positive
    """The planned number of updates."""
    start: float
    deadline: float | None
    reserved: float = 0.0
    """Seconds to leave before the deadline for the last validation."""
    updates: Count = 0
    progress: _Fraction = 0.0
    out_of_time: bool = False
    winding_down: tuple[Count, Positive, _Fraction] | None = None
    """Set once early stopping begins its final decay: (update count then, updates to decay over, progress then)."""

    @property
    def rate(self) -> float:
        """Learning rate for the next update, as a fraction of the peak."""
        return min((self.updates + 1) / min(_WARM_UP_UPDATES, self.total / 10), 1) * (1 - self.progress)

    def advance(self, time_spent: float) -> None:
        """Advance the schedule by one update. `time_spent` is the fraction of the time budget that is used."""
        self.updates += 1
        by_updates = self.updates / self.total
        if self.winding_down is not None:
            first, allowed, progress = self.winding_down
            by_updates = 1 - (1 - progress) * (1 - (self.updates - first) / allowed)
        self.progress = min(max(by_updates, time_spent, self.progress if self.winding_down else 0), 1)
        self.out_of_time = time_spent >= 1

    def extend(self, total: int) -> None:
        """Lengthen the plan to this many updates, unless it is longer already or is ending."""
        if self.winding_down is None and self.progress < 1:
            self.total = max(self.total, total)

    def wind_down(self, updates: int) -> None:
        """End after this many more updates, over which the learning rate decays to 0."""
        self.winding_down = self.updates, updates, self.progress

    def time_spent(self, now: float) -> float:
        """Return the fraction of the time budget that is used, or 0 without a budget."""
        if self.deadline is None:
            return 0.0
        return (now - self.start) / max(self.deadline - self.start - self.reserved, 1e-9)
