"""What `record --clock` read: the frequency that the workload got, and what it could have had."""

import math
import statistics
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from avxprof.analysis.spread import Spread, median_error, quartiles, smallest_real_drop
from avxprof.profile.model import ClockTrace

_FEWEST_READINGS = 20
# The longest recovery time that has been published.
_SURELY_RECOVERED_NS = 2_000_000
_PROBABLY_RECOVERED = 1.5
_FEWEST_BASELINES = 6
# No license takes this much, so a reading outside these shares of the usual one was disturbed.
_LEAST_REAL, _MOST_REAL = 0.55, 1.25
# A reading just after waking and one at the end of a hold differ a little on any CPU.
_PROBE_BIAS = 0.005


class ClockLoss(NamedTuple):
    """The share by which the workload's mean frequency fell short of the baseline's."""

    figure: float
    low: float
    high: float
    mean_ghz: float
    baseline_ghz: float


@dataclass(frozen=True)
class LiveClock:
    """In GHz. A figure is None if too few readings are of its kind."""

    method: str
    readings: int
    overall: Spread
    cpus: Mapping[int, Spread]
    after_wide: Spread | None
    otherwise: Spread | None
    noise: float | None
    """The smallest drop that would have counted."""
    drop: float | None
    """As a share of the frequency otherwise. 0 if it is inside the noise."""
    loss: ClockLoss | None
    """None without enough baselines."""


def live_clock(trace: ClockTrace, recovery_seconds: float) -> LiveClock | None:
    """None if the trace is empty."""
    if not trace.ghz:
        return None
    by_cpu = defaultdict(list)
    for cpu, ghz in zip(trace.cpus, trace.ghz, strict=True):
        by_cpu[cpu].append(ghz)
    recovery = recovery_seconds * 1e9
    soon = _between(trace, 0, recovery)
    late = _between(trace, max(_SURELY_RECOVERED_NS, recovery), math.inf) or _between(
        trace, _PROBABLY_RECOVERED * recovery, math.inf
    )
    after, otherwise = (quartiles(readings) if readings else None for readings in (soon, late))
    noise = drop = None
    if after and otherwise:
        error = math.hypot(median_error(after, len(soon)), median_error(otherwise, len(late)))
        noise = smallest_real_drop(error / otherwise.median)
        drop = 1 - after.median / otherwise.median
        drop = drop if drop > noise else 0.0
    return LiveClock(
        method=trace.method,
        readings=len(trace.ghz),
        overall=quartiles(trace.ghz),
        cpus={cpu: quartiles(readings) for cpu, readings in sorted(by_cpu.items())},
        after_wide=after,
        otherwise=otherwise,
        noise=noise,
        drop=drop,
        loss=_loss(trace),
    )


def _loss(trace: ClockTrace) -> ClockLoss | None:
    """Each baseline is held against the readings around it, since turbo differs by CPU and time."""
    rows = list(zip(trace.cpus, trace.times, trace.ghz, trace.baselines, strict=False))
    if sum(trace.baselines) < _FEWEST_BASELINES:
        return None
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
        return None
    pairs = [(sum(readings), len(readings) * ghz) for (_, _, ghz), readings in around.items()]
    got, possible = map(sum, zip(*pairs, strict=True))
    loss = 1 - got / possible
    spread = sum((part - (1 - loss) * whole) ** 2 for part, whole in pairs) * count / (count - 1)
    # Close to Student's t for 95%.
    margin = (2 + 3.5 / count) * math.sqrt(spread) / possible + _PROBE_BIAS
    readings = sum(map(len, around.values()))
    shares = (max(loss, 0), max(loss - margin, 0), max(loss, 0) + margin)
    return ClockLoss(*shares, got / readings, possible / readings)


def _between(trace: ClockTrace, start: float, end: float) -> Sequence[float]:
    """The readings taken so many nanoseconds after wide code, or none if they are too few."""
    pairs = zip(trace.since_wide, trace.ghz, strict=True)
    readings = [ghz for since, ghz in pairs if start <= since < end]
    return readings if len(readings) >= _FEWEST_READINGS else []
