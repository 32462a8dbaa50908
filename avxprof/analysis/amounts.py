"""Sums of samples."""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import TypeVar

Key = TypeVar("Key", bound=Hashable)


@dataclass(frozen=True, slots=True)
class Amount:
    samples: int = 0
    weight: int = 0

    def __add__(self, other: "Amount") -> "Amount":
        return Amount(self.samples + other.samples, self.weight + other.weight)

    def share_of(self, whole: "Amount") -> float:
        """By weight."""
        return self.weight / whole.weight if whole.weight else 0.0


NOTHING = Amount()


def total(amounts: Iterable[Amount]) -> Amount:
    return sum(amounts, NOTHING)


def tally(keys: Iterable[Key], weights: Iterable[int]) -> dict[Key, Amount]:
    """Sum samples by key, in one pass over two parallel columns."""
    sums: dict[Key, list[int]] = {}
    for key, weight in zip(keys, weights, strict=True):
        if (entry := sums.get(key)) is None:
            sums[key] = [1, weight]
        else:
            entry[0] += 1
            entry[1] += weight
    return {key: Amount(*entry) for key, entry in sums.items()}


def regroup(amounts: Iterable[tuple[Key, Amount]]) -> dict[Key, Amount]:
    """Sum amounts by key, heaviest first."""
    sums: dict[Key, Amount] = {}
    for key, amount in amounts:
        sums[key] = sums.get(key, NOTHING) + amount
    return dict(sorted(sums.items(), key=lambda item: -item[1].weight))
