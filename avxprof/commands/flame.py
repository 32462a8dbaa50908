"""avxprof flame"""

import atexit
import gc
import re
from dataclasses import replace
from pathlib import Path

import click

from avxkit.console.terminal import tell
from avxprof.analysis.call_paths import (
    flame_changes,
    flame_graph,
    folded,
    for_drawing,
    leaves_first,
)
from avxprof.analysis.cross_filter import KEPT_CLASSES, Keep
from avxprof.analysis.event_meanings import choose_event
from avxprof.analysis.selection import Selection
from avxprof.commands.options import (
    baseline_option,
    format_option,
    print_document,
    profile_inputs,
    repeat_caveats,
    selection_options,
)
from avxprof.importing.load import load
from avxprof.reports.flame import draw


@click.command("flame")
@profile_inputs
@baseline_option
@selection_options
@click.option("--reverse", is_flag=True, help="Put the leaves at the bottom, under their callers.")
@click.option(
    "--event",
    metavar="NAME",
    help="The event to draw, or bursts.  [default: the first of throttle, lvl2, lvl1 and time "
    "with samples; bursts if the timer saw next to none of them]",
)
@click.option(
    "--keep",
    type=click.Choice(list(KEPT_CLASSES), case_sensitive=False),
    default="wide",
    show_default=True,
    help="Draw wide code only, unscanned code too, or all code.",
)
@click.option("--no-filter", is_flag=True, help="The same as --keep all.")
@format_option("svg", "folded")
def command(
    inputs: tuple[Path, ...],
    sysroot: Path | None,
    baseline: Path | None,
    focus: re.Pattern[str] | None,
    start: float | None,
    end: float | None,
    reverse: bool,
    event: str | None,
    keep: Keep,
    no_filter: bool,
    output_format: str,
) -> None:
    """Draw the call paths into wide code, as an interactive flame graph.

    \b
    Examples:
      avxprof flame > out.svg
      avxprof flame --event lvl2 --keep all > victims.svg
      avxprof flame --keep all --reverse --focus encode > leaves.svg
      avxprof flame --baseline avxprof.profile.old > changes.svg
      avxprof flame -i web1.profile -i web2.profile > fleet.svg
      avxprof flame --format folded | flamegraph.pl > plain.svg

    Samples in other code are hidden, and the picture gives their shares.
    """
    # All that is built here lives to the end, so looking for garbage, now or at exit, only costs.
    gc.disable()
    atexit.register(gc.freeze)
    selection = Selection(focus, start, end)
    profile = selection.of(load(inputs, sysroot, inspected=False))
    keep = "all" if no_filter else keep
    if baseline:
        old = selection.of(load(baseline, sysroot, inspected=False))
        graph = flame_changes(old, profile, event, keep)
    else:
        graph = flame_graph(profile, choose_event(profile, event, wide_only=keep == "wide"), keep)
    if selection:
        graph = replace(graph, summary=f"Shares are of {selection}. {graph.summary}")
    if reverse:
        graph = leaves_first(graph)
    if output_format == "svg":
        graph = for_drawing(graph, on_one_screen=keep == "wide")
    print_document(draw(graph) if output_format == "svg" else folded(graph))
    tell(graph.summary)
    repeat_caveats(graph.caveats)
    if graph.why_empty:
        tell(graph.why_empty)
