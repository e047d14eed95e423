"""The learning rate schedule, which follows the number of updates or the clock."""

from typing import Annotated

from msgspec import Meta

from rnnkit.storage.schema import Count, Positive, Saved

_WARM_UP_UPDATES = 20

_Share = Annotated[float, Meta(ge=0, le=1)]


class Schedule(Saved):
    """The rate warms up over the first updates, then falls linearly to 0 at the end.

    The end is the last update or the deadline, whichever comes first, so that a run cut short by the clock still
    finishes on a small rate. Times are in seconds since the user's call.
    """

    total: Positive
    """The number of updates that is planned."""
    start: float
    deadline: float | None
    reserved: float = 0.0
    """The time to leave before the deadline, for the last validation."""
    updates: Count = 0
    progress: _Share = 0.0
    out_of_time: bool = False
    winding_down: tuple[Count, Positive, _Share] | None = None
    """After `wind_down`: the update at which it was called, the updates that it allowed, and the progress by then."""

    @property
    def rate(self) -> float:
        """The share of the peak learning rate for the next update."""
        return min((self.updates + 1) / min(_WARM_UP_UPDATES, self.total / 10), 1) * (1 - self.progress)

    def advance(self, time_spent: float) -> None:
        """Count an update. `time_spent` is what the method of that name gave, in the process that is furthest on."""
        self.updates += 1
        by_updates = self.updates / self.total
        if self.winding_down is not None:
            first, allowed, progress = self.winding_down
            by_updates = 1 - (1 - progress) * (1 - (self.updates - first) / allowed)
        self.progress = min(max(self.progress, by_updates, time_spent), 1)
        self.out_of_time = time_spent >= 1

    def wind_down(self, updates: int) -> None:
        """End after this many more updates, over which the rate falls from where it is to 0."""
        self.winding_down = self.updates, updates, self.progress

    def time_spent(self, now: float) -> float:
        """The share of the time budget that is spent."""
        if self.deadline is None:
            return 0.0
        return (now - self.start) / max(self.deadline - self.start - self.reserved, 1e-9)
