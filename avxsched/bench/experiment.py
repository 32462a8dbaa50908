"""Figure 7 of Gottschlag and Bellosa: a scalar loop with 5% marked, at several loop lengths.

The fields of the results are the keys of the JSON, which docs/avxsched.md describes.
"""

import math
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from avxkit.host.frequencies import PAPER_PAIR_NS
from avxsched.backends import max_paying_rate
from avxsched.runtime.settings import Settings, pair_ns, time_loop

# Type changes a second on each CPU, were marks free. A round of the loop makes two.
RATES = (1_000, 3_000, 10_000, 30_000, 100_000, 300_000)
NO_RUNTIME = Settings("none")
_REPEATS = 3
# The paper ran 26 threads on 24 hardware threads.
_THREADS_PER_CPU = 26 / 24
_CALIBRATION_STEPS = 100_000


@dataclass(frozen=True)
class Point:
    offered_rate: int
    achieved_rate: float
    overhead: float
    overheads: list[float]
    pair_ns: float | None
    paper_overhead: float


@dataclass(frozen=True)
class Curve:
    name: str
    avx_cpus: list[int]
    lone_pair_ns: float
    points: list[Point]


@dataclass(frozen=True)
class Results:
    schema: int
    cpus: int
    threads: int
    adaptive: bool
    backends: list[Curve]


def measure(
    backends: Sequence[Settings], *, threads: int | None, seconds: float, adaptive: bool
) -> Results:
    """Spend about `seconds` in all. Each marked run is set against an unmarked one beside it."""
    cpus = len(os.sched_getaffinity(0))
    threads = threads or math.ceil(cpus * _THREADS_PER_CPU)
    busy_cpus = min(cpus, threads)
    run_count = len(RATES) * _REPEATS * (len(backends) + 1) + 1
    milliseconds = max(1, round(1000 * seconds / run_count))

    def throughput(settings: Settings, steps: int, variant: str) -> float:
        return time_loop(settings, "throughput", threads, steps, milliseconds, variant) / busy_cpus

    curves = [Curve(each.backend, sorted(each.avx_cpus), pair_ns(each), []) for each in backends]
    if adaptive:
        limits = (max_paying_rate(curve.lone_pair_ns) for curve in curves)
        backends = [each._replace(max_rate=next(limits)) for each in backends]
    trials = [(NO_RUNTIME, "plain"), *((each, "marked") for each in backends)]
    steps_per_second = throughput(NO_RUNTIME, _CALIBRATION_STEPS, "plain") * _CALIBRATION_STEPS
    for rate in RATES:
        steps = round(steps_per_second / (rate / 2))
        repeats = [
            [throughput(s, steps, variant) for s, variant in trials] for _ in range(_REPEATS)
        ]
        plain, *marked = zip(*repeats, strict=True)
        for curve, readings in zip(curves, marked, strict=True):
            curve.points.append(_point(rate, plain, readings))
    return Results(1, cpus, threads, adaptive, curves)


def _point(rate: int, plain: Sequence[float], marked: Sequence[float]) -> Point:
    """From each run's rounds a second on one CPU."""
    overheads = [1 - slowed / free for slowed, free in zip(marked, plain, strict=True)]
    overhead, pairs = statistics.median(overheads), statistics.median(marked)
    is_above_noise = min(overheads) > max(overheads) - min(overheads)
    lost_ns = overhead / pairs * 1e9 if is_above_noise else None
    added_in_paper = rate / 2 * PAPER_PAIR_NS * 1e-9
    paper_overhead = added_in_paper / (1 + added_in_paper)
    return Point(rate, 2 * pairs, overhead, overheads, lost_ns, paper_overhead)
