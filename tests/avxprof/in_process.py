"""Runs avxprof's subcommands in the test's own process, which saves Python's start-up."""

from types import SimpleNamespace

from click.testing import CliRunner

from avxkit.console.errors import BAD_INPUT, AvxkitError
from avxprof.cli import command


def avxprof(*arguments, status=0, text=True):
    """Like `tests.commands.run`, for a subcommand that starts no workload."""
    result = CliRunner().invoke(command, list(map(str, arguments)))
    exit_status, stderr = result.exit_code, result.stderr
    if isinstance(error := result.exception, AvxkitError):
        exit_status, stderr = error.exit_status or BAD_INPUT, stderr + str(error)
    elif error and not isinstance(error, SystemExit):
        raise error
    assert exit_status == status, stderr
    return SimpleNamespace(stdout=result.stdout if text else result.stdout_bytes, stderr=stderr)
