"""avxprof record"""

import math
from pathlib import Path
from typing import Any

import click

from avxkit.console.boundary import ANY_PATH
from avxprof.profile.file import DEFAULT_PATH
from avxprof.recording.plan import DEFAULT_STACK_BYTES, MOST_STACK_BYTES, RecordRequest
from avxprof.recording.session import record

_FILE = click.Path(path_type=Path, readable=False)


class _Seconds(click.FloatRange):
    name = "number of seconds"


class _ProcessId(click.IntRange):
    name = "process id"


@click.command("record", context_settings={"allow_interspersed_args": False})
@click.option(
    "-o",
    "--output",
    type=_FILE,
    default=DEFAULT_PATH,
    show_default=True,
    metavar="FILE",
    help="The profile to write. The one before is kept as FILE.old.",
)
@click.option(
    "-p", "--pid", type=_ProcessId(1), metavar="PID", help="A process and its descendants."
)
@click.option("-a", "--all", "whole_system", is_flag=True, help="The whole system.")
@click.option(
    "--source",
    type=click.Choice(["auto", "license", "timer"], case_sensitive=False),
    default="auto",
    help="auto takes the license counters where they work, and else the timer.",
)
@click.option(
    "--duration",
    type=_Seconds(0, min_open=True),
    metavar="SECONDS",
    help="Stop after this long, end COMMAND with SIGTERM, and exit 0.",
)
@click.option(
    "--rate",
    type=click.IntRange(1, 50_000),
    metavar="HZ",
    help="The timer's samples a second on each busy CPU. "
    "[default: 199, but 997 for a short --duration and a command's first two CPU seconds]",
)
@click.option(
    "--no-bursts",
    "bursts",
    flag_value=False,
    default=True,
    help="Do not watch for short bursts of wide code with the CPU's breakpoints.",
)
@click.option(
    "--clock/--no-clock",
    default=None,
    help="Follow the frequency of the workload's CPUs, to measure the loss. "
    "[default: on if this host drops, or is an Intel that `avxprof clock` has not measured]",
)
@click.option(
    "--count",
    multiple=True,
    metavar="NAME,...",
    help="Count the calls to these functions, for annotate's cost model. Takes root.",
)
@click.option(
    "--lbr",
    is_flag=True,
    help="Blame throttle phases on the last wide function in the branch records. "
    "Untried on hardware.",
)
@click.option(
    "--stack-bytes",
    type=click.IntRange(512, MOST_STACK_BYTES),
    default=DEFAULT_STACK_BYTES,
    show_default=True,
    metavar="N",
    help="How much of the stack each sample copies for unwinding.",
)
@click.option(
    "--max-size",
    "max_megabytes",
    type=click.IntRange(1),
    metavar="MB",
    help="The most that --keep-perf-data writes. It never takes over half of the free space.",
)
@click.option(
    "--keep-perf-data",
    type=_FILE,
    metavar="FILE",
    help="Keep perf's raw file. It holds stack memory, which may hold secrets.",
)
@click.argument("command", nargs=-1, type=ANY_PATH, metavar="(-p PID | -a | -- COMMAND...)")
def command(whole_system: bool, count: tuple[str, ...], **options: Any) -> int:
    """Sample a workload with perf, and save a profile that needs no other file.

    \b
    Examples:
      avxprof record -- openssl speed -seconds 1 -evp chacha20-poly1305
      avxprof record --duration 10 -p "$(cat /run/nginx.pid)"
      sudo avxprof record --duration 10 -a
      sudo avxprof record --duration 10 --count SSL_read,SSL_write -p 1234

    Exits with COMMAND's status: 125 if recording failed, 126 if COMMAND cannot be run, 127 if it
    is not found.
    """
    names = [name.strip() for names in count for name in names.split(",") if name.strip()]
    request = RecordRequest(count=names, **options)
    if (request.pid is not None) + whole_system + bool(request.command) != 1:
        raise click.UsageError(
            "say what to record with exactly one of -p PID, -a and -- COMMAND. "
            "--duration SECONDS limits the time."
        )
    if math.isnan(request.duration or 0):
        raise click.BadParameter("not a number", param_hint="--duration")
    return record(request)
