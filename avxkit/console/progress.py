"""A line of progress on stderr, for work that turns out to be long."""

import os
import sys
import threading
import time
from collections.abc import Callable

from avxkit.console.terminal import printable

_QUIET_SECONDS, _TICK_SECONDS = 0.5, 0.1
_ERASE_LINE = "\x1b[K"


class Progress:
    """Shows the share of the work that is done, and the file that is next. Only on a terminal."""

    def __init__(self, is_wanted: bool) -> None:
        self.share = 0.0
        self._is_on = is_wanted and sys.stderr.isatty() and os.environ.get("TERM") != "dumb"
        self._due, self._path = time.monotonic() + _QUIET_SECONDS, ""

    def __enter__(self) -> "Progress":
        return self

    def __exit__(self, *_: object) -> None:
        self._draw("")

    def show(self, path: str = "") -> None:
        self._path = path or self._path
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + _TICK_SECONDS
            self._draw(f"{self.share:4.0%} {printable(os.path.basename(self._path)):.34}")

    def wait_for(self, work: Callable[[], object]) -> None:
        """Python handles Ctrl-C only between its own instructions, so `work` gets a thread."""
        errors: list[BaseException] = []

        def attempt() -> None:
            try:
                work()
            except BaseException as error:
                errors.append(error)

        # Not concurrent.futures, which is slow to import, and waits for its threads at exit.
        thread = threading.Thread(target=attempt, daemon=True)
        thread.start()
        while thread.is_alive():
            self.show()
            thread.join(_TICK_SECONDS)
        if errors:
            raise errors[0]

    def _draw(self, text: str) -> None:
        if self._is_on:
            print(f"{text}{_ERASE_LINE}", end="\r", file=sys.stderr, flush=True)
