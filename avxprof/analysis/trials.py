"""What the exposed share and the rates both ask of a recording's trials and timer samples."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from avxprof.analysis.amounts import Key, grouped
from avxprof.profile.model import Profile, Stack, Trial, Trials

STANDARD_ERRORS = 2
# A time in which this many hits were due has none only one time in twenty.
HITS_TO_BE_SURE = 3


class Gap(NamedTuple):
    """A time in which a place may have run, but had not been found, so that no trial watched it."""

    place: int
    start: int
    end: int
    chance: float
    """The share of the trials after the gap in which the place was hit."""
    began_idle: bool
    """Sweeps show that the place did not run at the start."""


def time_shares(profile: Profile, key: Callable[[Stack], Key]) -> defaultdict[Key, float]:
    """For each value of `key`, the share of the timer's time in the stacks that have that value."""
    timer, by_stack = profile.events["time"], defaultdict[int, int](int)
    for index, weight in zip(timer.stacks, timer.weights, strict=True):
        by_stack[index] += weight
    shares, total = defaultdict[Key, float](float), sum(timer.weights) or 1
    for index, weight in by_stack.items():
        shares[key(profile.stacks[index])] += weight / total
    return shares


def lasting(rows: Sequence[Trial], horizon: float) -> Iterator[Trial]:
    """The trials that count, and that watched their thread for `horizon` ns or until it slept."""
    for trial in rows:
        has_lasted = trial.length >= horizon or trial.fell_asleep
        counts = trial.weight or (trial.began_asleep and not trial.is_sweep)
        if counts and trial.planned >= horizon and has_lasted:
            yield trial


def is_near_sleep(trial: Trial, horizon: float) -> bool:
    """For a trial from `lasting`: it began in a long sleep, or one cut it short."""
    return trial.began_asleep or trial.length < horizon


def is_within(when: int | None, time: float) -> bool:
    return when is not None and when <= time


def gaps(trials: Trials, horizon: float) -> Iterator[Gap]:
    """A place has one before it is first found, and another each time that it is found again."""
    turns = ((p, (t, when)) for t in trials.rows for p, when in zip(t.places, t.hits, strict=True))
    for place, its_turns in grouped(turns).items():
        start, silent = trials.places[place].since, []
        for is_sweep, group in groupby(its_turns, lambda turn: turn[0].is_sweep):
            spell = list(group)
            if is_sweep:
                silent = [trial for trial, when in reversed(spell) if when is None]
                continue
            chance = sum(is_within(when, horizon) for _, when in spell) / len(spell)
            # Go back through the sweeps that had no hit, until they are long enough together that
            # the place would have been hit, had it run as it did later.
            silences = zip(silent, accumulate(sweep.length for sweep in silent), strict=True)
            idle = [s.time for s, time in silences if chance * time >= HITS_TO_BE_SURE * horizon]
            found = spell[0][0].time
            yield Gap(place, min(idle[0] if idle else start, found), found, chance, bool(idle))
            start = spell[-1][0].time


def watched_time(trials: Trials) -> dict[int, int]:
    """For each place that was never hit, the CPU time for which it was watched."""
    watched = dict.fromkeys(range(len(trials.places)), 0)
    for trial in trials.rows:
        for place in trial.places:
            watched[place] += trial.length
    return {place: time for place, time in watched.items() if not trials.places[place].function}
