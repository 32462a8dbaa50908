"""Sums of samples."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import NamedTuple, TypeVar

from avxprof.profile.model import Profile, Samples, Stack

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")


class Amount(NamedTuple):
    samples: int = 0
    weight: int = 0

    def __add__(self, other: "Amount") -> "Amount":  # type: ignore[override]
        return Amount(self.samples + other.samples, self.weight + other.weight)

    def share_of(self, whole: "Amount") -> float:
        """By weight."""
        return self.weight / whole.weight if whole.weight else 0.0


NOTHING = Amount()
Weighed = list[tuple[Stack, Amount]]


def total(amounts: Iterable[Amount]) -> Amount:
    return Amount(*map(sum, zip(*amounts, strict=True)))


def grouped(pairs: Iterable[tuple[Key, Value]]) -> dict[Key, list[Value]]:
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return dict(groups)


def tally(keys: Iterable[Key], weights: Iterable[int]) -> dict[Key, Amount]:
    """Sum samples by key, from two parallel columns."""
    groups = grouped(zip(keys, weights, strict=True))
    return {key: Amount(len(group), sum(group)) for key, group in groups.items()}


def regroup(amounts: Iterable[tuple[Key, Amount]]) -> dict[Key, Amount]:
    """Sum amounts by key, heaviest first."""
    sums = ((key, total(group)) for key, group in grouped(amounts).items())
    return dict(sorted(sums, key=lambda item: -item[1].weight))


def weighed(profile: Profile, samples: Samples) -> Weighed:
    return [(profile.stacks[i], a) for i, a in tally(samples.stacks, samples.weights).items()]
