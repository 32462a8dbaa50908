"""The signals that ask a command to stop, and the signal state that a workload inherits.

Usually stop signals raise an exception, so that the command cleans up first. While a workload runs
they are deferred, and taken one at a time.
"""

import os
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import NoReturn

from avxkit.console.terminal import tell

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)

# No signal tells of the exit of a process that is not our child.
_POLL_SECONDS = 0.1

# A handler becomes the default again at exec, so only signals that we ignore, or no longer ignore,
# need restoring. Python ignores the first two.
_OVERRIDDEN = (signal.SIGPIPE, signal.SIGXFSZ, signal.SIGCHLD)
given_ignored: set[int] = set()
"""Those of these three that were ignored when this command started."""
_given_mask = signal.pthread_sigmask(signal.SIG_BLOCK, ())


def restore_given() -> None:
    """For a process that is about to become the user's command."""
    for number in _OVERRIDDEN:
        signal.signal(number, signal.SIG_IGN if number in given_ignored else signal.SIG_DFL)
    # A stop signal that has been waiting must act on the command, and not on our handler.
    for number in stop_signals():
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, _given_mask)


def keep_exit_statuses() -> None:
    """While SIGCHLD is ignored, the kernel drops the status of every child."""
    if signal.signal(signal.SIGCHLD, signal.SIG_DFL) == signal.SIG_IGN:
        given_ignored.add(signal.SIGCHLD)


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

    def send_again(lost: "sys.UnraisableHookArgs") -> None:
        """Python drops an exception that is raised in a finalizer, or in a callback after fork."""
        if isinstance(lost.exc_value, Stopped):
            from threading import Timer

            Timer(_POLL_SECONDS, os.kill, (os.getpid(), lost.exc_value.signal_number)).start()
        else:
            sys.__unraisablehook__(lost)

    sys.unraisablehook = send_again
    for number in stop_signals():
        signal.signal(number, stop)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold stop signals until the block ends. A signal mask would cover only this thread."""
    arrived: list[int] = []
    try:
        with _handled_by(lambda number, _: arrived.append(number)):
            yield
    finally:
        if arrived:
            signal.raise_signal(arrived[0])


@contextmanager
def _handled_by(handler: Callable[[int, object], None]) -> Iterator[None]:
    with ExitStack() as stack:
        for number in stop_signals():
            stack.callback(signal.signal, number, signal.signal(number, handler))
        yield


def die_of(signal_number: int) -> NoReturn:
    """End by the signal itself, so that a calling shell loop stops too."""
    signal.signal(signal_number, signal.SIG_DFL)
    os.kill(os.getpid(), signal_number)
    os._exit(128 + signal_number)


@contextmanager
def deferred() -> Iterator[None]:
    """Within this, stop signals and exits of children wait for `next_stop_signal`."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, {*stop_signals(), signal.SIGCHLD})
    try:
        yield
    finally:
        _discard_pending()
        signal.pthread_sigmask(signal.SIG_SETMASK, before)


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
    with _handled_by(handle):
        mask = signal.pthread_sigmask(signal.SIG_UNBLOCK, stop_signals())
        try:
            yield
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _discard_pending() -> None:
    while signal.sigtimedwait(stop_signals(), 0):
        pass
