"""From trials to the exposed share of CPU time, with a range that holds the truth 19 times in 20.

A trial notes how long a thread runs, from a random moment, until it next runs code that can lower a
license. A gap between two bursts has as much time within the recovery time of its end as of its
start. So the share of trials that are hit within the recovery time is the share of CPU time that
is either in such code or exposed. That share is here called *covered*, and the recovery time in
nanoseconds the *horizon*. The timer says how much of the covered time is in such code.
"""

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

from avxprof.analysis.amounts import Estimate, effective_count, time_by
from avxprof.profile.columns import grouped
from avxprof.profile.model import BITS, Bursts, Exposure, Profile, Trial, Trials, exposure_at

STANDARD_ERRORS = 2
# A time in which this many hits were due has none only one time in twenty.
HITS_TO_BE_SURE = 3
# A trial's own interrupts blur its times and the timer's shares by about this much.
_DISTURBANCE = 0.005
# Its multiples, less their whole part, spread evenly between 0 and 1.
_GOLDEN_RATIO = (5**0.5 - 1) / 2


class Gap(NamedTuple):
    """A time in which a place may have run, but had not been found, so that no trial watched it."""

    place: int
    start: int
    end: int
    chance: float
    """The share of the trials after the gap in which the place was hit."""
    began_idle: bool
    """Sweeps show that the place did not run at the start."""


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


class ExposureRange(NamedTuple):
    figure: Exposure
    low: Exposure | None
    high: Exposure | None
    """The bounds are None for a profile from before there were trials."""

    @property
    def share(self) -> Estimate:
        return Estimate(self.figure.after_any, *(bound and bound.after_any for bound in self[1:]))


class _Draw(NamedTuple):
    """A trial drew `drawn` places at random from a pool of `pool`, and `hit` of them were hit."""

    hit: int
    drawn: int
    pool: int


_Weighted = Sequence[tuple[_Draw, float]]
_SURE_HIT, _SURE_MISS = _Draw(1, 1, 1), _Draw(0, 1, 1)


def exposure_of(profile: Profile, bursts: Bursts, recovery_us: float) -> ExposureRange:
    if bursts.trials:
        return _from_trials(profile, bursts.trials, recovery_us, bool(bursts.undercount))
    low, high = (exposure_at(t, recovery_us) if t else None for t in (bursts.lows, bursts.highs))
    return ExposureRange(exposure_at(bursts.exposures, recovery_us), low, high)


def _from_trials(profile: Profile, trials: Trials, recovery: float, blind: bool) -> ExposureRange:
    """`recovery` is in microseconds. With `blind`, some code could not be watched."""
    horizon = min(recovery * 1000, max(t.planned for t in trials.rows if t.weight))
    low, high, low_error, high_error = _covered(trials, horizon, license=1)
    at_license_2 = min(sum(_covered(trials, horizon, license=2)[:2]) / (low + high or 1), 1)
    likely_late, most_late = _before_discovery(trials, horizon)
    figure, high = (low + high) / 2 + likely_late, high + most_late
    high_error = math.hypot(high_error, _too_rare_to_find(trials, horizon) / STANDARD_ERRORS)
    # If the recovery time is longer than any trial, the covered share grows at most in proportion.
    # If breakpoints slowed the workload, the hits came later by up to that factor.
    high *= recovery * 1000 / horizon * max((p.slowing for p in trials.places), default=1)
    low, high = low * (1 - trials.missed), high + trials.missed * max(1 - high, 0)

    wide = time_by(profile, lambda stack: stack.code_class).share(*BITS)
    costly = min(time_by(profile, lambda stack: stack.block_license).share(1, 2), wide)
    timer_error = math.sqrt(wide * (1 - wide) / (effective_count(profile.events["time"]) or 1))
    # Light 256-bit code is wide, so it is not exposed. Assume it is covered as often as the rest.
    scalar_part = (1 - wide) / (1 - costly) if costly < 1 else 0

    def exposed(share: float, error: float, sign: int) -> float:
        margin = sign * (STANDARD_ERRORS * math.hypot(error, timer_error) + _DISTURBANCE)
        most = min(1 - wide + sign * (STANDARD_ERRORS * timer_error + _DISTURBANCE), 1)
        return max(min((share - costly) * scalar_part + margin, most), 0)

    high = 1.0 if blind else exposed(high, high_error, 1)
    shares = exposed(figure, 0, 0), exposed(low, low_error, -1), high
    return ExposureRange(*(Exposure(recovery, s, s * at_license_2) for s in shares))


def _covered(trials: Trials, horizon: float, license: int) -> tuple[float, float, float, float]:
    """The share of the time that code of at least this license covers.

    Returns a low and a high bound that leave out the sampling error, and the error of each.
    """
    views = list(_views(trials.rows, horizon))
    if not any(weight for _, _, weight in views):
        return 0, 1, 0, 0
    surely = [(_draw(t, time, license, if_unknown=False), weight) for t, time, weight in views]
    perhaps = [(_draw(t, time, license, if_unknown=True), weight) for t, time, weight in views]
    largest = max(trial.drawn_from for trial in trials.rows if not trial.is_sweep)
    # A trial that watched only some places gives bounds. They hold for any value of `together`, and
    # are tightest if that many places tend to be hit together, so try many and keep the best.
    together = [n for n in range(max(largest, 1) + 1) if n <= 16 or n % 4 == 0]
    lows, highs = _means(surely, _at_least, together), _means(perhaps, _at_most, together)
    low, low_error = max(lows, key=lambda pair: pair[0] - STANDARD_ERRORS * pair[1])
    high, high_error = min(highs, key=lambda pair: pair[0] + STANDARD_ERRORS * pair[1])
    # By chance the two may cross.
    return min(low, high, 1), min(max(low, high), 1), low_error, high_error


