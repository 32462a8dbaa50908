"""Runs a command that must not outlive this process, such as a benchmark or a build.

SIGKILL gives us no chance to end it, and its children may be in sessions of their own. So a keeper
process stands between us. It adopts the command's orphans, and ends them all if we die.
"""

import mmap
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

from avxkit.console import signals
from avxkit.host import syscalls
from avxkit.host.processes import descendants

_GRACE_SECONDS = 5
_AWAITED = {signal.SIGTERM, signal.SIGCHLD}
# What the keeper leaves in shared memory, each as a double.
_ERRNO, _STATUS, _START, _END = range(4)


def run_tethered(
    command: Sequence[str],
    environment: Mapping[str, str],
    stdout: IO[Any] | int,
    stderr: IO[Any] | int,
    folder: Path | None = None,
) -> tuple[int, float]:
    """Run it with no input, and with the signals that we were given. May raise OSError.

    Returns its exit status, which is negative for a signal, and the seconds that it took.
    """
    parent, keeper, shared = os.getpid(), 0, memoryview(mmap.mmap(-1, 32)).cast("d")

    def before_exec() -> None:
        signals.restore_given()
        shared[_START] = time.perf_counter()  # Here, so that the time leaves out the two forks.

    def keep() -> None:
        """All signals are blocked. SIGTERM comes when the parent is interrupted, or has died."""
        # Out of reach of a signal to our process group, or to all that have our name.
        os.setsid()
        syscalls.name_this_process("command-keeper")
        syscalls.adopt_orphans()
        syscalls.signal_when_orphaned(signal.SIGTERM)
        if os.getppid() != parent:
            return
        child = subprocess.Popen(
            command,
            env=environment,
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=stdout,
            stderr=stderr,
            start_new_session=True,
            preexec_fn=before_exec,
        )
        while child.poll() is None:
            if signal.sigwait(_AWAITED) == signal.SIGTERM:
                return _end_descendants(gently=os.getppid() == parent)
        shared[_STATUS], shared[_END] = child.returncode, time.perf_counter()

    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        if (keeper := os.fork()) == 0:
            try:
                keep()
            except OSError as error:
                shared[_ERRNO] = error.errno or 0
            finally:
                os._exit(1)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.waitid(os.P_PID, keeper, os.WEXITED | os.WNOWAIT)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if keeper:
            os.kill(keeper, signal.SIGTERM)
            keeper_status = os.waitstatus_to_exitcode(os.waitpid(keeper, 0)[1])
    if number := int(shared[_ERRNO]):
        raise OSError(number, os.strerror(number), command[0])
    if not shared[_END]:  # The keeper was stopped or killed before the command ended.
        return keeper_status, 0.0
    return int(shared[_STATUS]), shared[_END] - shared[_START]


def _end_descendants(*, gently: bool) -> None:
    if gently:
        _signal_descendants(signal.SIGTERM)
        deadline = time.monotonic() + _GRACE_SECONDS
        while descendants(os.getpid()) and time.monotonic() < deadline:
            time.sleep(0.01)
    # Again and again, since one of them may have been forking.
    while _signal_descendants(signal.SIGKILL):
        time.sleep(0.01)


def _signal_descendants(number: int) -> int:
    """Returns how many it reached. One that went through sudo is out of reach."""
    reached = 0
    for pid in descendants(os.getpid()):
        with suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)
            reached += 1
    return reached
