"""Figure 7 of Gottschlag and Bellosa: a scalar loop with 5% marked, at several loop lengths."""

import math
import os
import statistics
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

from avxkit.host.frequencies import PAPER_PAIR_NS
from avxsched.backends import Backend, max_paying_rate
from avxsched.runtime.marked_loop import pair_ns, rounds_per_second
from avxsched.runtime.settings import Settings

# Type changes a second on each CPU, were marks free. A round of the loop makes two.
RATES = (1_000, 3_000, 10_000, 30_000, 100_000, 300_000)
REPEATS = 3
# The paper ran 26 threads on 24 hardware threads.
_THREADS_PER_CPU = 26 / 24
_CALIBRATION_STEPS = 100_000


@dataclass(frozen=True)
class Point:
    offered_rate: int
    achieved_rate: float
    overheads: tuple[float, ...]
    """For each repeat, the share of the unmarked loop's throughput that was lost."""

    @property
    def overhead(self) -> float:
        return statistics.median(self.overheads)

    @property
    def pair_ns(self) -> float | None:
        """The CPU time lost to a pair, idle time included. None if the loss is within the noise."""
        if min(self.overheads) <= max(self.overheads) - min(self.overheads):
            return None
        return self.overhead / (self.achieved_rate / 2) * 1e9


@dataclass(frozen=True)
class Curve:
    backend: Backend
    lone_pair_ns: float
    points: tuple[Point, ...]


@dataclass(frozen=True)
class Results:
    cpus: int
    threads: int
    adaptive: bool
    curves: tuple[Curve, ...]


def paper_overhead(offered_rate: int) -> float:
    """What the paper's cost of a pair comes to at this rate."""
    added_time = offered_rate / 2 * PAPER_PAIR_NS * 1e-9
    return added_time / (1 + added_time)


def measure(
    backends: Sequence[Backend], *, threads: int | None, seconds: float, adaptive: bool
) -> Results:
    """Spend about `seconds` in all. Each marked run is set against an unmarked one beside it."""
    cpus = len(os.sched_getaffinity(0))
    threads = threads or math.ceil(cpus * _THREADS_PER_CPU)
    busy_cpus = min(cpus, threads)
    run_count = len(RATES) * REPEATS * (len(backends) + 1) + 1
    loop = partial(rounds_per_second, threads=threads, seconds=seconds / run_count)

    prepared = [_prepare(backend, adaptive) for backend in backends]
    steps_per_second = loop(None, steps=_CALIBRATION_STEPS, marked=False) * _CALIBRATION_STEPS
    points: list[list[Point]] = [[] for _ in backends]
    for rate in RATES:
        steps = round(steps_per_second / busy_cpus / (rate / 2))
        trials = [partial(loop, None, marked=False)]
        trials += [partial(loop, settings, marked=True) for settings, _ in prepared]
        repeats = [[trial(steps=steps) for trial in trials] for _ in range(REPEATS)]
        plain, *marked = zip(*repeats, strict=True)
        for curve, readings in zip(points, marked, strict=True):
            overheads = tuple(1 - m / p for m, p in zip(readings, plain, strict=True))
            curve.append(Point(rate, 2 * statistics.median(readings) / busy_cpus, overheads))
    curves = (
        Curve(backend, cost, tuple(curve))
        for backend, (_, cost), curve in zip(backends, prepared, points, strict=True)
    )
    return Results(cpus, threads, adaptive, tuple(curves))


def _prepare(backend: Backend, adaptive: bool) -> tuple[Settings | None, float]:
    """The settings that select a backend, and what a lone thread's pair costs under them."""
    settings = None if backend.name == "none" else Settings(backend.name, backend.avx_cpus)
    cost = pair_ns(settings)
    if settings and adaptive:
        settings = replace(settings, max_rate=max_paying_rate(cost))
    return settings, cost
