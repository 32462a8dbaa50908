"""`avxsched status`: which backend is in effect, and how it is doing."""

import os
import time

import click

from avxkit.console.errors import AvxkitError
from avxkit.console.tables import lay_out
from avxkit.console.terminal import tell, warn
from avxkit.host.cpus import format_cpus, online_cpus
from avxsched.backends import choose_avx_cpus
from avxsched.scheduler import state
from avxsched.scheduler.state import Snapshot

_INTERVAL_SECONDS = 1
# Above this, queues grow quickly and regions wait for each other.
_SATURATED = 0.9


@click.command("status")
def command() -> None:
    """Show the backend, the cores and, over one second, what the scheduler does. Needs no root.

    \b
    Examples:
      avxsched status
      watch avxsched status
    """
    if not state.is_loaded():
        print(*lay_out(_without_scheduler().items(), "<<"), sep="\n")
        tell("Rates and load come from the scheduler, which `sudo avxsched start` loads.")
        return
    first = state.snapshot()
    time.sleep(_INTERVAL_SECONDS)
    watched = state.snapshot().since(first)
    if watched.duration_ns < _INTERVAL_SECONDS * 1e9:
        raise AvxkitError("the scheduler restarted while it was being watched; ask again")
    interval = watched.on(online_cpus())
    print(*lay_out(_describe(interval).items(), "<<"), sep="\n")
    if offline := watched.avx_cpus - interval.avx_cpus:
        effect = "" if interval.avx_cpus else ", so marked code is not confined"
        warn(f"AVX CPU {format_cpus(offline)} is offline{effect}")
    # Scalar and undeclared threads do not count: they have other places to go.
    total = interval.total(interval.avx_cpus)
    wanted = (total.avx_ns + total.avx_wait_ns) / interval.duration_ns
    if interval.avx_cpus and wanted >= _SATURATED * len(interval.avx_cpus):
        warn(
            f"too few AVX cores: on average {wanted:.1f} marked threads were ready to run, on CPU "
            f"{format_cpus(interval.avx_cpus)}. Start the scheduler again with more --avx-cpus."
        )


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


def _describe(interval: Snapshot) -> dict[str, str]:
    total, seconds = interval.total(), interval.duration_ns / 1e9
    lines = {
        "backend": "scx",
        "AVX CPUs": format_cpus(interval.avx_cpus) or "none",
        "scalar CPUs": format_cpus(interval.scalar_cpus) or "none",
        "type changes": f"{total.type_changes / seconds:,.0f} a second",
        "migrations": f"{total.migrations / seconds:,.0f} a second",
    }
    if interval.avx_cpus:
        lines["preemptions"] = (
            f"{total.preemptions / seconds:,.0f} a second, of scalar threads on AVX CPUs"
        )
        lines["AVX-core load"] = _load(interval, interval.avx_cpus)
        lines["AVX queue"] = (
            f"{total.avx_wait_ns / interval.duration_ns:.2f} threads waiting, on average"
        )
        lines["scalar-core load"] = _load(interval, interval.scalar_cpus)
    else:
        # With nowhere to go, marked threads count as undeclared, so a split by type would mislead.
        lines["load"] = _load(interval, interval.scalar_cpus).split()[0]
    if total.overdue_turns:
        lines["overdue"] = (
            f"{total.overdue_turns / seconds:,.0f} turns a second, after waits of over 2 s"
        )
    if interval.fair_ghz:
        lines["fair"] = (
            f"{total.discount_ns / 1e6 / seconds:,.1f} ms a second not charged, "
            f"at {interval.fair_ghz} GHz (supplied, not measured)"
        )
    if interval.placement != "default":
        lines["placement"] = (
            f"{interval.placement}: {total.kept_with_waker / seconds:,.0f} threads a second kept "
            f"with their waker, {total.moved_by_timer / seconds:,.0f} moved by the timer"
        )
    return lines


def _load(interval: Snapshot, cpus: frozenset[int]) -> str:
    total, capacity = interval.total(cpus), interval.duration_ns * len(cpus)
    times = {"AVX": total.avx_ns, "undeclared": total.undeclared_ns, "scalar": total.scalar_ns}
    # Time is counted a slice at a time, so an interval can hold a little more than it lasted.
    capacity = max(capacity, sum(times.values()), 1)
    parts = ", ".join(f"{name} {ns / capacity:.0%}" for name, ns in times.items())
    return f"{sum(times.values()) / capacity:.0%} ({parts})"
