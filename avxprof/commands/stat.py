"""avxprof stat"""

import math

import click

from avxkit.console.boundary import ANY_PATH
from avxprof.commands.options import format_option, print_json
from avxprof.measure.stat import count
from avxprof.reports.stat import as_json, as_text


@click.command("stat", context_settings={"allow_interspersed_args": False})
@click.option(
    "-p", "--pid", type=click.IntRange(1), metavar="PID", help="A process and its descendants."
)
@click.option("-a", "--all", "whole_system", is_flag=True, help="The whole system.")
@click.option(
    "--duration",
    type=click.FloatRange(0, min_open=True),
    metavar="SECONDS",
    help="Stop after this long, end COMMAND and its children with SIGTERM, and exit 0.",
)
@format_option("table", "json")
@click.argument("workload", nargs=-1, type=ANY_PATH, metavar="(-p PID | -a | -- COMMAND...)")
def command(
    pid: int | None,
    whole_system: bool,
    duration: float | None,
    output_format: str,
    workload: tuple[str, ...],
) -> int:
    """Count the cycles at each license and the effective frequency, with no sampling.

    \b
    Examples:
      avxprof stat -- openssl speed -seconds 1 -evp chacha20-poly1305
      avxprof stat --duration 10 -p "$(cat /run/nginx.pid)"
      sudo avxprof stat --duration 10 -a --format json

    COMMAND's own output goes to stderr. Exits with COMMAND's status: 125 if counting failed, 126
    if COMMAND cannot be run, 127 if it is not found.
    """
    if (pid is not None) + whole_system + bool(workload) != 1:
        raise click.UsageError("say what to count with exactly one of -p PID, -a and -- COMMAND.")
    if duration is not None and math.isnan(duration):
        raise click.BadParameter("not a number", param_hint="--duration")
    counts, status = count(workload, pid, duration)
    if output_format == "json":
        print_json(as_json(counts))
    else:
        print(as_text(counts))
    return status
