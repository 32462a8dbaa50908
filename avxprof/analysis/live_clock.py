"""What `record --clock` read: the frequency that the workload got, and what it could have had."""

import math
import statistics
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from avxprof.analysis.amounts import Estimate
from avxprof.profile.columns import grouped
from avxprof.profile.model import ClockTrace

_FEWEST_READINGS, _FEWEST_BASELINES = 20, 6
# The longest recovery time that has been published.
_SURELY_RECOVERED_NS = 2_000_000
_PROBABLY_RECOVERED = 1.5
# No license takes this much, so a reading outside these shares of the usual one was disturbed.
_LEAST_REAL, _MOST_REAL = 0.55, 1.25
# A reading just after waking and one at the end of a hold differ a little on any CPU.
_PROBE_BIAS = 0.005
# One step of 100 MHz is 2% even at 5 GHz, so anything under this is not a change of frequency.
_SMALLEST_DROP, _STANDARD_ERRORS = 0.015, 4


class Quartiles(NamedTuple):
    low: float
    median: float
    high: float

    def median_error(self, count: int) -> float:
        """For a normal distribution, the median's standard error is 0.93 IQR / sqrt(n)."""
        return 0.93 * (self.high - self.low) / math.sqrt(count)


def quartiles(values: Sequence[float]) -> Quartiles:
    two_or_more = values if values[1:] else [*values] * 2
    return Quartiles(*statistics.quantiles(two_or_more, method="inclusive"))


def smallest_real_drop(error: float) -> float:
    """What a drop must exceed to count, given its standard error. Both are shares."""
    return max(_SMALLEST_DROP, _STANDARD_ERRORS * error)


class LiveClock:
    """In GHz. A figure is None if too few readings are of its kind."""

    def __init__(self, trace: ClockTrace, recovery_ns: float) -> None:
        self.method, self.readings = trace.method, len(trace.ghz)
        self.overall = quartiles(trace.ghz)
        by_cpu = grouped(zip(trace.cpus, trace.ghz, strict=True))
        self.cpus = {cpu: quartiles(readings).median for cpu, readings in sorted(by_cpu.items())}
        soon = _after_wide(trace, 0, recovery_ns)
        late = _after_wide(trace, max(_SURELY_RECOVERED_NS, recovery_ns))
        late = late or _after_wide(trace, _PROBABLY_RECOVERED * recovery_ns)
        self.after_wide, self.otherwise = (quartiles(ghz) if ghz else None for ghz in (soon, late))
        self.noise = self.drop = None
        """The smallest drop that counts, and the drop after wide code, or 0 if it is less."""
        if (slow := self.after_wide) and (full := self.otherwise):
            error = math.hypot(slow.median_error(len(soon)), full.median_error(len(late)))
            self.noise = smallest_real_drop(error / full.median)
            drop = 1 - slow.median / full.median
            self.drop = drop if drop > self.noise else 0.0
        self.loss, self.mean_ghz, self.baseline_ghz = _against_baselines(trace)


def _after_wide(trace: ClockTrace, start: float, end: float = math.inf) -> list[float]:
    """The readings taken so many nanoseconds after wide code, or none if they are too few."""
    pairs = zip(trace.since_wide, trace.ghz, strict=True)
    readings = [ghz for since, ghz in pairs if start <= since < end]
    return readings if len(readings) >= _FEWEST_READINGS else []


def _against_baselines(trace: ClockTrace) -> tuple[Estimate | None, float, float]:
    """The share by which the mean frequency fell short of the baselines', and those two means.

    Each baseline is held against the readings around it, since turbo differs by CPU and time.
    """
    rows = list(zip(trace.cpus, trace.times, trace.ghz, trace.baselines, strict=False))
    if sum(trace.baselines) < _FEWEST_BASELINES:
        return None, 0, 0
    usual = statistics.median(ghz for _, _, ghz, is_baseline in rows if is_baseline)
    rows = [row for row in rows if _LEAST_REAL < row[2] / (usual or 1) < _MOST_REAL]
    baselines = sorted((cpu, time, ghz) for cpu, time, ghz, is_baseline in rows if is_baseline)
    around = defaultdict(list)
    for cpu, time, ghz, is_baseline in rows:
        after = bisect_left(baselines, (cpu, time))
        near = [b for b in baselines[max(after - 1, 0) : after + 1] if b[0] == cpu]
        if near and not is_baseline:
            around[min(near, key=lambda baseline: abs(baseline[1] - time))].append(ghz)
    if (count := len(around)) < _FEWEST_BASELINES:
        return None, 0, 0
    pairs = [(sum(readings), len(readings) * ghz) for (_, _, ghz), readings in around.items()]
    got, possible = map(sum, zip(*pairs, strict=True))
    spread = sum((part - got / possible * whole) ** 2 for part, whole in pairs)
    # Close to Student's t for 95%.
    margin = (2 + 3.5 / count) * math.sqrt(spread * count / (count - 1)) / possible + _PROBE_BIAS
    loss, readings = max(1 - got / possible, 0), sum(map(len, around.values()))
    return Estimate(loss, max(loss - margin, 0), loss + margin), got / readings, possible / readings
