"""The standard streams, messages on stderr, and untrusted text made safe to show."""

import io
import os
import sys
from typing import Any, TextIO

import click

_NARROWEST, _WIDEST = 60, 100
_WIDEST_SCREEN = 10_000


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


def reopened(stream: TextIO | None) -> TextIO:
    """Under PYTHONUNBUFFERED, Python's own stdout and stderr take a short write for a whole one."""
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


def paragraph(text: str, indent: int = 0) -> list[str]:
    """Never breaks inside a word, so that a flag or a name can still be copied."""
    import textwrap  # avxscan starts sooner without it.

    return textwrap.wrap(
        printable(text),
        max(_NARROWEST, min(_WIDEST, stdout_screen().width or _WIDEST)),
        initial_indent=" " * indent,
        subsequent_indent=" " * indent,
        break_long_words=False,
        break_on_hyphens=False,
    )


class Screen:
    def __init__(self, width: int | None, color: bool) -> None:
        """`width` is None for a file or a pipe, where nothing is cut."""
        self.width, self.color = width, color

    def paint(self, text: str, color: str | None = None, *, bold: bool = False) -> str:
        wanted = self.color and (color or bold)
        return click.style(text, fg=color, bold=bold or None) if wanted else text


PIPE = Screen(width=None, color=False)


def stdout_screen() -> Screen:
    terminal, columns = sys.stdout.isatty(), os.environ.get("COLUMNS", "")
    width = min(int(columns), _WIDEST_SCREEN) if columns.isdecimal() else 0
    if terminal and not width:
        width = os.get_terminal_size().columns or 80
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return Screen(width or None, terminal and not plain)
