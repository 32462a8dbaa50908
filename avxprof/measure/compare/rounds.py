"""Runs the variants in turn, and judges each against the plain command."""

import random
import time
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from avxprof.measure.compare.intervals import Change, change_of
from avxprof.measure.compare.runs import Variant

Judgement = Literal["base", "better", "worse", "unclear"]

FEWEST_ROUNDS, MOST_ROUNDS = 10, 60
# Rounds go on until the intervals are narrow enough to show a change of 10%. They never stop for
# a verdict: looking again and again until one appears would make false ones.
_WIDEST_MARGIN = 0.04
_PATIENCE_SECONDS = 120


class Outcome(NamedTuple):
    variant: Variant
    values: Sequence[float]
    change: Change
    verdict: Judgement


def run_rounds(
    variants: Sequence[Variant],
    measure: Callable[[Variant], float],
    rounds: int | None,
    progress: Callable[[int, Sequence[float]], None],
) -> list[list[float]]:
    """Each variant's values. Round 0 is the warm-up, and does not count."""
    progress(0, [measure(variant) for variant in variants])
    values: list[list[float]] = [[] for _ in variants]
    deadline = time.monotonic() + _PATIENCE_SECONDS
    for number in range(1, (rounds or MOST_ROUNDS) + 1):
        # A fixed order would always give one variant the caches, or the heat, of another.
        for index in random.sample(range(len(variants)), len(variants)):
            values[index].append(measure(variants[index]))
        progress(number, [column[-1] for column in values])
        if not rounds and number >= FEWEST_ROUNDS:
            margin = max(((1 + c.high) / (1 + c.change) - 1 for c in _changes(values)), default=0)
            if time.monotonic() > deadline or margin <= _WIDEST_MARGIN:
                break
    return values


def judge(
    variants: Sequence[Variant], values: Sequence[Sequence[float]], *, higher_is_better: bool
) -> list[Outcome]:
    outcomes = [Outcome(variants[0], values[0], Change(0.0, 0.0, 0.0), "base")]
    for variant, column, change in zip(variants[1:], values[1:], _changes(values), strict=True):
        verdict: Judgement = "better" if (change.change > 0) == higher_is_better else "worse"
        is_clear = change.low > 0 or change.high < 0
        outcomes.append(Outcome(variant, column, change, verdict if is_clear else "unclear"))
    return outcomes


def best_of(outcomes: Sequence[Outcome]) -> Outcome | None:
    """A remedy that left its wide code running is not one, whatever its time."""
    better = (o for o in outcomes if o.verdict == "better" and o.variant.removed is not False)
    return max(better, key=lambda outcome: abs(outcome.change.change), default=None)


def _changes(values: Sequence[Sequence[float]]) -> list[Change]:
    plain, *others = values
    return [change_of(column, plain, len(others)) for column in others]
