"""What an interval of the scheduler's counters says, as lines of `avxsched status`."""

import time

from avxkit.console.errors import AvxkitError
from avxkit.host.cpus import format_cpus
from avxsched.scheduler import state
from avxsched.scheduler.state import Snapshot

_INTERVAL_SECONDS = 1
# Above this, queues grow quickly and regions wait for each other.
_SATURATED = 0.9


def watch_scheduler() -> Snapshot:
    first = state.snapshot()
    time.sleep(_INTERVAL_SECONDS)
    interval = state.snapshot().since(first)
    if interval.duration_ns < _INTERVAL_SECONDS * 1e9:
        raise AvxkitError("the scheduler restarted while it was being watched; ask again")
    return interval


def describe(interval: Snapshot) -> dict[str, str]:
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


def shortage(interval: Snapshot) -> str | None:
    """Advice, if marked threads want more than the AVX CPUs can give. Scalar and undeclared
    threads there do not count: they have other places to go."""
    total = interval.total(interval.avx_cpus)
    wanted = (total.avx_ns + total.avx_wait_ns) / interval.duration_ns
    if not interval.avx_cpus or wanted < _SATURATED * len(interval.avx_cpus):
        return None
    return (
        f"too few AVX cores: on average {wanted:.1f} marked threads were ready to run, on CPU "
        f"{format_cpus(interval.avx_cpus)}. Start the scheduler again with more --avx-cpus."
    )


def _load(interval: Snapshot, cpus: frozenset[int]) -> str:
    total, capacity = interval.total(cpus), interval.duration_ns * len(cpus)
    times = {"AVX": total.avx_ns, "undeclared": total.undeclared_ns, "scalar": total.scalar_ns}
    # Time is counted a slice at a time, so an interval can hold a little more than it lasted.
    capacity = max(capacity, sum(times.values()), 1)
    parts = ", ".join(f"{name} {ns / capacity:.0%}" for name, ns in times.items())
    return f"{sum(times.values()) / capacity:.0%} ({parts})"
