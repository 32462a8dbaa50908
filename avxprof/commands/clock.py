"""avxprof clock"""

import os

import click

from avxkit.console.terminal import tell, warn
from avxkit.host.frequencies import RECOVERY_SECONDS
from avxkit.host.machine import local_host
from avxkit.host.slowdown import Slowdown, keep_slowdown, kept_path, kept_slowdown
from avxprof.commands.options import format_option, print_document, print_json
from avxprof.measure.clock import ClockResult, run_trials
from avxprof.reports.clock import as_json, as_text, draw


@click.command("clock")
@click.option(
    "--cpu",
    type=click.IntRange(min=0),
    default=lambda: min(os.sched_getaffinity(0)),
    metavar="N",
    help="The CPU to measure.  [default: the first that this process may use]",
)
@format_option("table", "json", "svg")
def command(cpu: int, output_format: str) -> None:
    """Measure whether wide code slows this CPU, by how much and for how long.

    \b
    Examples:
      avxprof clock
      avxprof clock --cpu 3 --format svg > clock.svg

    It takes about five seconds, and needs no counters, no perf and no root. The result is kept
    for this host, so that record, report, annotate and avxsched need no --ghz.
    """
    place = f"CPU {cpu} of {local_host().cpu_name}"
    tell(f"Measuring {place} for about five seconds.")
    result = ClockResult(*run_trials(cpu))
    if output_format == "json":
        print_json(as_json(result, cpu))
    elif output_format == "svg":
        print_document(draw(result, place))
    else:
        print(as_text(result, place))
    _keep(result.slowdown)


def _keep(measured: Slowdown | None) -> None:
    if measured is None:
        warn("this run was too disturbed for other commands to rely on, so it is not kept.")
        return
    if not measured.drops and (earlier := kept_slowdown(local_host())) and earlier.drops:
        warn(
            f"an earlier run saw a drop ({earlier.ghz} GHz), which a busy neighbor can hide, so "
            f"that result stays. If this host has changed, remove {kept_path(local_host())}."
        )
        return
    try:
        tell(f"Kept for report, annotate and avxsched in {keep_slowdown(local_host(), measured)}.")
        if measured.drops and measured.recovery_seconds == RECOVERY_SECONDS:
            tell("They assume the published recovery time, until a quieter run measures one.")
    except OSError as error:
        warn(
            f"the result is not kept: {error.filename}: {error.strerror}. "
            "Set XDG_STATE_HOME to a folder that you can write to."
        )
