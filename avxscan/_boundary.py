"""The one error boundary: turns failures into a message and an exit status."""

import os
import signal
import sys
from collections.abc import Collection
from typing import NoReturn

import click

from avxscan._errors import AvxkitError, reporting_os_errors
from avxscan._signals import Stopped, die_of, raise_on_stop_signals
from avxscan._terminal import reopen_standard_streams, tell
from avxscan._version import VERSION

BAD_INPUT = 2
# Commands that pass on a workload's status report their own failures as timeout(1) does.
WRAPPER_FAILED = 125
WORKLOAD_NOT_RUNNABLE = 126
WORKLOAD_NOT_FOUND = 127

CONTEXT_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
version_option = click.version_option(VERSION, message="%(prog)s (avxkit) %(version)s")


def run(command: click.Command, *, wrappers: Collection[str] = ()) -> NoReturn:
    """Run a command line and exit.

    The command's callback may return an exit status. `wrappers` names the subcommands that run a
    workload, and so fail with 125 in place of 2.
    """
    program, arguments = os.path.basename(sys.argv[0]), sys.argv[1:]
    failed = WRAPPER_FAILED if arguments and arguments[0] in wrappers else BAD_INPUT
    reopen_standard_streams()
    try:
        raise_on_stop_signals()
        with reporting_os_errors():
            status = _invoke(command, program, arguments)
            sys.stdout.flush()
    except click.ClickException as error:
        error.show()
        if isinstance(error, click.NoSuchOption) and error.option_name in ("-o", "--output"):
            tell("To save what a command prints, end it with > FILE.")
        status = failed
    except AvxkitError as error:
        tell(f"{program}: {error}")
        status = error.exit_status or failed
    except MemoryError:
        tell(f"{program}: out of memory. Give it less input at once, or raise the memory limit.")
        status = failed
    except BrokenPipeError:
        die_of(signal.SIGPIPE)
    except KeyboardInterrupt as stop:
        die_of(stop.signal_number if isinstance(stop, Stopped) else signal.SIGINT)
    sys.exit(status)


def _invoke(command: click.Command, program: str, arguments: list[str]) -> int:
    # Not command.main(): it turns a closed pipe into status 1, which here means a failed check.
    try:
        with command.make_context(program, arguments) as context:
            return int(command.invoke(context) or 0)
    except click.exceptions.Exit as stop:
        return stop.exit_code
