"""The error that all four commands report without a traceback, and their exit statuses."""

from collections.abc import Iterator
from contextlib import contextmanager

BAD_INPUT = 2
# Commands that pass on a workload's status report their own failures as timeout(1) does.
WRAPPER_FAILED = 125
WORKLOAD_NOT_RUNNABLE = 126
WORKLOAD_NOT_FOUND = 127


class AvxkitError(Exception):
    """Bad input or a missing facility. The message names the cause and the remedy.

    `exit_status` overrides the command's usual status for failures.
    """

    def __init__(self, message: str, *, exit_status: int | None = None) -> None:
        super().__init__(message)
        self.exit_status = exit_status


@contextmanager
def reporting_os_errors() -> Iterator[None]:
    """Turn a file that cannot be read or written into an AvxkitError that names it."""
    try:
        yield
    except BrokenPipeError:
        raise
    except OSError as error:
        subject = f"{error.filename}: " if error.filename else ""
        raise AvxkitError(f"{subject}{error.strerror or error}") from error
