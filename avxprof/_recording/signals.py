"""The signals that end a recording, taken one at a time at points of our choosing."""

import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from avxscan._signals import Stopped, stop_signals
from avxscan._terminal import tell

# No signal tells of the exit of a process that is not our child.
_POLL_SECONDS = 0.1


@contextmanager
def deferred() -> Iterator[None]:
    """Within this, stop signals and exits of children wait for `next_stop_signal`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {*stop_signals(), signal.SIGCHLD})
    try:
        yield
    finally:
        _discard_pending()
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


def undefer() -> None:
    """For a child, which would otherwise inherit the deferral."""
    signal.pthread_sigmask(signal.SIG_UNBLOCK, {*stop_signals(), signal.SIGCHLD})


def next_stop_signal(timeout: float) -> signal.struct_siginfo | None:
    """None after the timeout, or sooner if a child has exited."""
    arrived = signal.sigtimedwait({*stop_signals(), signal.SIGCHLD}, max(timeout, 0))
    return arrived if arrived and arrived.si_signo != signal.SIGCHLD else None


def wait_until(is_over: Callable[[], bool], deadline: float) -> signal.struct_siginfo | None:
    """Or until the deadline, on the monotonic clock, or a stop signal, which it returns."""
    while not is_over() and (left := deadline - time.monotonic()) > 0:
        if arrived := next_stop_signal(min(left, _POLL_SECONDS)):
            return arrived
    return None


@contextmanager
def asking_twice(notice: str) -> Iterator[None]:
    """Inside `deferred`: one stop signal prints the notice, and a second interrupts."""
    seen: list[int] = []

    def handle(number: int, _frame: object) -> None:
        if seen:
            raise Stopped(number)
        seen.append(number)
        tell(notice)

    # timeout(1) and some shells deliver one request twice.
    _discard_pending()
    before = {number: signal.signal(number, handle) for number in stop_signals()}
    signal.pthread_sigmask(signal.SIG_UNBLOCK, before)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_BLOCK, before)
        for number, handler in before.items():
            signal.signal(number, handler)


def _discard_pending() -> None:
    while signal.sigtimedwait(stop_signals(), 0):
        pass
