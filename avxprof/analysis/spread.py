"""The middle and the spread of noisy readings of the frequency."""

import math
import statistics
from collections.abc import Sequence
from typing import NamedTuple

# One step of 100 MHz is 2% even at 5 GHz, so anything under this is not a change of frequency.
_SMALLEST_DROP = 0.015
_STANDARD_ERRORS = 4


class Spread(NamedTuple):
    """Quartiles."""

    low: float
    median: float
    high: float


def quartiles(values: Sequence[float]) -> Spread:
    return Spread(
        *statistics.quantiles([*values] * 2 if len(values) == 1 else values, method="inclusive")
    )


def median_error(spread: Spread, count: int) -> float:
    """For a normal distribution, the median's standard error is 0.93 IQR / sqrt(n)."""
    return 0.93 * (spread.high - spread.low) / math.sqrt(count)


def smallest_real_drop(error: float) -> float:
    """What a drop must exceed to count, given its standard error. Both are shares."""
    return max(_SMALLEST_DROP, _STANDARD_ERRORS * error)
