"""How far a run has come, and the learning rate that goes with it."""

from time import monotonic

from rnnkit.features.batch import State

_WARM_UP_STEPS = 20


class Schedule:
    """The rate rises over the first steps, then falls linearly to 0 at the end.

    The end is the last step or the deadline, whichever comes first, so that a run cut short by the clock still
    finishes on small steps.
    """

    def __init__(self, steps: int, deadline: float | None) -> None:
        self._steps = steps
        self._start = monotonic()
        self._allowed = None if deadline is None else deadline - self._start
        self._reserved = 0.0
        self._step = 0
        self._winding_down: tuple[int, int, float] | None = None
        self.progress = 0.0
        """From 0 to 1."""
        self.out_of_time = False

    @property
    def rate(self) -> float:
        """The share of the peak learning rate for the next step."""
        return min((self._step + 1) / min(_WARM_UP_STEPS, self._steps / 10), 1) * (1 - self.progress)

    def advance(self, clock: float) -> None:
        """Count a step. `clock` is what the method of that name gave, in the process that is furthest on."""
        self._step += 1
        by_steps = self._step / self._steps
        if self._winding_down is not None:
            first, steps, progress = self._winding_down
            by_steps = 1 - (1 - progress) * (1 - (self._step - first) / steps)
        self.progress = min(max(self.progress, by_steps, clock), 1)
        self.out_of_time = clock >= 1

    def reserve(self, seconds: float) -> None:
        """Leave this long before the deadline, for the last validation."""
        self._reserved = seconds

    def wind_down(self, steps: int) -> None:
        """End after so many more steps, over which the rate falls from where it is to 0."""
        self._winding_down = self._step, steps, self.progress

    def clock(self) -> float:
        """The share of the time budget that is spent."""
        if self._allowed is None:
            return 0.0
        return (monotonic() - self._start) / max(self._allowed - self._reserved, 1e-9)

    def state(self) -> State:
        """The clock stands still until the state is restored."""
        return vars(self) | {"_start": self._start - monotonic()}

    def restore(self, state: State) -> None:
        vars(self).update(state, _start=state["_start"] + monotonic())
