"""`avxsched status`: which backend is in effect, and how it is doing."""

import os

import click

from avxkit.console.errors import AvxkitError
from avxkit.console.tables import lay_out
from avxkit.console.terminal import tell, warn
from avxkit.host.cpus import format_cpus, online_cpus
from avxsched.avx_cpus import choose_avx_cpus
from avxsched.scheduler import state, status


@click.command("status")
def command() -> None:
    """Show the backend, the cores and, over one second, what the scheduler does. Needs no root.

    \b
    Examples:
      avxsched status
      watch avxsched status
    """
    if not state.is_loaded():
        _show(_without_scheduler())
        tell("Rates and load come from the scheduler, which `sudo avxsched start` loads.")
        return
    watched = status.watch_scheduler()
    interval = watched.on(online_cpus())
    _show(status.describe(interval))
    if offline := watched.avx_cpus - interval.avx_cpus:
        effect = "" if interval.avx_cpus else ", so marked code is not confined"
        warn(f"AVX CPU {format_cpus(offline)} is offline{effect}")
    if advice := status.shortage(interval):
        warn(advice)


def _without_scheduler() -> dict[str, str]:
    lines = {"backend": "affinity", "scheduler": "not loaded"}
    if not state.SCHED_EXT.is_dir():
        lines["scheduler"] += "; this kernel has no sched_ext"
    elif other := state.loaded_scheduler():
        lines["scheduler"] += f"; {other} is"
    usable = frozenset(os.sched_getaffinity(0))
    try:
        avx_cpus = choose_avx_cpus(None, usable)
    except AvxkitError:
        return lines | {"AVX CPUs": "none: only one core can be used here"}
    return lines | {
        "AVX CPUs": f"{format_cpus(avx_cpus)}, unless `avxsched run` is given --avx-cpus",
        "scalar CPUs": format_cpus(usable - avx_cpus),
    }


def _show(lines: dict[str, str]) -> None:
    print(*lay_out(lines.items(), "<<"), sep="\n")
