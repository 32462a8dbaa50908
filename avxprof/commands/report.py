"""avxprof report"""

from pathlib import Path

import click

from avxprof.analysis.report import report_on
from avxprof.commands.options import baseline_option, format_option, print_json, profile_inputs
from avxprof.importing.load import load
from avxprof.reports.json import as_json
from avxprof.reports.prometheus import as_prometheus
from avxprof.reports.text import as_text


@click.command("report")
@profile_inputs
@baseline_option
@click.option(
    "--top",
    type=click.IntRange(min=1),
    default=10,
    metavar="N",
    show_default=True,
    help="Rows in each table of functions or processes. JSON has them all.",
)
@format_option("table", "json", "prometheus")
def command(
    inputs: tuple[Path, ...],
    sysroot: Path | None,
    baseline: Path | None,
    top: int,
    output_format: str,
) -> None:
    """Say what wide code costs, which code it is, and what to try.

    \b
    Examples:
      avxprof report
      avxprof report -i web1.profile -i web2.profile
      avxprof report --baseline avxprof.profile.old
      avxprof report -i perf.data --format json
    """
    report = report_on(load(inputs, sysroot), load(baseline, sysroot) if baseline else None)
    if output_format == "json":
        print_json(as_json(report))
    elif output_format == "prometheus":
        print(as_prometheus(report))
    else:
        print(as_text(report, top))
