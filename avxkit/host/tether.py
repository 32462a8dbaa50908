"""Runs a command that must not outlive this process, such as a benchmark or a build.

SIGKILL gives us no chance to end it, and its children may be in sessions of their own. So a keeper
process stands between us. It adopts the command's orphans, and ends them all if we die.
"""

import mmap
import os
import signal
import struct
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, NamedTuple, NoReturn

from avxkit.console import signals
from avxkit.host import syscalls
from avxkit.host.processes import descendants

_GRACE_SECONDS = 5
# What the keeper leaves in shared memory: errno, the exit status, and when the command ended.
_RESULT = struct.Struct("iid")
_START = struct.Struct("d")
_AWAITED = {signal.SIGTERM, signal.SIGCHLD}


class Ended(NamedTuple):
    status: int
    """Negative for a signal."""
    seconds: float


def run_tethered(
    command: Sequence[str],
    environment: Mapping[str, str],
    stdout: IO[Any] | int,
    stderr: IO[Any] | int,
    folder: Path | None = None,
) -> Ended:
    """Run it with no input, and with the signals that we were given. May raise OSError."""
    with mmap.mmap(-1, _RESULT.size) as result, mmap.mmap(-1, _START.size) as start:

        def before_exec() -> None:
            signals.restore_given()
            # Here, so that the time leaves out the two forks.
            _START.pack_into(start, 0, time.perf_counter())

        def spawn() -> "subprocess.Popen[bytes]":
            return subprocess.Popen(
                command,
                env=environment,
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                start_new_session=True,
                preexec_fn=before_exec,
            )

        if keeper_status := _run_keeper(spawn, result):
            return Ended(keeper_status, 0.0)
        error, status, end = _RESULT.unpack(result)
        if error:
            raise OSError(error, os.strerror(error), command[0])
        return Ended(status, end - _START.unpack(start)[0])


def _run_keeper(spawn: "Callable[[], subprocess.Popen[bytes]]", result: mmap.mmap) -> int:
    parent, keeper = os.getpid(), 0
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        if (keeper := os.fork()) == 0:
            _keep(parent, spawn, result)
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        os.waitid(os.P_PID, keeper, os.WEXITED | os.WNOWAIT)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)
        if keeper:
            os.kill(keeper, signal.SIGTERM)
            status = os.waitpid(keeper, 0)[1]
    return os.waitstatus_to_exitcode(status)


def _keep(
    parent: int, spawn: "Callable[[], subprocess.Popen[bytes]]", result: mmap.mmap
) -> NoReturn:
    """All signals are blocked. SIGTERM comes when the parent is interrupted, or has died."""
    try:
        # Out of reach of a signal to our process group, or to all that have our name.
        os.setsid()
        syscalls.name_this_process("command-keeper")
        syscalls.adopt_orphans()
        syscalls.signal_when_orphaned(signal.SIGTERM)
        if os.getppid() == parent:
            child = spawn()
            while child.poll() is None:
                if signal.sigwait(_AWAITED) == signal.SIGTERM:
                    _end_descendants(gently=os.getppid() == parent)
                    os._exit(1)
            _RESULT.pack_into(result, 0, 0, child.returncode, time.perf_counter())
    except OSError as error:
        _RESULT.pack_into(result, 0, error.errno, 0, 0)
    except BaseException:
        os._exit(1)
    finally:
        os._exit(0)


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
