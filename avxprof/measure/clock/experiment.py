"""Runs the trials: bursts of each load between scalar work, and wake-ups from idle.

Times are in microseconds.
"""

import os
import time
from array import array
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import NamedTuple

from avxkit.console.errors import AvxkitError
from avxprof import native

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
