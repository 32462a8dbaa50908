"""Checks that a preloaded runtime would reach a program."""

import mmap
import os
import stat
from contextlib import suppress
from pathlib import Path

from avxkit.binary.native import CodeFile, CodeFileError
from avxkit.console.errors import AvxkitError

_LINK_INSTEAD = (
    'Link the runtime into it instead: add "$(avxsched --runtime-object)" to its link command.'
)
_COPY_INSTEAD = "Or mark its library calls in a copy, with `annotate --binary`."
# The kernel's limits on `#!` lines, in fs/exec.c and binfmts.h.
_MAX_INTERPRETERS, _MAX_FIRST_LINE = 5, 256


def check_preloadable(program: Path) -> None:
    """Refuse a program in which the dynamic linker would silently leave the runtime out."""
    binary = program
    for _ in range(_MAX_INTERPRETERS):
        line = _first_line(binary)
        if line.startswith(b"#!") and (words := line[2:].split()):
            binary = Path(os.fsdecode(words[0]))
    if not binary.is_file():
        return
    if privilege := _privilege_of(binary):
        raise AvxkitError(
            f"{binary} {privilege}, so no preload reaches it.\n{_LINK_INSTEAD}\n{_COPY_INSTEAD}"
        )
    if not _is_elf(binary):
        return
    try:
        code_file = CodeFile(binary)
    except CodeFileError as error:
        raise AvxkitError(f"{binary}: {error}. The runtime loads into x86-64 programs.") from None
    if code_file.kind == "executable" and code_file.interpreter is None:
        raise AvxkitError(f"{binary} is static, so no preload reaches it.\n{_LINK_INSTEAD}")


def lacks_marks(program: Path) -> bool:
    """Whether this is a binary with neither marks nor the runtime among its symbols and needs."""
    return _is_elf(program) and not _holds(program, b"avxsched")


def with_asan_options(program: Path, environment: dict[str, str]) -> dict[str, str]:
    """Let ASan start behind a preload. The runtime's own `__asan_default_options` does that,
    unless the program defines the function too."""
    if not (_is_elf(program) and _holds(program, b"__asan_default_options\0")):
        return environment
    options = ("verify_asan_link_order=0", environment.get("ASAN_OPTIONS"))
    return environment | {"ASAN_OPTIONS": ":".join(filter(None, options))}


def _is_elf(path: Path) -> bool:
    return _first_line(path).startswith(b"\x7fELF")


def _holds(path: Path, text: bytes) -> bool:
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as content:
        return content.find(text) >= 0


def _first_line(path: Path) -> bytes:
    """Empty for a file that may be run but not read."""
    with suppress(OSError), path.open("rb") as file:
        return file.readline(_MAX_FIRST_LINE)
    return b""


def _privilege_of(binary: Path) -> str | None:
    mode = binary.stat().st_mode
    if mode & (stat.S_ISUID | stat.S_ISGID):
        return "is setuid" if mode & stat.S_ISUID else "is setgid"
    # Capabilities give root nothing new, so for root the dynamic linker stays as it is.
    with suppress(OSError):
        if os.getuid() and os.getxattr(binary, "security.capability"):
            return "has file capabilities"
    return None
