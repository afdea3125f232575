"""Turns Ctrl-C and SIGTERM into a request to stop, which the loop honours between two steps."""

import contextlib
import signal
import threading
import time
from collections.abc import Iterator
from typing import Any, NoReturn

_SECONDS_OF_ONE_PRESS = 1.0  # a launcher may pass on a signal that the terminal has sent too


class StopRequest:
    def __init__(self) -> None:
        self.signal = 0
        self._time, self._abandons = 0.0, False

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Only the main thread gets signals, and one that the caller ignores stays ignored."""
        numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
        with contextlib.ExitStack() as restore:
            for number in numbers:
                if signal.getsignal(number) not in (signal.SIG_IGN, None):
                    restore.callback(signal.signal, number, signal.signal(number, self._receive))
            yield

    @contextlib.contextmanager
    def abandoning(self) -> Iterator[None]:
        """For long work that can be done again: a request ends the block at once."""
        try:
            self._abandons = True
            yield
        except _Abandoned:
            pass
        finally:
            self._abandons = False

    def _receive(self, number: int, _: Any) -> None:
        if not self.signal:
            self.signal, self._time = number, time.monotonic()
        elif number == signal.SIGINT and time.monotonic() - self._time > _SECONDS_OF_ONE_PRESS:
            raise KeyboardInterrupt
        if self._abandons:
            self._abandons = False
            raise _Abandoned


def end_as_asked(number: int) -> NoReturn:
    raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)


class _Abandoned(BaseException):
    """No `except Exception` in a library may swallow it."""
