"""From trials to each function's bursts in a second of CPU time.

With R bursts a second, a trial is first hit within a short time T with the chance R * T. Calls that
follow each other at once, like the rounds of a loop, pass for one burst. They give themselves away
by the many trials that begin among them, and the rate is then only a lower bound.
"""

import math
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Sequence
from itertools import accumulate
from typing import NamedTuple

from avxprof.analysis.exposure import STANDARD_ERRORS, gaps, is_near_sleep, lasting
from avxprof.profile.model import Function, Trial, Trials

# A hit this early means that the trial began in wide code, or just before it.
_AT_ONCE_NS = 30_000
# Only the earliest hits are counted, since bursts that lie closer than that time pass for one.
_HITS_WANTED, _FEWEST_HITS = 100, 30
_MOST_TRIALS_HIT = 0.5
_MOST_ERROR = 1.5
# A rate is too low by the share of the time in which its place was not watched.
_MOST_UNWATCHED = 0.15


class Rate(NamedTuple):
    """Bursts in a second of CPU time."""

    figure: float
    at_least: float | None
    """Set if the figure may be off by over a factor of 1.5."""


class _Turn(NamedTuple):
    """One hit of one place."""

    trial: Trial
    scale: float
    """The place had a breakpoint in one trial out of so many."""
    when: float


def burst_rates(trials: Trials) -> dict[Function, Rate]:
    horizon = min(trial.planned for trial in trials.rows if not trial.is_sweep)
    usable = list(lasting(trials.rows, horizon))
    turns: dict[int, list[_Turn]] = defaultdict(list)
    doubtful = _found_late(trials, horizon)
    for trial in usable:
        drawn = len(trial.places) - trial.anchors
        for slot, (place, when) in enumerate(zip(trial.places, trial.hits, strict=True)):
            is_used_up = when is not None and not trial.licenses[slot]
            # A breakpoint that other code used up, or that slowed a loop, hides bursts.
            if is_used_up or trials.places[place].slowing > _MOST_ERROR:
                doubtful.add(place)
            if when is not None and not is_used_up and when <= trial.length:
                scale = 1 if slot < trial.anchors else trial.drawn_from / drawn
                turns[place].append(_Turn(trial, scale, when))
    cpu_time = sum(trial.weight for trial in usable) or 1
    near_sleep = sum(t.weight for t in usable if is_near_sleep(t, horizon)) / cpu_time
    after_waking = sum(min(t.length, horizon) for t in usable if t.began_asleep) or 1
    by_function = defaultdict(list)
    for number, (function, *_) in enumerate(trials.places):
        if function:
            rate = _rate(turns[number], horizon, cpu_time, near_sleep / after_waking)
            by_function[function].append(_unsure(rate) if number in doubtful else rate)
    return {function: _of_function(rates) for function, rates in by_function.items()}


def _found_late(trials: Trials, horizon: int) -> set[int]:
    """The places that may have run for much of the recording with no trial to watch them."""
    times = [trial.time for trial in trials.rows]
    used = [0, *accumulate(trial.weight for trial in trials.rows)]
    unwatched: dict[int, int] = defaultdict(int)
    for place, start, end, _, _ in gaps(trials, horizon):
        unwatched[place] += used[bisect_left(times, end)] - used[bisect_left(times, start)]
    return {place for place, time in unwatched.items() if time > _MOST_UNWATCHED * used[-1]}


def _rate(turns: Sequence[_Turn], horizon: int, cpu_time: int, per_waking: float) -> Rate:
    """`per_waking` is the rate that one hit stands for, in a trial that began asleep."""
    running = [turn for turn in turns if not turn.trial.began_asleep and turn.when <= horizon]
    later = sorted((t for t in running if t.when > _AT_ONCE_NS), key=lambda turn: turn.when)
    # Once most trials are hit, a longer time adds few hits, and the rate would read too low.
    shares = accumulate(turn.trial.weight * turn.scale / cpu_time for turn in later)
    last = min(_HITS_WANTED, sum(share <= _MOST_TRIALS_HIT for share in shares))
    end = max(later[last].when, 2 * _AT_ONCE_NS) if later[last:] else horizon
    counted = [turn for turn in later if turn.when <= end]

    def per_second(some: Sequence[_Turn], time: float) -> float:
        return 1e9 * sum(turn.trial.weight * turn.scale for turn in some) / cpu_time / time

    steady = per_second(counted, end - _AT_ONCE_NS)
    # A trial ends when its thread sleeps, so it never sees a burst that comes right after waking.
    woken = [turn for turn in turns if turn.trial.began_asleep and turn.when <= end]
    on_waking = 1e9 * per_waking * sum(turn.scale for turn in woken)
    at_once = len(running) - len(later)
    due_at_once = len(counted) * _AT_ONCE_NS / (end - _AT_ONCE_NS)
    is_dense = at_once > _MOST_ERROR * due_at_once + STANDARD_ERRORS * math.sqrt(due_at_once + 1)
    figure = max(steady + on_waking, per_second(running, horizon))
    if len(counted) >= _FEWEST_HITS and not is_dense and on_waking < steady / 2:
        return Rate(figure, None)
    return Rate(figure, _less_error(steady, len(counted)) + _less_error(on_waking, len(woken)) / 2)


def _less_error(rate: float, hits: int) -> float:
    return rate * max(1 - STANDARD_ERRORS / math.sqrt(hits or 1), 0)


def _unsure(rate: Rate) -> Rate:
    return Rate(rate.figure, rate.figure / _MOST_ERROR) if rate.at_least is None else rate


def _of_function(rates: Sequence[Rate]) -> Rate:
    """The rate of its busiest place. That is unsure if the others add much, since we cannot tell
    whether they ran in the same calls."""
    most = max(rates, key=lambda rate: rate.figure)
    return _unsure(most) if sum(rate.figure for rate in rates) > _MOST_ERROR * most.figure else most
