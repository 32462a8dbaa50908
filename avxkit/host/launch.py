"""Finds the user's command and becomes it, with the statuses that a shell would give."""

import errno
import os
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NoReturn

from avxkit.console import signals
from avxkit.console.errors import WORKLOAD_NOT_FOUND, WORKLOAD_NOT_RUNNABLE, AvxkitError


def find_program(name: str) -> Path:
    found = shutil.which(name) or shutil.which(name, os.F_OK)
    if not found and not ("/" in name and os.path.exists(name)):
        advice = "" if "/" in name else ", or give its path, as in ./program"
        raise AvxkitError(
            f"{name}: command not found. Check the spelling{advice}.",
            exit_status=WORKLOAD_NOT_FOUND,
        )
    if not found or not os.access(found, os.X_OK) or not os.path.isfile(found):
        raise cannot_run(name, errno.EACCES)
    return Path(found)


def cannot_run(program: str | Path, error_number: int | None) -> AvxkitError:
    """The error for a file that is there, but that exec refuses."""
    if error_number == errno.ENOENT:
        return AvxkitError(
            f"{program}: its interpreter was not found. Check its #! line or its dynamic loader.",
            exit_status=WORKLOAD_NOT_FOUND,
        )
    return AvxkitError(
        f"{program}: not an executable file ({os.strerror(error_number or 0)}). It must be a "
        "program for this machine, or a script with a #! line, with permission to execute.",
        exit_status=WORKLOAD_NOT_RUNNABLE,
    )


def inherited_environment() -> dict[str, str]:
    """The environment as it was given: in the C locale, Python adds LC_CTYPE to its own."""
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    return {name: value for name, _, value in (e.partition("=") for e in entries) if name}


def become(program: Path, arguments: Sequence[str], environment: Mapping[str, str]) -> NoReturn:
    """Replace this process, or raise OSError."""
    signals.restore_given()
    os.execve(program, list(arguments), environment)
