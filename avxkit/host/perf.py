"""Runs perf, and turns its refusals into advice."""

import fcntl
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from avxkit.console.errors import AvxkitError
from avxkit.host.machine import paranoid_level

_INSTALL = (
    "Install it: `apt install linux-perf` on Debian, `apt install linux-tools-$(uname -r)` on "
    "Ubuntu, `dnf install perf` on Fedora and RHEL."
)
_DENIED = re.compile(r"perf_event_paranoid|No permission to|Operation not permitted")
# Keeps perf's output in one shape whatever the user's settings, and perf off the network.
_ENVIRONMENT = {"LC_ALL": "C", "PERF_CONFIG": os.devnull, "DEBUGINFOD_URLS": ""}


@contextmanager
def running_perf(
    *arguments: str | Path,
    stdin: int = subprocess.DEVNULL,
    stdout: int | IO[Any],
    stderr: int | IO[Any],
    pass_fds: Sequence[int] = (),
    errors: str = "backslashreplace",
) -> "Iterator[subprocess.Popen[str]]":
    """Start perf. It is killed when the block ends, or when this process does, by any signal."""
    program = shutil.which("perf")
    if program is None:
        raise AvxkitError(f"perf is not on the PATH. {_INSTALL}")
    lifeline, held = os.pipe()
    with (
        open(lifeline, "rb"),
        open(held, "wb") as our_end,
        subprocess.Popen(
            [program, *map(str, arguments)],
            env=os.environ | _ENVIRONMENT,
            stdin=stdin,
            stdout=stdout,
            stderr=stderr,
            pass_fds=(lifeline, *pass_fds),
            encoding="utf-8",
            errors=errors,
            # On Ctrl-C perf would stop early and exit 0, and half of its work would pass for all.
            start_new_session=True,
            preexec_fn=lambda: _prepare_child(lifeline),
        ) as perf,
    ):
        try:
            yield perf
        finally:
            our_end.close()
            perf.kill()


def _prepare_child(lifeline: int) -> None:
    """Have the kernel kill this process group once the pipe's other end is closed.

    PR_SET_PDEATHSIG would not do: the exec of a perf that has file capabilities clears it.
    """
    fcntl.fcntl(lifeline, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(lifeline, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(lifeline, fcntl.F_SETFL, os.O_ASYNC)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def run_perf(*arguments: str | Path) -> "subprocess.CompletedProcess[str]":
    """Run perf to its end and capture its output. The caller checks the status."""
    with running_perf(*arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as perf:
        stdout, stderr = perf.communicate()
    return subprocess.CompletedProcess(perf.args, perf.returncode, stdout, stderr)


def perf_failure(stderr: str, *, system_wide: bool = False) -> AvxkitError:
    """The error for a `perf record` or `perf stat` that failed with this message."""
    if "perf not found for kernel" in stderr:
        return AvxkitError(f"perf is not installed for the running kernel. {_INSTALL}")
    if _DENIED.search(stderr):
        return AvxkitError(f"perf is not permitted to measure this. {_remedy(system_wide)}")
    return AvxkitError(
        f"perf failed: {stderr.strip() or 'it gave no reason'}\n"
        "`avxprof doctor` says what this machine can measure."
    )


def _remedy(system_wide: bool) -> str:
    level, needed = paranoid_level(), 0 if system_wide else 2
    if level is not None and level > needed and os.geteuid() != 0:
        return (
            f"kernel.perf_event_paranoid is {level}: run as root, or lower it with "
            f"`sudo sysctl kernel.perf_event_paranoid={needed}`."
        )
    return (
        "Another user's process takes root. In a container, allow perf_event_open, for "
        "instance with `docker run --cap-add PERFMON --cap-add SYS_PTRACE`."
    )
