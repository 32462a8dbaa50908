"""`record --clock`: the frequency of the CPUs while the workload ran on them."""

from array import array
from collections.abc import Sequence

from avxprof.profile.model import ClockTrace, Profile
from avxprof.recording.exposure import WideTimes

_LONG_AGO_NS = 10_000_000
# As long as any core takes to recover.
_RECOVERED_NS = 3_000_000
_PERIODS_STILL_BUSY = 2.5


def clock_trace(
    profile: Profile,
    cpus: Sequence[int],
    readings: Sequence[Sequence[tuple[int, float]]],
    wide: WideTimes,
) -> ClockTrace:
    """Leaves out readings of a CPU that was idle, or ran something else."""
    timer = profile.events["time"]
    busy = WideTimes([(t, cpu, 1) for t, cpu in zip(timer.times, timer.cpus, strict=True)], [])
    has_no_bursts = profile.bursts is not None and not profile.bursts.functions
    trace = array("h"), array("Q"), array("f"), array("i")
    for cpu, its_readings in zip(cpus, readings, strict=True):
        for time, ghz in its_readings:
            if busy.since(time, cpu) * (profile.rate or 0) / 1e9 > _PERIODS_STILL_BUSY:
                continue
            since, window = wide.since(time, cpu), wide.window_at(time)
            watched_for = 0 if window is None else time - wide.windows[window].start
            if has_no_bursts:
                watched_for = _LONG_AGO_NS
            # A timer sample in wide code shows that it ran, whether or not it was watched.
            is_known = since <= max(watched_for, _RECOVERED_NS / 3) or watched_for >= _RECOVERED_NS
            trace[0].append(cpu)
            trace[1].append(time)
            trace[2].append(ghz)
            trace[3].append(int(min(since, _LONG_AGO_NS)) if is_known else -1)
    return ClockTrace("probe", *trace)