def _views(rows: Sequence[Trial], horizon: float) -> Iterator[tuple[Trial | None, float, float]]:
    """Each trial, the time by which it must have been hit, and its weight.

    A core recovers during a long sleep. So a moment in the first `horizon` after waking is covered
    only if a hit came between waking and that moment. A trial that began asleep shows that, for a
    moment that we pick. A thread spends as much time just after long sleeps as just before them, so
    such trials replace those that a sleep cut short, and share their weight. If there is no such
    trial, that weight goes to None, which stands for an unknown outcome.
    """
    usable = list(lasting(rows, horizon))
    near_sleep = sum(trial.weight for trial in usable if is_near_sleep(trial, horizon))
    yield from ((t, horizon, t.weight) for t in usable if not is_near_sleep(t, horizon))
    stretches = [(trial, min(trial.length, horizon)) for trial in usable if trial.began_asleep]
    total = sum(stretch for _, stretch in stretches)
    if near_sleep and not total:
        yield None, 0, near_sleep
    elif near_sleep:
        for number, (trial, stretch) in enumerate(stretches, 1):
            yield trial, stretch * (number * _GOLDEN_RATIO % 1), near_sleep * stretch / total


def _draw(trial: Trial | None, time: float, license: int, *, if_unknown: bool) -> _Draw:
    """`if_unknown` says whether an unknown outcome counts as a hit. A breakpoint has one if other
    code used it up."""
    if trial is None:
        return _SURE_HIT if if_unknown else _SURE_MISS
    hit = [
        is_within(when, time) and (its_license >= license if its_license else if_unknown)
        for when, its_license in zip(trial.hits, trial.licenses, strict=True)
    ]
    drawn = hit[trial.anchors :]
    if any(hit[: trial.anchors]) or len(drawn) == trial.drawn_from:
        return _SURE_HIT if any(hit) else _SURE_MISS
    return _Draw(sum(drawn), len(drawn), trial.drawn_from)


def _sets_hit(draw: _Draw, size: int) -> float:
    """An unbiased estimate of how many sets of this size in the pool had every place hit."""
    return math.comb(draw.hit, size) * math.comb(draw.pool, size) / math.comb(draw.drawn, size)


def _at_least(draw: _Draw, together: int) -> float:
    """A value whose mean over the trials is at most the chance that any place in the pool is hit.

    This is Dawson and Sankoff's bound. It is exact if places are hit `together` at a time.
    """
    if draw.drawn < 2 or not 0 < together < draw.pool:
        return float(draw.hit > 0)
    return 2 * (_sets_hit(draw, 1) - _sets_hit(draw, 2) / together) / (together + 1)


def _at_most(draw: _Draw, together: int) -> float:
    """A value whose mean is at least the chance that any place in the pool is hit, after Kwerel."""
    singles = _sets_hit(draw, 1)
    if draw.drawn < 2:
        return singles
    if draw.drawn < 3 or not together:
        return singles - 2 * _sets_hit(draw, 2) / draw.pool
    excess = (4 * together - 2) * _sets_hit(draw, 2) - 6 * _sets_hit(draw, 3)
    return singles - excess / (together * (together + 1))


def _means(
    draws: _Weighted, bound: Callable[[_Draw, int], float], choices: Sequence[int]
) -> Iterator[tuple[float, float]]:
    """For each choice of `together`, the bound's weighted mean and its standard error."""
    total, groups = sum(weight for _, weight in draws), grouped(draws).items()
    weights = {draw: sum(own) / total for draw, own in groups}
    squares = {draw: sum((weight / total) ** 2 for weight in own) for draw, own in groups}
    for together in choices:
        values = {draw: bound(draw, together) for draw in weights}
        mean = sum(weights[draw] * value for draw, value in values.items())
        variance = sum(squares[draw] * (value - mean) ** 2 for draw, value in values.items())
        # Trials that all agree still leave doubt: the next could have been the one that differs.
        yield mean, math.sqrt(variance + 2 * sum(squares.values()) ** 2)


def _before_discovery(trials: Trials, horizon: float) -> tuple[float, float]:
    """The likely and the largest share that places covered before trials began to watch them."""
    weighted = [trial for trial in trials.rows if trial.weight]
    times = [trial.time for trial in weighted]
    likely, most = [0.0] * (len(times) + 1), [0.0] * (len(times) + 1)
    for _, start, end, chance, began_idle in gaps(trials, horizon):
        # A place that was idle at the start of its gap most likely began halfway through it.
        for steps, step in ((most, chance), (likely, chance / 2 if began_idle else chance)):
            steps[bisect_left(times, start)] += step
            steps[bisect_left(times, end)] -= step
    # Only a trial with no hit can gain from a place that it did not watch.
    open_weights = [t.weight * (not any(is_within(h, horizon) for h in t.hits)) for t in weighted]
    total = sum(trial.weight for trial in weighted)
    likely_share, most_share = (
        sum(w * min(c, 1) for w, c in zip(open_weights, accumulate(steps), strict=False)) / total
        for steps in (likely, most)
    )
    return likely_share, most_share


def _too_rare_to_find(trials: Trials, horizon: float) -> float:
    """The largest share that one place could have covered without ever being hit."""
    total = max(sum(t.weight for t in trials.rows), *(p.known_for for p in trials.places), 1)
    needed, watched = HITS_TO_BE_SURE * horizon, watched_time(trials).items()
    times = (min(needed / (time or 1), 1) * trials.places[p].known_for for p, time in watched)
    return max(times, default=0) / total
