"""The signals that ask a command to stop, turned into an exception so that it cleans up first."""

import os
import signal
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NoReturn

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)


class Stopped(KeyboardInterrupt):
    def __init__(self, signal_number: int) -> None:
        self.signal_number = signal_number


def stop_signals() -> set[signal.Signals]:
    """All but those that the command was started to ignore, as SIGHUP is under nohup."""
    return {number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN}


def raise_on_stop_signals() -> None:
    def stop(number: int, _frame: object) -> None:
        # timeout(1) signals twice, and the second must not cut the clean-up short.
        if not isinstance(sys.exc_info()[1], KeyboardInterrupt):
            raise Stopped(number)

    for number in stop_signals():
        signal.signal(number, stop)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold stop signals until the block ends. A signal mask would cover only this thread."""
    arrived: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: arrived.append(number))
        for number in stop_signals()
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if arrived:
            signal.raise_signal(arrived[0])


def die_of(signal_number: int) -> NoReturn:
    """End by the signal itself, so that a calling shell loop stops too."""
    signal.signal(signal_number, signal.SIG_DFL)
    os.kill(os.getpid(), signal_number)
    os._exit(128 + signal_number)
