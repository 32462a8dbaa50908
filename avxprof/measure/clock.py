"""Measures what wide code does to the frequency of this machine, with no counters.

The trials are bursts of each load between scalar work, and wake-ups from idle. Each figure comes
with its quartiles. Times are in microseconds.
"""

import os
import time
from array import array
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import chain
from typing import NamedTuple

from avxkit.console.errors import AvxkitError
from avxkit.host.frequencies import RECOVERY_SECONDS, Frequencies
from avxkit.host.slowdown import Slowdown
from avxprof import native
from avxprof.analysis.live_clock import Quartiles, quartiles, smallest_real_drop

CONTROL = "scalar"
# Published throttle phases last up to 0.5 ms, and recovery 2 ms.
BURST_START, BURST_END, TRIAL_END = 1_000, 4_000, 10_000
# Gouicem et al. saw a core take 98 ms to slow down when idle, and 29 ms to speed up again.
_IDLE_SECONDS, WAKE_END = 0.12, 60_000
_WARM_UP, _SETTLING = 100_000, 3_000
_BURST_SECONDS, _WAKE_SECONDS = 2.0, 2.2
# A longer silence means that another task ran. Halts for a frequency change are far shorter.
_GAP = 100
# An interruption this few readings from a step hides when the step came.
_GAP_MARGIN = 10
_FEWEST_READINGS = 50
_FEWEST_TRIALS = 6
_STEP_GHZ = 0.1
# Throttling slows work by about four times; a neighbor on the same core, by far less.
_THROTTLED = 1.5
# The first step of a burst also pays for cold code and for waking the vector units.
_SHORTEST_THROTTLE = 5
_FULL_SPEED = 0.95
_JUST_WOKEN = 0, 500
_SETTLED = (BURST_START + BURST_END) / 2, BURST_END
# What each license is measured by, on a Skylake-SP.
_LOADS_BY_LICENSE = (("heavy ymm", "light zmm"), ("heavy zmm",))
_POINTS = 500
# With more noise than this, "no measurable drop" could hide one that matters.
_MOST_NOISE_TO_KEEP = 0.05
# More than turbo gives a core for waking on an idle socket.
_HELD_DOWN = 1.15

Period = tuple[float, float]


class Trace(NamedTuple):
    """One trial's readings of the frequency."""

    times: Sequence[float]
    ghz: Sequence[float]

    def level(self, start: float, end: float, fewest: int = _FEWEST_READINGS) -> float | None:
        """The frequency over a period, or None if the probe hardly ran in it."""
        period = self.period(start, end)
        return middle_mean(self.ghz[period.start : period.stop]) if len(period) >= fewest else None

    def period(self, start: float, end: float) -> range:
        """The indexes of its readings."""
        return range(bisect_left(self.times, start), bisect_left(self.times, end))

    def step(self, index: int) -> float:
        """The time for one run of the load and the reading after it."""
        return self.times[index] - (self.times[index - 1] if index else 0)

    def slow_for(self, start: float, end: float, is_slow: Callable[[int], bool]) -> float | None:
        """How long after `start` the readings stay slow, or None if an interruption hides it.

        Noise makes single readings wrong, so this finds the moment that best divides the period
        into a slow part and a normal one: where slow time leads normal time by the most.
        """
        period = self.period(start, end)
        lead, best_lead, first_normal = 0.0, 0.0, period.start
        for index in period:
            if (step := self.step(index)) < _GAP:
                lead += step if is_slow(index) else -step
                if lead > best_lead:
                    best_lead, first_normal = lead, index + 1
        for edge in period.start, first_normal:
            near = range(max(0, edge - _GAP_MARGIN), min(len(self.times), edge + _GAP_MARGIN))
            if any(self.step(index) >= _GAP for index in near):
                return None
        return self.times[first_normal - 1] - start if best_lead else 0.0


def middle_mean(values: Sequence[float]) -> float:
    """The mean of the middle half: deaf to interrupts, yet finer than the clock's tick."""
    quarter = len(values) // 4
    middle = sorted(values)[quarter : len(values) - quarter]
    return sum(middle) / len(middle)


def run_trials(cpu: int) -> tuple[dict[str, list[Trace]], list[Trace]]:
    """The bursts of each load that this CPU has, and the wake-ups. The thread stays on `cpu`."""
    if not hasattr(native, "ClockProbe"):
        raise AvxkitError("the clock probe runs on x86-64 only. Run it on the server in question.")
    if cpu not in (allowed := sorted(os.sched_getaffinity(0))):
        choices = ", ".join(map(str, allowed))
        raise AvxkitError(f"this process may not run on CPU {cpu}. Choose one of {choices}.")
    os.sched_setaffinity(0, {cpu})
    probe = native.ClockProbe()

    def follow(*phases: tuple[str, int]) -> Trace:
        return Trace(*(array("d", column) for column in probe.follow(list(phases))))

    wakes, deadline = [], time.monotonic() + _WAKE_SECONDS
    while time.monotonic() < deadline:
        time.sleep(_IDLE_SECONDS)
        wakes.append(follow((CONTROL, WAKE_END)))
    probe.follow([(CONTROL, _WARM_UP)])
    bursts: dict[str, list[Trace]] = {load: [] for load in probe.loads()}
    before, after = (CONTROL, BURST_START), (CONTROL, TRIAL_END - BURST_END)
    deadline = time.monotonic() + _BURST_SECONDS
    # The loads take turns, so that drift in temperature or in the neighbors hits all alike.
    while time.monotonic() < deadline:
        for load, traces in bursts.items():
            traces.append(trace := follow(before, (load, BURST_END - BURST_START), after))
            # A trial that was preempted in its burst ends with it, and leaves the core slow.
            if trace.level(TRIAL_END - _SETTLING, TRIAL_END - _SETTLING / 2) is None:
                probe.follow([(CONTROL, _SETTLING)])
    return bursts, wakes


