"""The `avxsched` command."""

import click

from avxkit.console.boundary import CONTEXT_SETTINGS, LazyGroup, run, version_option
from avxsched.runtime.settings import linkable_object

_SUBCOMMANDS = {
    "run": "Run a program with its marks in effect.",
    "start": "Load the scheduler that keeps marked code on the AVX cores.",
    "status": "Show the backend, the cores and how busy they are.",
    "bench": "Measure what marks cost on this machine.",
}


def _print_runtime_object(context: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        click.echo(linkable_object())
        context.exit()


@click.group(
    "avxsched",
    cls=LazyGroup,
    package="avxsched.commands",
    summaries=_SUBCOMMANDS,
    context_settings=CONTEXT_SETTINGS,
)
@click.option(
    "--runtime-object",
    is_flag=True,
    expose_value=False,
    callback=_print_runtime_object,
    help="Print the path of the object file to link into a static or setuid program.",
)
@version_option
def command() -> None:
    """Keep wide vector code on a few cores, so that the others hold their frequency.

    \b
    Examples:
      sudo avxsched start --avx-cpus 10-11
      avxsched run -- ./annotated-server
      avxsched run --wrap SSL_read,SSL_write -- nginx
      cc -static server.c "$(avxsched --runtime-object)"
    """


def main() -> None:
    run(command, wrappers=("run",))
