"""`record --clock`: the frequency of the CPUs while the workload ran on them."""

import os
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from threading import Thread

from avxkit.host.cpu_models import cpu_model
from avxkit.host.machine import Host
from avxkit.host.slowdown import Slowdown, slowdown_of
from avxprof import native
from avxprof.profile.columns import grouped
from avxprof.profile.model import ClockTrace, Profile

# Just over the longest recovery time that has been published.
_LONGEST_HOLD_NS = 2_100_000
_HOLD_PER_RECOVERY = 1.3
_JUST_AFTER_NS, _LONG_AGO_NS = 1_000_000, 10_000_000
# A busy CPU has one timer sample in each period, or a little later when it switches threads.
_PERIODS_STILL_BUSY = 1.5

# Each has its time, its GHz, and whether it is a baseline.
Readings = Sequence[tuple[int, float, bool]]


def is_worth_following(host: Host, kept: Slowdown | None) -> bool:
    """True of a host that is known to drop, and of an Intel host that was never measured."""
    known = slowdown_of(host, kept)
    if known and known.origin == "measured":
        return known.drops or cpu_model(host.cpu_id).penalty == "large"
    return host.cpu_id.startswith("GenuineIntel")


def hold_for(kept: Slowdown | None) -> int:
    """For how many nanoseconds a core is kept scalar before a baseline is read."""
    if kept and kept.drops:
        return round(kept.recovery_seconds * _HOLD_PER_RECOVERY * 1e9)
    return _LONGEST_HOLD_NS


def follow_clock(cpus: Sequence[int], hold_ns: int, cleanup: ExitStack) -> dict[int, Readings]:
    """Reads the frequency of the CPUs until `cleanup` closes. The result is filled in then."""
    clock, readings = native.LiveClock(), dict[int, Readings]()

    def follow(cpu: int) -> None:
        # The CPU may be offline, or not ours to use.
        with suppress(OSError):
            os.sched_setaffinity(0, [cpu])
            readings[cpu] = clock.follow(cpu, hold_ns)

    for cpu in cpus:
        (thread := Thread(target=follow, args=(cpu,))).start()
        cleanup.callback(thread.join)
        cleanup.callback(clock.stop)
    return readings


def clock_trace(profile: Profile, by_cpu: Mapping[int, Readings], hold_ns: int) -> ClockTrace:
    """Leaves out the readings that were taken while their CPU was idle or ran other work."""
    timer = profile.events["time"]
    sampled = grouped(zip(timer.cpus, zip(timer.times, timer.weights, strict=True), strict=True))
    # When the timer or a trial caught code that can lower a license.
    events = [timer, profile.bursts.samples] if profile.bursts else [timer]
    caught = (row for e in events for row in zip(e.stacks, e.cpus, e.times, strict=True))
    wide = grouped((cpu, time) for i, cpu, time in caught if profile.stacks[i].block_license)
    rows: list[tuple[int, int, float, int, bool]] = []
    for cpu, readings in sorted(by_cpu.items()):
        samples, wide_times = sorted(sampled[cpu]), sorted(wide[cpu])
        holds = [time for time, _, is_baseline in readings if is_baseline]
        for time, ghz, is_baseline in readings:
            if not 0 < (after := bisect_right(samples, (time,))) < len(samples):
                continue
            (start, _), (end, period) = samples[after - 1], samples[after]
            held = hold_ns * (bisect_right(holds, end) - bisect_right(holds, start))
            if end - start - held <= _PERIODS_STILL_BUSY * period:
                # Most bursts pass unseen, so only wide code that was caught just before counts.
                last = bisect_right(wide_times, time)
                is_recent = last and time - wide_times[last - 1] <= _JUST_AFTER_NS
                since = time - wide_times[last - 1] if is_recent else -1
                rows.append((cpu, time, ghz, _LONG_AGO_NS if is_baseline else since, is_baseline))
    return ClockTrace("probe", *(list(zip(*rows, strict=True)) or [()] * 5))
