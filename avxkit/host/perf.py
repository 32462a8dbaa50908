"""Runs perf, and turns its refusals into advice."""

import fcntl
import os
import re
import shutil
import signal
import subprocess
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any

from avxkit.console.errors import AvxkitError
from avxkit.host.machine import paranoid_level

_INSTALL = (
    "Install it: `apt install linux-perf` on Debian, `apt install linux-tools-generic` on Ubuntu, "
    "`dnf install perf` on Fedora and RHEL."
)
_UBUNTU_TOOLS = Path("/usr/lib/linux-tools")
_UBUNTU_WRAPPER = re.compile(rb"#!.*(linux-tools|not found for kernel)", re.DOTALL)
_DENIED = re.compile(r"perf_event_paranoid|No permission to|Operation not permitted")
# Keeps perf's output in one shape whatever the user's settings, and perf off the network.
_ENVIRONMENT = {"LC_ALL": "C", "PERF_CONFIG": os.devnull, "DEBUGINFOD_URLS": ""}


def find_perf() -> Path:
    """The perf on the PATH or, if that is Ubuntu's wrapper, a real one behind it.

    The wrapper wants the running kernel's own package, which does not exist for WSL2 or for a
    container's host. Any recent perf works with any kernel.
    """
    if (found := shutil.which("perf")) is None:
        raise AvxkitError(f"perf is not on the PATH. {_INSTALL}")
    if not os.access(found, os.R_OK):
        return Path(found)
    with open(found, "rb") as program:
        if not _UBUNTU_WRAPPER.match(program.read(4096)):
            return Path(found)
    if not (real := [path for path in _UBUNTU_TOOLS.glob("*/perf") if path.is_file()]):
        raise AvxkitError(f"{found} is a wrapper, with no perf under {_UBUNTU_TOOLS}. {_INSTALL}")
    return max(real, key=_preference)


def _preference(perf: Path) -> tuple[bool, list[int]]:
    release = perf.parent.name
    return release == os.uname().release, list(map(int, re.findall(r"\d+", release)))


@contextmanager
def running_perf(
    *arguments: str | Path,
    stdin: int = subprocess.DEVNULL,
    stdout: int | IO[Any],
    stderr: int | IO[Any],
    pass_fds: Sequence[int] = (),
) -> "Iterator[subprocess.Popen[str]]":
    """Start perf. It is killed when the block ends, or when this process does, by any signal."""
    program = find_perf()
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
            errors="backslashreplace",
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
        while True:
            # A signal that comes just before a wait is handled only when that wait ends.
            with suppress(subprocess.TimeoutExpired):
                stdout, stderr = perf.communicate(timeout=1)
                return subprocess.CompletedProcess(perf.args, perf.returncode, stdout, stderr)


def perf_failure(stderr: str, *, system_wide: bool = False) -> AvxkitError:
    """The error for a `perf record` or `perf stat` that failed with this message."""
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
    # Debian's and Ubuntu's kernels add the levels above 2, where CAP_PERFMON opens nothing.
    if level is not None and level > 2:
        return (
            f"kernel.perf_event_paranoid is {level}, where even CAP_PERFMON is not enough. Lower "
            "it on the host with `sudo sysctl kernel.perf_event_paranoid=2` and start the "
            "container with `--cap-add PERFMON --cap-add SYS_PTRACE`, or else start it with "
            "`--cap-add SYS_ADMIN --cap-add SYS_PTRACE`."
        )
    return (
        "Another user's process takes root. In a container, allow perf_event_open, for "
        "instance with `docker run --cap-add PERFMON --cap-add SYS_PTRACE`."
    )
