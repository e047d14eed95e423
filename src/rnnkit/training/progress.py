"""Training progress on standard error: a bar with the time left on a terminal, and plain lines elsewhere."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from time import monotonic
from typing import TYPE_CHECKING

from rnnkit.io.messages import escaped, say
from rnnkit.storage.history import Epoch

if TYPE_CHECKING:
    import rich.progress

_LOG_INTERVAL_SECONDS = 30


def _on_terminal() -> bool:
    with suppress(AttributeError, ValueError):  # standard error is None or closed
        return sys.stderr.isatty()
    return False


class Progress:
    """Prints the messages and progress of a run. With `quiet`, it prints only warnings."""

    def __init__(self, quiet: bool = False) -> None:
        self._quiet = quiet
        self._bar: rich.progress.Progress | None = None
        self._started = self._last_line = monotonic()
        self._initial_fraction = self._fraction = 0.0

    @contextmanager
    def bar(self, fraction: float) -> Iterator[None]:
        """Context manager that shows a progress bar on a terminal. `fraction` is the part of the run already done."""
        self._started, self._initial_fraction = monotonic(), fraction
        if not self._quiet and _on_terminal():
            from rich import console, progress

            columns = progress.BarColumn(), progress.TaskProgressColumn(), progress.TextColumn("{task.description}")
            terminal = console.Console(stderr=True)
            self._bar = progress.Progress(*columns, console=terminal, transient=True, refresh_per_second=4)
            self._task = self._bar.add_task("", total=1)
            with suppress(OSError):
                self._bar.start()
        try:
            yield
        finally:
            if self._bar is not None:
                with suppress(OSError):  # the terminal may have gone
                    self._bar.stop()
                self._bar = None

    def say(self, line: str) -> None:
        if not self._quiet:
            self.warn(line)

    def warn(self, line: str) -> None:
        """Print a line that even a quiet run shows."""
        self._last_line = monotonic()
        if self._bar is None:
            say(line)
        else:
            with suppress(OSError):
                self._bar.console.out(escaped(line), highlight=False)

    def update(self, fraction: float) -> None:
        self._fraction = fraction
        if self._bar is not None:
            self._bar.update(self._task, completed=fraction, description=self._time_left())
        elif monotonic() - self._last_line > _LOG_INTERVAL_SECONDS:
            self.say(f"{fraction:.0%} done, {self._time_left()}")

    def epoch(self, epoch: Epoch, metric: str, best: bool) -> None:
        losses = f"train loss {epoch.train_loss:.4f}  valid loss {epoch.valid_loss:.4f}"
        mark = "*" if best else " "
        self.say(f"epoch {epoch.number:>3.5g}  {losses}  {metric} {epoch.score:.4f}{mark}  {self._time_left()}")

    def _time_left(self) -> str:
        done = max(self._fraction - self._initial_fraction, 1e-9)
        minutes, seconds = divmod(round((monotonic() - self._started) * (1 - self._fraction) / done), 60)
        return f"{minutes}:{seconds:02} left"
