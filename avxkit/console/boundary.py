"""Runs a command line: finds its subcommand, and turns failures into a message and a status."""

import os
import signal
import sys
from collections.abc import Collection, Mapping
from importlib import import_module
from typing import Any, NoReturn

import click

from avxkit import VERSION
from avxkit.console.errors import BAD_INPUT, WRAPPER_FAILED, AvxkitError, reporting_os_errors
from avxkit.console.scratch import clear_leftovers
from avxkit.console.signals import Stopped, die_of, keep_exit_statuses, raise_on_stop_signals
from avxkit.console.terminal import reopened, tell

CONTEXT_SETTINGS = {"help_option_names": ["-h", "--help"], "max_content_width": 100}
# For a word that the shell should complete as a file, and that the command checks itself.
ANY_PATH = click.Path(readable=False)
version_option = click.version_option(VERSION, message="%(prog)s (avxkit) %(version)s")


def run(command: click.Command, *, wrappers: Collection[str] = ()) -> NoReturn:
    """Run a command line and exit.

    The command's callback may return an exit status. `wrappers` names the subcommands that run a
    workload, and so fail with 125 in place of 2.
    """
    program, arguments = os.path.basename(sys.argv[0]), sys.argv[1:]
    failed = WRAPPER_FAILED if arguments and arguments[0] in wrappers else BAD_INPUT
    sys.stdout, sys.stderr = reopened(sys.stdout), reopened(sys.stderr)
    try:
        raise_on_stop_signals()
        keep_exit_statuses()
        clear_leftovers()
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
    if request := os.environ.get(variable := f"_{program.upper()}_COMPLETE"):
        from click.shell_completion import shell_complete

        return shell_complete(command, {}, program, variable, request)
    # Not command.main(): it turns a closed pipe into status 1, which here means a failed check.
    try:
        with command.make_context(program, arguments) as context:
            return int(command.invoke(context) or 0)
    except click.exceptions.Exit as stop:
        return stop.exit_code


class LazyGroup(click.Group):
    """Finds the subcommand NAME as `command` in the module `package`.NAME.

    `summaries` gives each name its line in the group's help, in the order shown.
    """

    def __init__(self, *, package: str, summaries: Mapping[str, str], **options: Any) -> None:
        super().__init__(**options)
        self._package = package
        self._summaries = summaries

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self._summaries)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name in self._summaries and cmd_name not in self.commands:
            module = import_module(f"{self._package}.{cmd_name}")
            self.add_command(version_option(module.command), cmd_name)
        return self.commands.get(cmd_name)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(self._summaries.items()))
