"""Joins the watcher's trials to the stacks of their hits, and puts them into the profile."""

from array import array
from bisect import bisect_left
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import compress
from typing import NamedTuple

from avxprof.analysis.burst_rates import burst_rates
from avxprof.analysis.exposure import HITS_TO_BE_SURE, block_license, exposure_of, watched_time
from avxprof.importing.perf_data import BURST_HITS
from avxprof.profile.columns import COLUMN_TYPES, Numbering, SampleColumns
from avxprof.profile.model import (
    JIT,
    BurstFunction,
    Bursts,
    Frame,
    Function,
    Place,
    Profile,
    Samples,
    Trial,
    Trials,
)
from avxprof.recording.burst_watch import Watched, cause_of

# Merged profiles and older readers have no use for trials, so figures are saved for these.
_RECOVERY_TIMES_US = (100, 250, 500, 680, 800, 1000, 1250, 1500, 2000, 3000)
_SLOTS = 4
# A timer sample this close to a hit on its CPU is the cost of that hit.
_HIT_NS = 15_000
_NOTABLE_SHARE = 0.01
# An AMD Zen runs a loop up to 30 times slower while a breakpoint lies in the same cache line.
_CACHE_LINE, _MOST_SLOWING, _MOST_SLOWING_IGNORED = 64, 30, 2
_NO_SAMPLES = SampleColumns("events").finish()


class _Hit(NamedTuple):
    stack: int
    process: int
    cpu: int
    time: int
    place: int
    leaf: Frame
    license: int


def with_bursts(profile: Profile, watched: Watched) -> Profile:
    """The reader left the hits among the events."""
    events = dict(profile.events)
    hits = _hits(profile, events.pop(BURST_HITS, _NO_SAMPLES), watched)
    if "time" in events:
        events["time"] = _without_cost_of_hits(events["time"], list(hits.values()))
    profile = replace(profile, events=events)
    rows = _trials(watched, hits)
    seen, missed = sum(trial.weight for trial in rows), sum(watched.missed.values())
    cause = cause_of(max(watched.missed, key=watched.missed.__getitem__)) if missed else ""
    if not seen or "time" not in events:
        obstacle = cause or "the workload ran too little"
        return _without_unused_stacks(replace(profile, bursts_obstacle=obstacle))

    real = [hit for hit in hits.values() if hit.license]
    sampled = _costly_samples(profile)
    trials = Trials(rows, _places(profile, watched, real, sampled), missed / (seen + missed))
    functions = _functions(profile, trials, real)
    silent = watched_time(trials)
    unswept = (watched.places[place] for place, time in silent.items() if not time)
    waiting = (watched.sites.get(at) for at, known in unswept if known > _NOTABLE_SHARE * seen)
    candidates = {(f.object.path, f.address) for f in profile.wide_functions if f.license}
    unsearched = {function for function in candidates if function[0] not in watched.searched}
    unwatched = unsearched | (candidates & {site.function for site in waiting if site})
    undercount = cause if missed > seen else _blind_spot(profile, functions, sampled)
    if any(place.slowing > _MOST_SLOWING_IGNORED for place in trials.places):
        undercount = "this CPU runs a scalar loop slower while a breakpoint lies beside it"
    if unsearched and not undercount:
        undercount = "the recording ended before all of the workload's files were searched"
    least = min(filter(None, silent.values()), default=0)
    bursts = Bursts(
        functions,
        _callers(real, functions),
        exposures=[],
        watched=len(candidates - unwatched),
        unwatched=len(unwatched),
        lowest_per_second=HITS_TO_BE_SURE * 1e9 / least if least else None,
        undercount=undercount,
        trials=trials,
    )
    ranges = (exposure_of(profile, bursts, recovery) for recovery in _RECOVERY_TIMES_US)
    exposures, lows, highs = zip(*ranges, strict=True)
    bursts = replace(bursts, exposures=exposures, lows=lows, highs=highs)
    return _without_unused_stacks(replace(profile, bursts=bursts))