class Series:
    """Trials of one kind. Each has a period at full speed, and one that may be slower."""

    end: int

    def __init__(self, traces: Sequence[Trace], full: Period, slow: Period) -> None:
        levels = ((trace, trace.level(*full), trace.level(*slow)) for trace in traces)
        self._traces, self._levels = traces, [(t, a, b) for t, a, b in levels if a and b]
        self.trials = len(self._levels)
        if self.trials < _FEWEST_TRIALS:
            raise AvxkitError(
                "too few readings: other work interrupted almost every trial, or the CPU is "
                "emulated. Choose an idle CPU with --cpu, or try when the machine is quieter."
            )
        self.ghz = quartiles([low for _, _, low in self._levels])
        """In the period that may be slower."""
        self.drops = quartiles([1 - low / high for _, high, low in self._levels])
        self.noise = smallest_real_drop(self.drops.median_error(self.trials))
        """The smallest drop that would have counted."""

    def curve(self) -> dict[float, Quartiles]:
        """The frequency, by the time into the trial."""
        width = self.end / _POINTS
        return {
            start + width / 2: ghz
            for start in (point * width for point in range(_POINTS))
            if (ghz := _known(t.level(start, start + width, fewest=1) for t in self._traces))
        }


class Burst(Series):
    """A figure is None if it is inside the noise."""

    end = TRIAL_END

    def __init__(self, traces: Sequence[Trace], bias: float = 0) -> None:
        super().__init__(traces, full=(0, BURST_START), slow=_SETTLED)
        # The second term asks that three trials in four show a drop.
        self.noise = max(self.noise + bias, self.drops.median - self.drops.low)
        self.drop = self.drops if self.drops.median > self.noise else None
        throttle = _known(_throttle(trace) for trace, _, _ in self._levels)
        self.throttle = throttle if throttle and throttle.low >= _SHORTEST_THROTTLE else None
        # A core may climb back in steps, and has recovered only with the last.
        limits = ((t, full - min(_STEP_GHZ, full - slow) / 2) for t, full, slow in self._levels)
        self.recovery = self.drop and _known(_below(*each, BURST_END, self.end) for each in limits)


class Wake(Series):
    end = WAKE_END

    def __init__(self, traces: Sequence[Trace]) -> None:
        super().__init__(traces, full=(WAKE_END * 0.75, WAKE_END), slow=_JUST_WOKEN)
        self.starts_slow = self.drops.median > max(1 - _FULL_SPEED, self.noise)
        delays = (_below(t, _FULL_SPEED * full, 0, WAKE_END) for t, full, _ in self._levels)
        self.latency = _known(delays) if self.starts_slow else None


class ClockResult:
    def __init__(self, bursts: Mapping[str, Sequence[Trace]], wakes: Sequence[Trace]) -> None:
        self.control = Burst(bursts[CONTROL])
        # Whatever the control shows comes from the method, so a real drop must exceed it.
        bias, usual = abs(self.control.drops.median), self.control.ghz.median
        self.wide = {load: Burst(some, bias) for load, some in bursts.items() if load != CONTROL}
        self.bursts, self.wake = {CONTROL: self.control, **self.wide}, Wake(wakes)
        self.drops = {load: burst.drop.median for load, burst in self.wide.items() if burst.drop}
        starts = sorted(t.level(*_JUST_WOKEN) or 0 for t in chain(wakes, *bursts.values()))
        fastest = starts[-_FEWEST_TRIALS // 2]
        self.held_below = fastest if fastest > usual * _HELD_DOWN and not self.drops else None
        """What the core reached in a few trials, if it was held far below that in the others."""
        first, second = (max(self.drops.get(n, 0) for n in loads) for loads in _LOADS_BY_LICENSE)
        # They never rise, as --ghz requires.
        ghz = (round(usual * (1 - drop), 2) for drop in (0, first, max(first, second)))
        self.license_ghz = Frequencies(*ghz)

    @property
    def slowdown(self) -> Slowdown | None:
        """What other commands may rely on, or None if the run was too disturbed for that."""
        steady = chain(*filter(self.drops.keys().isdisjoint, _LOADS_BY_LICENSE))
        noise = max((self.wide[load].noise for load in steady if load in self.wide), default=0)
        if self.control.drop or noise > _MOST_NOISE_TO_KEEP or self.held_below:
            return None
        # A neighbor's wide code can make a recovery look longer, but never shorter.
        shortest = min((b.recovery.median for b in self.wide.values() if b.recovery), default=0)
        recovery = shortest / 1e6 if shortest >= 1 else RECOVERY_SECONDS
        return Slowdown("measured", self.license_ghz, recovery, noise)


def _known(values: Iterable[float | None]) -> Quartiles | None:
    """None if too few trials gave a value."""
    known = [value for value in values if value is not None]
    return quartiles(known) if len(known) >= _FEWEST_TRIALS // 2 else None


def _throttle(trace: Trace) -> float | None:
    """Goes by whole steps, since a core may throttle only while wide instructions are in flight."""
    limit = _THROTTLED * middle_mean(list(map(trace.step, trace.period(*_SETTLED))))
    return trace.slow_for(BURST_START, _SETTLED[0], lambda index: trace.step(index) > limit)


def _below(trace: Trace, ghz: float, start: float, end: float) -> float | None:
    return trace.slow_for(start, end, lambda index: trace.ghz[index] < ghz)
