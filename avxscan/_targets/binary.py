"""One file to scan, and the record of those that will not be."""

import os
from collections import Counter
from typing import NamedTuple

from avxscan._errors import AvxkitError
from avxscan._native import ElfError
from avxscan._sysroot import Sysroot
from avxscan._targets.kinds import Kind


class Binary(NamedTuple):
    path: str
    """What reports call it."""
    file: str
    """What this process opens."""
    root: Sysroot
    inner_path: str
    """Where it lies in `root`, which decides $ORIGIN and the place of its debug file."""
    named: bool = False
    """The user named this very file, so a failure to scan it is an error."""
    needed_by: str | None = None
    member: str | None = None
    """Its name in a wheel."""
    lowest_level: int = 1
    """Above 1 for a library that ld.so picks only on CPUs of that x86-64 level or more."""


def identity(file: str) -> tuple[int, int]:
    """Equal for all the names of one file."""
    status = os.stat(file)
    return status.st_dev, status.st_ino


class Omissions:
    """Collects what a scan leaves out. Leaving out a file that the user named is an error."""

    def __init__(self) -> None:
        self.missing: dict[str, str] = {}
        self.unscanned: dict[str, str] = {}
        self.passed_over: Counter[str] = Counter()

    def pass_over(self, binary: Binary, kind: Kind) -> None:
        if binary.named:
            raise AvxkitError(f"{binary.path} is {kind.name}. {kind.remedy}")
        if kind.hides_code:
            self.leave_unread(binary, kind)
        else:
            self.passed_over[kind.name] += 1

    def leave_unread(self, binary: Binary, kind: Kind) -> None:
        self.unscanned[binary.path] = f"it is {kind.name}. {kind.remedy}"

    def fail(self, binary: Binary, error: Exception) -> None:
        cause = _explain(error)
        if binary.named:
            raise AvxkitError(f"{binary.path}: {cause}") from None
        self.unscanned[binary.path] = cause


def _explain(error: Exception) -> str:
    if isinstance(error, ElfError) and error.cause == "Damaged":
        return f"{error}. Build, copy or install it again."
    if isinstance(error, ElfError):
        return f"{error}."
    if isinstance(error, PermissionError):
        return "permission denied. Run as a user who may read it."
    if isinstance(error, OSError):
        return f"{error.strerror or error}. Check the path and the disk."
    return str(error)