def _hits(profile: Profile, samples: Samples, watched: Watched) -> dict[int, _Hit]:
    """By the watcher's number for each. The license is 0 if other code had taken the address."""
    hits = {}
    columns = samples.stacks, samples.processes, samples.cpus, samples.times, samples.weights
    for index, process, cpu, time, number in zip(*columns, strict=True):
        *_, places, _ = watched.trials[number // _SLOTS]
        stack, place = profile.stacks[index], places[number % _SLOTS]
        hits[number] = _Hit(index, process, cpu, time, place, stack.frames[0], block_license(stack))
    return hits


def _trials(watched: Watched, hits: Mapping[int, _Hit]) -> list[Trial]:
    """In time order.

    A hit on other code leaves open whether the place would have been hit too. That matters only
    between the place's real hits: at other times its library is taken to be gone.
    """
    real_times = defaultdict(list)
    for hit in hits.values():
        if hit.license:
            real_times[hit.place].append(hit.time)
    trials = []
    for index, (*fields, places, times) in enumerate(watched.trials):
        kept, licenses = list(times), [0] * len(places)
        for slot, place in enumerate(places):
            if own := hits.get(index * _SLOTS + slot):
                licenses[slot], real = own.license, real_times[place]
                if not (real and real[0] <= own.time <= real[-1]):
                    kept[slot] = None
        trials.append(Trial._make((*fields, places, kept, licenses)))
    return sorted(trials, key=lambda trial: trial.time)


def _without_cost_of_hits(timer: Samples, hits: Sequence[_Hit]) -> Samples:
    """Those samples would pass for time in the wide code."""
    moments = [*sorted((hit.cpu, hit.time) for hit in hits), (1 << 16, 0)]
    kept = [
        moments[bisect_left(moments, (cpu, time - _HIT_NS))] > (cpu, time + _HIT_NS)
        for cpu, time in zip(timer.cpus, timer.times, strict=True)
    ]
    columns = {c: array(t, compress(getattr(timer, c), kept)) for c, t in COLUMN_TYPES.items()}
    return replace(timer, **columns)  # type: ignore[arg-type]


def _costly_samples(profile: Profile) -> dict[Function, list[int]]:
    """The times of the timer's samples in code that can lower a license."""
    timer, times = profile.events["time"], defaultdict(list)
    for index, time in zip(timer.stacks, timer.times, strict=True):
        if block_license(stack := profile.stacks[index]):
            times[stack.frames[0].function].append(time)
    return times


def _places(
    profile: Profile, watched: Watched, hits: Sequence[_Hit], sampled: Mapping[Function, list[int]]
) -> list[Place]:
    timer, crowded = profile.events["time"], _scalar_samples_by_line(profile)
    leaves = {hit.place: hit.leaf for hit in hits}
    places = []
    for number, (address, known_for) in enumerate(watched.places):
        site, leaf = watched.sites.get(address), leaves.get(number)
        since = site.since if site else 0
        if not leaf:
            places.append(Place(None, since, known_for))
            continue
        # The timer would have seen the function earlier, had it run then as it did later.
        if len(times := sampled.get(leaf.function, [])) > 1:
            spacing = (times[-1] - times[0]) // (len(times) - 1)
            since = max(since, times[0] - HITS_TO_BE_SURE * spacing)
        # About as much as the wide code takes is its own set-up and return, and no scalar loop.
        beside = max(crowded[_cache_line(leaf)] - 2 * (len(times) + 2), 0) / len(timer.stacks)
        places.append(Place(leaf.function, since, known_for, 1 + (_MOST_SLOWING - 1) * beside))
    return places


def _scalar_samples_by_line(profile: Profile) -> Counter[tuple[str, int]]:
    """Empty on a CPU where a breakpoint does not slow the rest of its cache line."""
    lines: Counter[tuple[str, int]] = Counter()
    if profile.processes[0].host.cpu_id.startswith("AuthenticAMD"):
        for index, count in Counter(profile.events["time"].stacks).items():
            if not block_license(stack := profile.stacks[index]):
                lines[_cache_line(stack.frames[0])] += count
    return lines


def _cache_line(frame: Frame) -> tuple[str, int]:
    return frame.function.object.path, frame.address // _CACHE_LINE


def _functions(profile: Profile, trials: Trials, hits: Sequence[_Hit]) -> list[BurstFunction]:
    cpu_seconds = sum(profile.events["time"].weights) / 1e9
    counts = Counter(hit.leaf.function for hit in hits)
    licenses = {hit.leaf.function: hit.license for hit in sorted(hits, key=lambda h: h.license)}
    rows = []
    for function, rate in burst_rates(trials).items():
        count = max(round(rate.figure * cpu_seconds), min(counts[function], 1))
        per_second = count / profile.seconds
        rows.append(BurstFunction(function, licenses[function], count, per_second, *rate))
    return sorted(rows, key=lambda row: -row.count)


def _blind_spot(
    profile: Profile, functions: Sequence[BurstFunction], sampled: Mapping[Function, list[int]]
) -> str:
    """Why bursts may have gone on all the time where no trial could see them, as a clause."""
    timer, found = profile.events["time"], {row.function for row in functions}
    unseen = [function for function in sampled if function not in found]
    # A single sample may be of code that ran once, before a trial could follow.
    if any(len(sampled[function]) > 1 for function in unseen if not function.object.scanned) or (
        sum(len(sampled[function]) for function in unseen) > _NOTABLE_SHARE * len(timer.stacks)
    ):
        return "the timer saw code that can lower a license, and no trial could watch it"
    in_jit = sum(profile.stacks[i].frames[0].function.object.path == JIT for i in timer.stacks)
    has_jit_bursts = any(function.object.path == JIT for function in found)
    if in_jit > _NOTABLE_SHARE * len(timer.stacks) and not has_jit_bursts:
        return "JIT code ran, in which bursts are found only if the timer lands on one"
    return ""


def _callers(hits: Sequence[_Hit], functions: Sequence[BurstFunction]) -> Samples:
    """Each function's count is shared among its hits."""
    by_function = defaultdict(list)
    for hit in hits:
        by_function[hit.leaf.function].append(hit)
    columns = SampleColumns("events")
    for row in functions:
        its_hits = by_function[row.function]
        each, rest = divmod(row.count, len(its_hits))
        for order, hit in enumerate(its_hits[: row.count]):
            columns.append(hit.stack, hit.process, hit.cpu, hit.time, each + (order < rest))
    return columns.finish()


def _without_unused_stacks(profile: Profile) -> Profile:
    numbers = Numbering[int]()

    def renumber(samples: Samples) -> Samples:
        return replace(samples, stacks=array("I", map(numbers.__getitem__, samples.stacks)))

    events = {name: renumber(samples) for name, samples in profile.events.items()}
    bursts = profile.bursts and replace(profile.bursts, samples=renumber(profile.bursts.samples))
    return replace(
        profile, events=events, bursts=bursts, stacks=[profile.stacks[n] for n in numbers]
    )
