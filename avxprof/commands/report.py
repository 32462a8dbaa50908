"""avxprof report"""

from pathlib import Path
from typing import Any

import click

from avxkit.host.frequencies import Frequencies, parse_ghz
from avxprof.analysis.report import report_on
from avxprof.analysis.selection import Selection
from avxprof.commands.options import format_option, print_json, profile_inputs, selection_options
from avxprof.importing.load import load, with_kept_clocks
from avxprof.reports.json import as_json
from avxprof.reports.prometheus import as_prometheus
from avxprof.reports.text import as_text


@click.command("report")
@profile_inputs
@selection_options
@click.option("--all", "everything", is_flag=True, help="Print every table, however long.")
@click.option(
    "--ghz",
    type=parse_ghz,
    metavar="L0,L1,L2",
    help="Frequency under each license, to judge for another CPU.",
)
@click.option(
    "--top",
    type=click.IntRange(min=1),
    metavar="N",
    help="Rows in each table of functions or processes. JSON has them all.  [default: up to 10]",
)
@format_option("table", "json", "prometheus")
def command(
    inputs: tuple[Path, ...],
    sysroot: Path | None,
    baseline: Path | None,
    everything: bool,
    ghz: Frequencies | None,
    top: int | None,
    output_format: str,
    **selected: Any,
) -> None:
    """Say what ran at which width and why, what wide code costs, and what to try.

    \b
    Examples:
      avxprof report
      avxprof report --all --focus SSL_write --from 2 --to 5
      avxprof report -i web1.profile -i web2.profile
      avxprof report --baseline avxprof.profile.old
      avxprof report -i perf.data --format json
    """
    profile = with_kept_clocks(load(inputs, sysroot))
    old = load(baseline, sysroot) if baseline else None
    report = report_on(profile, old, ghz, Selection(**selected))
    if output_format == "json":
        print_json(as_json(report))
    elif output_format == "prometheus":
        print(as_prometheus(report))
    else:
        print(as_text(report, top, everything=everything))
