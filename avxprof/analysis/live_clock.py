"""What `record --clock` read: the frequency just after wide code, and otherwise."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from avxprof.analysis.spread import Spread, median_error, quartiles, smallest_real_drop
from avxprof.profile.model import ClockTrace

_FEWEST_READINGS = 20
# The longest recovery time that has been published.
_SURELY_RECOVERED_NS = 2_000_000
_PROBABLY_RECOVERED = 1.5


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
    )


def _between(trace: ClockTrace, start: float, end: float) -> Sequence[float]:
    """The readings taken so many nanoseconds after wide code, or none if they are too few."""
    pairs = zip(trace.since_wide, trace.ghz, strict=True)
    readings = [ghz for since, ghz in pairs if start <= since < end]
    return readings if len(readings) >= _FEWEST_READINGS else []
