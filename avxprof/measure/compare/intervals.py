"""A variant's change against the plain command, from rounds in which both ran.

Each round gives one ratio, so drift cancels. The estimate is Tukey and McLaughlin's trimmed mean of
their logarithms, so that one disturbed run neither makes a change nor hides one.
"""

import math
import statistics
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

CONFIDENCE = 0.99
"""That all intervals of one comparison hold together."""
_TRIMMED_SHARE = 0.125
_BISECTION_STEPS = 50


class Change(NamedTuple):
    """As shares of the plain command's value."""

    change: float
    low: float
    high: float


def change_of(values: Sequence[float], plain: Sequence[float], variants: int = 1) -> Change:
    """Takes two rounds or more. `variants` is how many are compared with the plain command."""
    ratios = sorted(math.log(value / base) for value, base in zip(values, plain, strict=True))
    count = len(ratios)
    cut = int(count * _TRIMMED_SHARE)
    kept = ratios[cut : count - cut]
    winsorized = [kept[0]] * cut + kept + [kept[-1]] * cut
    deviation = math.dist(winsorized, [statistics.fmean(winsorized)] * count)
    error = deviation / math.sqrt(len(kept) * (len(kept) - 1))
    margin = error * t_quantile(1 - (1 - CONFIDENCE) / variants, len(kept) - 1)
    middle = statistics.fmean(kept)
    # Two rounds can give an interval too wide for a float.
    return Change(*(math.expm1(min(x, 20)) for x in (middle, middle - margin, middle + margin)))


@cache
def t_quantile(confidence: float, freedom: int) -> float:
    """Student's t lies within plus or minus this with that probability."""
    low, high = 0.0, math.pi / 2
    for _ in range(_BISECTION_STEPS):
        angle = (low + high) / 2
        low, high = (angle, high) if _within(angle, freedom) < confidence else (low, angle)
    return math.sqrt(freedom) * math.tan(low)


def _within(angle: float, freedom: int) -> float:
    """With t = sqrt(freedom) tan(angle), the density is in proportion to a power of the cosine."""
    odd = freedom % 2
    series, term = 0.0, math.cos(angle) ** odd
    for power in range(odd, freedom - 1, 2):
        series += term
        term *= math.cos(angle) ** 2 * (power + 1) / (power + 2)
    return (angle + math.sin(angle) * series) * 2 / math.pi if odd else math.sin(angle) * series
