"""`avxsched status`: which backend is in effect, and how it is doing."""

import os
import time

import click

from avxkit.console.errors import AvxkitError
from avxkit.console.tables import lay_out
from avxkit.console.terminal import tell, warn
from avxkit.host.cpus import format_cpus, online_cpus
from avxsched.backends import last_cores
from avxsched.scheduler import state
from avxsched.scheduler.state import Counters, Snapshot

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
    interval = state.snapshot().since(first)
    if interval.duration_ns < _INTERVAL_SECONDS * 1e9:
        raise AvxkitError("the scheduler restarted while it was being watched; ask again")
    # A CPU that has been added since the start is scalar.
    avx_cpus, scalar_cpus = online_cpus() & interval.avx_cpus, online_cpus() - interval.avx_cpus
    print(*lay_out(_describe(interval, avx_cpus, scalar_cpus).items(), "<<"), sep="\n")
    if offline := interval.avx_cpus - avx_cpus:
        effect = "" if avx_cpus else ", so marked code is not confined"
        warn(f"AVX CPU {format_cpus(offline)} is offline{effect}")
    # Scalar and undeclared threads do not count: they have other places to go.
    total = interval.total(avx_cpus)
    wanted = (total.avx_ns + total.avx_wait_ns) / interval.duration_ns
    if avx_cpus and wanted >= _SATURATED * len(avx_cpus):
        warn(
            f"too few AVX cores: on average {wanted:.1f} marked threads were ready to run, on CPU "
            f"{format_cpus(avx_cpus)}. Start the scheduler again with more --avx-cpus."
        )


def _without_scheduler() -> dict[str, str]:
    lines = {"backend": "affinity", "scheduler": "not loaded"}
    if not state.SCHED_EXT.is_dir():
        lines["scheduler"] += "; this kernel has no sched_ext"
    elif other := state.loaded_scheduler():
        lines["scheduler"] += f"; {other} is"
    usable = frozenset(os.sched_getaffinity(0))
    if (avx_cpus := last_cores(usable)) == usable:
        return lines | {"AVX CPUs": "none: only one core can be used here"}
    return lines | {
        "AVX CPUs": f"{format_cpus(avx_cpus)}, unless `avxsched run` is given --avx-cpus",
        "scalar CPUs": format_cpus(usable - avx_cpus),
    }


def _describe(interval: Snapshot, avx: frozenset[int], scalar: frozenset[int]) -> dict[str, str]:
    total = interval.total()
    rate = Counters(*(round(count * 1e9 / interval.duration_ns) for count in total))
    lines = {
        "backend": "scx",
        "AVX CPUs": format_cpus(avx) or "none",
        "scalar CPUs": format_cpus(scalar) or "none",
        "type changes": f"{rate.type_changes:,} a second",
        "migrations": f"{rate.migrations:,} a second",
    }
    if avx:
        lines["preemptions"] = f"{rate.preemptions:,} a second, of scalar threads on AVX CPUs"
        lines["AVX-core load"] = _load(interval, avx)
        lines["AVX queue"] = f"{rate.avx_wait_ns / 1e9:.2f} threads waiting, on average"
        lines["scalar-core load"] = _load(interval, scalar)
    else:
        # With nowhere to go, marked threads count as undeclared, so a split by type would mislead.
        lines["load"] = _load(interval, scalar).split()[0]
    if total.overdue_turns:
        lines["overdue"] = f"{rate.overdue_turns:,} turns a second, after waits of over 2 s"
    if interval.fair_ghz:
        lines["fair"] = (
            f"{rate.discount_ns / 1e6:,.1f} ms a second not charged, "
            f"at {interval.fair_ghz} GHz (supplied, not measured)"
        )
    if interval.placement != "default":
        lines["placement"] = (
            f"{interval.placement}: {rate.kept_with_waker:,} threads a second kept "
            f"with their waker, {rate.moved_by_timer:,} moved by the timer"
        )
    return lines


def _load(interval: Snapshot, cpus: frozenset[int]) -> str:
    total, capacity = interval.total(cpus), interval.duration_ns * len(cpus)
    times = {"AVX": total.avx_ns, "undeclared": total.undeclared_ns, "scalar": total.scalar_ns}
    # Time is counted a slice at a time, so an interval can hold a little more than it lasted.
    capacity = max(capacity, sum(times.values()), 1)
    parts = ", ".join(f"{name} {ns / capacity:.0%}" for name, ns in times.items())
    return f"{sum(times.values()) / capacity:.0%} ({parts})"
