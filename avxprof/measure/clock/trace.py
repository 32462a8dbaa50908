"""One run of frequency readings, and the levels and steps in it. Times are in microseconds."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import dataclass

# A longer silence means that another task ran. Halts for a frequency change are far shorter.
_GAP = 100
# An interruption this few readings from a step hides when the step came.
_GAP_MARGIN = 10
_FEWEST_READINGS = 50


@dataclass(frozen=True)
class Trace:
    times: Sequence[float]
    ghz: Sequence[float]

    def level(self, start: float, end: float, fewest: int = _FEWEST_READINGS) -> float | None:
        """The frequency over a period, or None if the probe hardly ran in it."""
        readings = self.ghz[self._index(start) : self._index(end)]
        return _middle_mean(readings) if len(readings) >= fewest else None

    def step(self, index: int) -> float:
        """The time for one run of the load and the reading after it."""
        return self.times[index] - (self.times[index - 1] if index else 0)

    def usual_step(self, start: float, end: float) -> float:
        """Over a period that has a level."""
        return _middle_mean([self.step(i) for i in range(self._index(start), self._index(end))])

    def slow_for(self, start: float, end: float, is_slow: Callable[[int], bool]) -> float | None:
        """How long after `start` the readings stay slow, or None if an interruption hides it.

        Noise makes single readings wrong, so this finds the moment that best divides the period
        into a slow part and a normal one: where slow time leads normal time by the most.
        """
        first, last = self._index(start), self._index(end)
        lead, best_lead, first_normal = 0.0, 0.0, first
        for index in range(first, last):
            if (step := self.step(index)) < _GAP:
                lead += step if is_slow(index) else -step
                if lead > best_lead:
                    best_lead, first_normal = lead, index + 1
        if self._interrupted_near(first) or self._interrupted_near(first_normal):
            return None
        return self.times[first_normal - 1] - start if first_normal > first else 0.0

    def _interrupted_near(self, index: int) -> bool:
        near = range(max(0, index - _GAP_MARGIN), min(len(self.times), index + _GAP_MARGIN))
        return any(self.step(i) >= _GAP for i in near)

    def _index(self, time: float) -> int:
        return bisect_left(self.times, time)


def _middle_mean(values: Sequence[float]) -> float:
    """The mean of the middle half: deaf to interrupts, yet finer than the clock's tick."""
    quarter = len(values) // 4
    middle = sorted(values)[quarter : len(values) - quarter]
    return sum(middle) / len(middle)
