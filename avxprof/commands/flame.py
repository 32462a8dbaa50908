"""avxprof flame"""

import atexit
import gc
from pathlib import Path

import click

from avxkit.console.terminal import tell
from avxprof.analysis.call_paths import flame_graph, folded
from avxprof.analysis.event_meanings import choose_event
from avxprof.commands.options import format_option, print_document, profile_inputs, repeat_caveats
from avxprof.importing.load import load
from avxprof.reports.flame import draw


@click.command("flame")
@profile_inputs
@click.option(
    "--event",
    metavar="NAME",
    help="The event to draw.  [default: the first of throttle, lvl2, lvl1 and time with samples]",
)
@click.option("--no-filter", is_flag=True, help="Keep the samples in scalar code.")
@format_option("svg", "folded")
def command(
    inputs: tuple[Path, ...],
    sysroot: Path | None,
    event: str | None,
    no_filter: bool,
    output_format: str,
) -> None:
    """Draw the call paths into wide code, as an interactive flame graph.

    Samples in scalar code are dropped, and the picture says how many.

    \b
    Examples:
      avxprof flame > out.svg
      avxprof flame --event lvl2 --no-filter > victims.svg
      avxprof flame -i web1.profile -i web2.profile > fleet.svg
      avxprof flame --format folded | flamegraph.pl > plain.svg
    """
    # All that is built here lives to the end, so looking for garbage, now or at exit, only costs.
    gc.disable()
    atexit.register(gc.freeze)
    profile = load(inputs, sysroot)
    graph = flame_graph(profile, choose_event(profile, event), filtering=not no_filter)
    print_document(draw(graph) if output_format == "svg" else folded(graph))
    tell(graph.summary)
    repeat_caveats(graph.caveats)
    if graph.why_empty:
        tell(graph.why_empty)
