"""From trials to figures, each with its spread. Times are in microseconds."""

import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import NamedTuple

from avxkit.console.errors import AvxkitError
from avxkit.host.frequencies import RECOVERY_SECONDS, Frequencies
from avxkit.host.slowdown import Slowdown
from avxprof.analysis.spread import Spread, median_error, quartiles, smallest_real_drop
from avxprof.measure.clock.experiment import (
    BURST_END,
    BURST_START,
    CONTROL,
    TRIAL_END,
    WAKE_END,
    Trials,
)
from avxprof.measure.clock.trace import Trace

_FEWEST_TRIALS = 6
_STEP_GHZ = 0.1
# Throttling slows work by about four times; a neighbor on the same core, by far less.
_THROTTLED = 1.5
# The first step of a burst also pays for cold code and for waking the vector units.
_SHORTEST_THROTTLE = 5
_FULL_SPEED = 0.95
_JUST_WOKEN = 500
_SETTLED = (BURST_START + BURST_END) / 2

# What each license is measured by, on a Skylake-SP.
_LOADS_BY_LICENSE = (("heavy ymm", "light zmm"), ("heavy zmm",))

_POINTS = 500
# With more noise than this, "no measurable drop" could hide one that matters.
_MOST_NOISE_TO_KEEP = 0.05
# More than turbo gives a core for waking on an idle socket.
_HELD_DOWN = 1.15


@dataclass(frozen=True)
class BurstResult:
    """A figure is None if it is inside the noise."""

    trials: int
    ghz: Spread
    noise: float
    """The smallest drop that would have counted."""
    drop: Spread | None
    """As a fraction of the frequency just before each burst."""
    throttle: Spread | None
    recovery: Spread | None


@dataclass(frozen=True)
class WakeResult:
    trials: int
    ghz: Spread
    """Just after waking."""
    starts_slow: bool
    latency: Spread | None
    """Until the core is within 5% of full speed."""


@dataclass(frozen=True)
class ClockResult:
    bursts: Mapping[str, BurstResult]
    wake: WakeResult
    license_ghz: tuple[float, ...]
    """L0, L1 and L2. They never rise, as --ghz requires."""
    faster_ghz: float | None
    """What the core reached in a few trials, if it was held far below that in the others."""


class _Levels(NamedTuple):
    """A trial's frequency at full speed, and in the period that may be slower."""

    trace: Trace
    full: float
    slow: float

    @property
    def drop(self) -> float:
        return 1 - self.slow / self.full


def analyze(trials: Trials) -> ClockResult:
    levels = {
        load: _levels(traces, full=(0, BURST_START), slow=(_SETTLED, BURST_END))
        for load, traces in trials.bursts.items()
    }
    # Whatever the control shows comes from the method, so a real drop must exceed it.
    bias = abs(statistics.median(trial.drop for trial in levels[CONTROL]))
    bursts = {load: _burst(each, 0 if load == CONTROL else bias) for load, each in levels.items()}
    faster = _faster_ghz(trials, bursts[CONTROL].ghz.median)
    return ClockResult(bursts, _wake(trials.wakes), _license_ghz(bursts), faster)


