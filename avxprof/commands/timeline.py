"""avxprof timeline"""

from pathlib import Path

import click

from avxprof.analysis.lanes import Timeline
from avxprof.commands.options import print_document, profile_inputs
from avxprof.importing.load import load
from avxprof.reports.timeline import draw


@click.command("timeline")
@profile_inputs
def command(inputs: tuple[Path, ...], sysroot: Path | None) -> None:
    """Draw an SVG with a lane per CPU, colored by class and license.

    \b
    Examples:
      avxprof record -- avxsched run --avx-cpus 1 -- ./server
      avxprof timeline > lanes.svg

    It shows whether wide code stays on the AVX cores.
    """
    timeline = Timeline(load(inputs, sysroot, wanted="stacks"))
    print_document(draw(timeline), timeline.caveats.sentences)
