"""avxprof record"""

from typing import Any

import click

from avxprof.commands.options import file_option, target_options
from avxprof.profile.file import DEFAULT_PATH
from avxprof.recording.plan import DEFAULT_STACK_BYTES, MOST_STACK_BYTES, RecordRequest
from avxprof.recording.session import record


@click.command("record", context_settings={"allow_interspersed_args": False})
@file_option(
    "-o",
    "--output",
    default=DEFAULT_PATH,
    show_default=True,
    help="The profile to write. The one before is kept as FILE.old.",
)
@target_options
@click.option(
    "--source",
    type=click.Choice(["auto", "license", "timer"], case_sensitive=False),
    default="auto",
    help="auto takes the license counters where they work, and else the timer.",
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
@file_option(
    "--keep-perf-data", help="Keep perf's raw file. It holds stack memory, which may hold secrets."
)
def command(count: tuple[str, ...], **options: Any) -> int:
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
    return record(RecordRequest(count=names, **options))