def _faster_ghz(trials: Trials, usual: float) -> float | None:
    traces = chain(trials.wakes, *trials.bursts.values())
    levels = sorted(filter(None, (trace.level(0, _JUST_WOKEN) for trace in traces)))
    fastest = levels[-_FEWEST_TRIALS // 2 :][0] if levels else 0
    return fastest if fastest > usual * _HELD_DOWN else None


def slowdown_in(result: ClockResult) -> Slowdown | None:
    """What other commands may rely on, or None if the run was too disturbed for that."""
    groups = (
        [result.bursts[load] for load in loads if load in result.bursts]
        for loads in _LOADS_BY_LICENSE
    )
    steady = (group for group in groups if not any(burst.drop for burst in group))
    noise = max((burst.noise for group in steady for burst in group), default=0)
    dropped = [burst for burst in result.bursts.values() if burst.drop]
    is_held_down = result.faster_ghz and not dropped
    if result.bursts[CONTROL].drop or noise > _MOST_NOISE_TO_KEEP or is_held_down:
        return None
    # A neighbor's wide code can make a recovery look longer, but never shorter.
    recovery_us = min((burst.recovery.median for burst in dropped if burst.recovery), default=0)
    recovery = recovery_us / 1e6 if recovery_us >= 1 else RECOVERY_SECONDS
    return Slowdown("measured", Frequencies(*result.license_ghz), recovery, noise)


def spread(values: Iterable[float | None]) -> Spread | None:
    """None if too few trials gave a value."""
    known = [value for value in values if value is not None]
    return quartiles(known) if len(known) >= _FEWEST_TRIALS // 2 else None


def _levels(
    traces: Iterable[Trace], full: tuple[float, float], slow: tuple[float, float]
) -> list[_Levels]:
    pairs = ((trace, trace.level(*full), trace.level(*slow)) for trace in traces)
    levels = [_Levels(trace, high, low) for trace, high, low in pairs if high and low]
    if len(levels) < _FEWEST_TRIALS:
        raise AvxkitError(
            "too few readings: other work interrupted almost every trial, or the CPU is emulated. "
            "Choose an idle CPU with --cpu, or try when the machine is quieter."
        )
    return levels


def _noise(drops: Spread, trials: int) -> float:
    return smallest_real_drop(median_error(drops, trials))


def _burst(trials: Sequence[_Levels], bias: float) -> BurstResult:
    drops = quartiles([trial.drop for trial in trials])
    # The second term asks that three trials in four show a drop.
    noise = max(_noise(drops, len(trials)) + bias, drops.median - drops.low)
    dropped = drops.median > noise
    throttle = spread(_throttle(trial.trace) for trial in trials)
    return BurstResult(
        trials=len(trials),
        ghz=quartiles([trial.slow for trial in trials]),
        noise=noise,
        drop=drops if dropped else None,
        throttle=throttle if throttle and throttle.low >= _SHORTEST_THROTTLE else None,
        recovery=spread(map(_recovery, trials)) if dropped else None,
    )


def _throttle(trace: Trace) -> float | None:
    """Goes by whole steps, since a core may throttle only while wide instructions are in flight."""
    limit = _THROTTLED * trace.usual_step(_SETTLED, BURST_END)
    return trace.slow_for(BURST_START, _SETTLED, lambda index: trace.step(index) > limit)


def _recovery(trial: _Levels) -> float | None:
    """A core may climb back in steps, and has recovered only with the last."""
    trace, limit = trial.trace, trial.full - min(_STEP_GHZ, trial.full - trial.slow) / 2
    return trace.slow_for(BURST_END, TRIAL_END, lambda index: trace.ghz[index] < limit)


def _wake(traces: Sequence[Trace]) -> WakeResult:
    trials = _levels(traces, full=(WAKE_END * 0.75, WAKE_END), slow=(0, _JUST_WOKEN))
    drops = quartiles([trial.drop for trial in trials])
    starts_slow = drops.median > max(1 - _FULL_SPEED, _noise(drops, len(trials)))
    return WakeResult(
        trials=len(trials),
        ghz=quartiles([trial.slow for trial in trials]),
        starts_slow=starts_slow,
        latency=spread(map(_wake_latency, trials)) if starts_slow else None,
    )


def _wake_latency(trial: _Levels) -> float | None:
    trace, limit = trial.trace, _FULL_SPEED * trial.full
    return trace.slow_for(0, WAKE_END, lambda index: trace.ghz[index] < limit)


def _license_ghz(bursts: Mapping[str, BurstResult]) -> tuple[float, ...]:
    drops = {load: result.drop.median for load, result in bursts.items() if result.drop}
    frequencies = [bursts[CONTROL].ghz.median]
    for loads in _LOADS_BY_LICENSE:
        lowest = frequencies[0] * (1 - max(drops.get(load, 0.0) for load in loads))
        frequencies.append(min(lowest, frequencies[-1]))
    return tuple(round(ghz, 2) for ghz in frequencies)


Curve = Mapping[float, Spread]
"""By microseconds into the trial."""


@dataclass(frozen=True)
class Curves:
    bursts: Mapping[str, Curve]
    wake: Curve


def curves_of(trials: Trials) -> Curves:
    bursts = {load: _curve(traces, TRIAL_END) for load, traces in trials.bursts.items()}
    return Curves(bursts, _curve(trials.wakes, WAKE_END))


def _curve(traces: Sequence[Trace], end: float) -> Curve:
    width = end / _POINTS
    return {
        start + width / 2: ghz
        for start in (point * width for point in range(_POINTS))
        if (ghz := spread(trace.level(start, start + width, fewest=1) for trace in traces))
    }
