"""A progress bar on stderr, for work that turns out to be long."""

import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import TypeVar

from avxkit.console.terminal import printable

Progress = Callable[[str, float], None]
"""Told the file that is next, and the share of the work that is done."""

# Importing Rich takes longer than most scans.
_QUIET_SECONDS = 0.5

_Result = TypeVar("_Result")
_TICK_SECONDS = 0.1


@contextmanager
def progress_bar() -> Iterator[Progress | None]:
    if not sys.stderr.isatty():
        yield None
        return
    due = time.monotonic() + _QUIET_SECONDS
    with ExitStack() as stack:
        bar = cache(lambda: stack.enter_context(_rich_bar()))

        def update(path: str, share: float) -> None:
            if time.monotonic() >= due:
                bar()(path, share)

        yield update


@contextmanager
def _rich_bar() -> Iterator[Progress]:
    from rich import console, progress

    with progress.Progress(
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        progress.TimeRemainingColumn(),
        progress.TextColumn("{task.description}", markup=False),
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as bar:
        task = bar.add_task("", total=1)
        yield lambda path, share: bar.update(
            task, completed=share, description=printable(os.path.basename(path))
        )


def wait_for(work: Callable[[], _Result], tick: Callable[[], None]) -> _Result:
    """Python handles a signal only between its own instructions, so `work` gets a thread."""
    # Not concurrent.futures, which is slow to import.
    results: list[_Result] = []
    errors: list[BaseException] = []

    def attempt() -> None:
        try:
            results.append(work())
        except BaseException as error:
            errors.append(error)

    thread = threading.Thread(target=attempt, daemon=True)
    thread.start()
    thread.join(_TICK_SECONDS)
    while thread.is_alive():
        tick()
        thread.join(_TICK_SECONDS)
    if errors:
        raise errors[0]
    return results[0]
