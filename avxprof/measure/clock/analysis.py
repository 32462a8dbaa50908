"""From trials to figures, each with its quartiles. Times are in microseconds."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import chain

from avxkit.console.errors import AvxkitError
from avxkit.host.frequencies import RECOVERY_SECONDS, Frequencies
from avxkit.host.slowdown import Slowdown
from avxprof.analysis.live_clock import Quartiles, quartiles, smallest_real_drop
from avxprof.measure.clock import experiment
from avxprof.measure.clock.experiment import BURST_END, BURST_START, CONTROL, WAKE_END, Trace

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

    end = experiment.TRIAL_END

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
    limit = _THROTTLED * experiment.middle_mean(list(map(trace.step, trace.period(*_SETTLED))))
    return trace.slow_for(BURST_START, _SETTLED[0], lambda index: trace.step(index) > limit)


def _below(trace: Trace, ghz: float, start: float, end: float) -> float | None:
    return trace.slow_for(start, end, lambda index: trace.ghz[index] < ghz)
