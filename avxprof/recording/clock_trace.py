"""`record --clock`: the frequency of the CPUs while the workload ran on them."""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Sequence

from avxkit.host.cpu_models import cpu_model
from avxkit.host.machine import Host
from avxkit.host.slowdown import Slowdown, slowdown_of
from avxprof.analysis.exposure import block_license
from avxprof.profile.model import ClockTrace, Profile

# Just over the longest recovery time that has been published.
_LONGEST_HOLD_NS = 2_100_000
_HOLD_PER_RECOVERY = 1.3
_JUST_AFTER_NS, _LONG_AGO_NS = 1_000_000, 10_000_000
# A busy CPU has a timer sample in every period. Switching between threads makes them uneven.
_PERIODS_STILL_BUSY = 1.5


def is_worth_following(host: Host, kept: Slowdown | None) -> bool:
    """True of a host that is known to drop, and of an Intel host that was never measured."""
    known = slowdown_of(host, kept)
    if known and known.origin == "measured":
        return known.drops or cpu_model(host.cpu_id).penalty == "large"
    return host.cpu_id.startswith("GenuineIntel")


def hold_ns(kept: Slowdown | None) -> int:
    """How long a core must stay scalar to be sure of its full frequency."""
    if kept and kept.drops:
        return round(kept.recovery_seconds * _HOLD_PER_RECOVERY * 1e9)
    return _LONGEST_HOLD_NS


def clock_trace(
    profile: Profile,
    cpus: Sequence[int],
    readings: Sequence[Sequence[tuple[int, float, bool]]],
    hold: int,
) -> ClockTrace:
    """Leaves out the readings of a CPU that was idle, or ran something else."""
    timer = profile.events["time"]
    sampled, wide = defaultdict(list), defaultdict(list)
    for samples in (timer, *([profile.bursts.samples] if profile.bursts else [])):
        for index, cpu, time in zip(samples.stacks, samples.cpus, samples.times, strict=True):
            if samples is timer:
                sampled[cpu].append(time)
            if block_license(profile.stacks[index]):
                wide[cpu].append(time)
    rows: list[tuple[int, int, float, int, bool]] = []
    for cpu, its_readings in zip(cpus, readings, strict=True):
        busy, wide_times = sorted(sampled[cpu]), sorted(wide[cpu])
        holds = [time for time, _, is_baseline in its_readings if is_baseline]
        for time, ghz, is_baseline in its_readings:
            if not 0 < (after := bisect_right(busy, time)) < len(busy):
                continue
            start, end = busy[after - 1], busy[after]
            held = hold * (bisect_right(holds, end) - bisect_right(holds, start))
            if end - start - held > _PERIODS_STILL_BUSY * timer.weights[-1]:
                continue
            last = bisect_right(wide_times, time)
            since = time - wide_times[last - 1] if last else math.inf
            # Most bursts pass unseen, so only a hold shows that none came for a while.
            known = _LONG_AGO_NS if is_baseline else int(since) if since <= _JUST_AFTER_NS else -1
            rows.append((cpu, time, ghz, known, is_baseline))
    return ClockTrace("probe", *(list(zip(*rows, strict=True)) or [()] * 5))
