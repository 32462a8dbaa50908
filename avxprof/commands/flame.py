"""avxprof flame"""

from pathlib import Path
from typing import Any

import click

from avxkit.console.terminal import tell
from avxprof.analysis.call_paths import FlameGraph, flame_changes
from avxprof.analysis.cross_filter import KEPT, Keep
from avxprof.analysis.event_meanings import choose_event
from avxprof.analysis.selection import Selection
from avxprof.commands import options
from avxprof.importing.load import load
from avxprof.importing.records import Wanted
from avxprof.reports.flame import draw, folded


@click.command("flame")
@options.profile_inputs
@options.selection_options
@click.option("--reverse", is_flag=True, help="Put the leaves at the bottom, under their callers.")
@click.option(
    "--event",
    metavar="NAME",
    help="The event to draw, or bursts.  [default: the first of throttle, lvl2, lvl1 and time "
    "with samples; bursts if the timer saw next to none of them]",
)
@click.option(
    "--keep",
    type=click.Choice(list(KEPT), case_sensitive=False),
    default="wide",
    show_default=True,
    help="Draw wide code only, unscanned code too, or all code.",
)
@click.option("--no-filter", is_flag=True, help="The same as --keep all.")
@options.format_option("svg", "folded")
def command(
    inputs: tuple[Path, ...],
    sysroot: Path | None,
    baseline: Path | None,
    reverse: bool,
    event: str | None,
    keep: Keep,
    no_filter: bool,
    output_format: str,
    **selected: Any,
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
    selection, keep = Selection(**selected), "all" if no_filter else keep
    wanted: Wanted = "wide stacks" if keep == "wide" and not selection.focus else "stacks"
    profile = selection.of(load(inputs, sysroot, wanted=wanted))
    if baseline:
        old = selection.of(load(baseline, sysroot, wanted=wanted))
        graph = flame_changes(old, profile, event, keep)
    else:
        graph = FlameGraph(profile, choose_event(profile, event, wide_only=keep == "wide"), keep)
    if selection:
        graph.summary = f"Shares are of {selection}. {graph.summary}"
    if output_format == "svg":
        document = draw(graph, reverse=reverse, shorten=keep == "wide")
    else:
        document = folded(graph, reverse=reverse)
    options.print_document(document, graph.caveats.sentences)
    tell(graph.summary)
    if graph.why_empty:
        tell(graph.why_empty)
