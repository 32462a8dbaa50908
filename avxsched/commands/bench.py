"""`avxsched bench`: what marks cost on this machine."""

import json
from contextlib import nullcontext
from dataclasses import asdict
from pathlib import Path

import click

from avxkit.console.files import replacing
from avxkit.console.terminal import tell
from avxkit.host.cpus import MAX_CPUS, CpuList
from avxsched.backends import choose_backend
from avxsched.bench import reports
from avxsched.bench.experiment import NO_RUNTIME, measure
from avxsched.scheduler import state


@click.command("bench")
@click.option(
    "--backend",
    "wanted",
    type=click.Choice(["none", "affinity", "scx"], case_sensitive=False),
    multiple=True,
    help="Measure only this one; may be repeated. none is a program with no runtime.",
)
@click.option(
    "--avx-cpus",
    type=CpuList(),
    help="Where affinity puts marked code.  [default: the last sixth of the cores]",
)
@click.option("--adaptive", is_flag=True, help="Measure with the default policy of `run`.")
@click.option(
    "--threads",
    type=click.IntRange(1, 2 * MAX_CPUS),
    metavar="N",
    help="Threads that run the loop.  [default: 26 for every 24 CPUs, as in the paper]",
)
@click.option(
    "--duration",
    type=click.IntRange(1, 3600),
    default=15,
    show_default=True,
    metavar="SECONDS",
    help="About how long all the runs take together.",
)
@click.option(
    "--format",
    "form",
    type=click.Choice(["table", "json"], case_sensitive=False),
    default="table",
    help="What to print.",
)
@click.option(
    "--plot",
    type=click.Path(dir_okay=False, path_type=Path),
    help="Also draw the results in this SVG file.",
)
def command(
    wanted: tuple[str, ...],
    avx_cpus: frozenset[int] | None,
    adaptive: bool,
    threads: int | None,
    duration: int,
    form: str,
    plot: Path | None,
) -> None:
    """Measure the overhead of marks against how often they come, for each backend.

    \b
    Examples:
      avxsched bench --plot overhead.svg
      avxsched bench --backend scx --duration 60 --format json

    This is Figure 7 of Gottschlag and Bellosa, whose figures are shown beside yours. It keeps
    every CPU busy, and wants an otherwise idle machine.
    """
    if not wanted:
        wanted = ("none", "affinity", "scx") if state.is_loaded() else ("none", "affinity")
        if "scx" not in wanted:
            tell("The scheduler is not loaded, so scx is left out; `sudo avxsched start` loads it.")
    names = dict.fromkeys(wanted)
    backends = [NO_RUNTIME if name == "none" else choose_backend(name, avx_cpus) for name in names]
    # A plot that cannot be written should fail before the wait.
    with replacing(plot) if plot else nullcontext() as draft:
        tell(f"Measuring for about {duration} s.")
        results = measure(backends, threads=threads, seconds=duration, adaptive=adaptive)
        if draft:
            draft.write_text(reports.as_svg(results), encoding="utf-8")
    click.echo(
        json.dumps(asdict(results), indent=2) if form == "json" else reports.as_table(results)
    )
