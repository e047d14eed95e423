"""Ctrl-C as a request to stop after the current update, so that the state is never caught half updated."""

import signal
import threading
from time import monotonic
from typing import Self

_ECHO_SECONDS = 1.0  # a launcher that passes the signal on makes one key press arrive twice


class Interrupt:
    """A second Ctrl-C raises KeyboardInterrupt as usual. A program's own handler of the signal is left in place."""

    def __init__(self) -> None:
        self._first: float | None = None
        self._installed = False

    @property
    def requested(self) -> bool:
        return self._first is not None

    def __enter__(self) -> Self:
        usual = signal.getsignal(signal.SIGINT) is signal.default_int_handler
        self._installed = usual and threading.current_thread() is threading.main_thread()
        if self._installed:
            signal.signal(signal.SIGINT, self._handle)
        return self

    def __exit__(self, *error: object) -> None:
        if self._installed:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _handle(self, *signal_and_frame: object) -> None:
        if self._first is None:
            self._first = monotonic()
        elif monotonic() - self._first > _ECHO_SECONDS:
            raise KeyboardInterrupt
