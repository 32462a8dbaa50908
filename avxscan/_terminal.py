"""The standard streams, messages on stderr, and untrusted text made safe to show."""

import io
import os
import sys
from typing import Any, TextIO


class _Descriptor(io.FileIO):
    """Raises its first failure with the file's name, and drops what is written after that."""

    failed = False

    def write(self, data: Any, /) -> int:
        try:
            return len(data) if self.failed else super().write(data)
        except OSError as error:
            self.failed = True
            # A lost message must not end a recording, or change the status of a check.
            if self.fileno() == sys.stderr.fileno():
                return len(data)
            file = os.path.realpath(f"/proc/self/fd/{self.fileno()}")
            named = f" ({file})" if os.path.exists(file) and file != os.devnull else ""
            error.filename = f"standard output{named}"
            raise


def reopen_standard_streams() -> None:
    """Under PYTHONUNBUFFERED, Python's own streams take a short write for a whole one."""
    sys.stdout, sys.stderr = _reopened(sys.stdout), _reopened(sys.stderr)


def _reopened(stream: TextIO | None) -> TextIO:
    # Where the shell closed the stream, as with >&-, writing to it must fail.
    descriptor = stream.fileno() if stream else os.open(os.devnull, os.O_RDONLY)
    return io.TextIOWrapper(
        io.BufferedWriter(_Descriptor(descriptor, "w", closefd=False)),
        encoding=stream.encoding if stream else None,
        errors="backslashreplace",
        line_buffering=stream is sys.stderr or os.isatty(descriptor),
    )


def printable(text: str) -> str:
    """Spell out control characters and undecodable bytes, so a name cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def tell(message: str) -> None:
    """Print progress, a warning or advice."""
    print("\n".join(map(printable, message.split("\n"))), file=sys.stderr, flush=True)


def warn(message: str) -> None:
    tell(f"warning: {message}")


def counted(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
