"""Sums of samples, and shares with their ranges."""

import math
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import cached_property
from typing import NamedTuple

from avxkit.console.units import percent
from avxprof.profile.columns import Key, grouped
from avxprof.profile.model import Profile, Samples, Stack


class Amount(NamedTuple):
    samples: int = 0
    weight: int = 0

    def share_of(self, whole: "Amount") -> float:
        """By weight."""
        return self.weight / whole.weight if whole.weight else 0.0


class Sums(dict[Key, Amount]):
    """Amounts by key, from the heaviest down."""

    @cached_property
    def whole(self) -> Amount:
        return total(self.values())

    def amount(self, *keys: Key) -> Amount:
        return total(self[key] for key in keys if key in self)

    def share(self, *keys: Key) -> float:
        return self.amount(*keys).share_of(self.whole)


class Estimate(NamedTuple):
    """A share and its range, which a profile from before there were trials lacks."""

    figure: float
    low: float | None = None
    high: float | None = None

    @property
    def span(self) -> str:
        """The range, rounded outwards, as it is printed after the figure."""
        if self.low is None or self.high is None:
            return ""
        return f" ({math.floor(self.low * 100)} to {min(math.ceil(self.high * 100), 100)}%)"

    def __str__(self) -> str:
        return percent(self.figure) + self.span


Weighed = list[tuple[Stack, Amount]]


def total(amounts: Iterable[Amount]) -> Amount:
    return Amount(*map(sum, zip(*amounts, strict=True)))


def tally(keys: Iterable[Key], weights: Iterable[int]) -> dict[Key, Amount]:
    """Sum samples by key, from two parallel columns."""
    # A list would take five times the memory.
    groups: dict[Key, array[int]] = defaultdict(lambda: array("Q"))
    for key, weight in zip(keys, weights, strict=True):
        groups[key].append(weight)
    return {key: Amount(len(group), sum(group)) for key, group in groups.items()}


def regroup(amounts: Iterable[tuple[Key, Amount]]) -> Sums[Key]:
    sums = ((key, total(group)) for key, group in grouped(amounts).items())
    return Sums(sorted(sums, key=lambda item: -item[1].weight))


def weighed(profile: Profile, samples: Samples) -> Weighed:
    return [(profile.stacks[i], a) for i, a in tally(samples.stacks, samples.weights).items()]


def time_by(profile: Profile, key: Callable[[Stack], Key]) -> Sums[Key]:
    """The timer's samples, by what `key` says of their stacks."""
    return regroup((key(stack), a) for stack, a in weighed(profile, profile.events["time"]))


def effective_count(samples: Samples) -> float:
    """Samples of unequal weight tell as much as this smaller number of equal ones, by Kish."""
    squares = sum(weight * weight for weight in samples.weights)
    return sum(samples.weights) ** 2 / squares if squares else len(samples.weights)
