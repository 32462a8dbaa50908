"""Joins the watcher's trials to the stacks of their hits, and puts them into the profile.

native/perf/src/bursts/mod.rs explains places, trials and sweeps.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from avxprof.analysis.amounts import time_by
from avxprof.analysis.burst_rates import burst_rates
from avxprof.analysis.exposure import HITS_TO_BE_SURE, exposure_of, watched_time
from avxprof.importing.perf_data import BURST_HITS
from avxprof.profile import columns, model
from avxprof.profile.columns import Numbering, SampleColumns, grouped, only
from avxprof.profile.model import JIT, BurstFunction, Frame, Function, Place, Profile, Samples
from avxprof.recording.burst_watch import Watched, cause_of

# A merged profile keeps no trials, so the exposure is also saved for each of these.
_RECOVERY_TIMES_US = (100, 250, 500, 680, 800, 1000, 1250, 1500, 2000, 3000)
# A hit's number is its trial's index times this, plus the index of its place in that trial.
_SLOTS = 4
# A timer sample this close to a hit on the same CPU landed in the kernel's handling of that hit.
_HIT_NS = 15_000
_NOTABLE_SHARE = 0.01
# An AMD Zen runs a loop up to 30 times slower while a breakpoint lies in the same cache line.
_CACHE_LINE, _MOST_SLOWING, _MOST_SLOWING_IGNORED = 64, 30, 2


class _Hit(NamedTuple):
    stack: int
    process: int
    cpu: int
    time: int
    place: int
    leaf: Frame
    license: int
    """0 if a library was unloaded, and other code had taken the place's address."""


def with_bursts(profile: Profile, watched: Watched) -> Profile:
    """The reader of perf's stream has unwound the hits, and left them as one of the events."""
    events = dict(profile.events)
    hits = _hits(profile, events.pop(BURST_HITS, SampleColumns().finish()), watched)
    if timer := events.get("time"):
        timer = events["time"] = _without_cost_of_hits(timer, list(hits.values()))
    profile = replace(profile, events=events)
    rows = _trials(watched, hits)
    seen, missed = sum(trial.weight for trial in rows), sum(watched.missed.values())
    cause = cause_of(max(watched.missed, key=watched.missed.__getitem__)) if missed else ""
    if not seen or not timer:
        obstacle = cause or "the workload ran too little"
        return _without_unused_stacks(replace(profile, bursts_obstacle=obstacle))

    real = [hit for hit in hits.values() if hit.license]
    # When the timer landed in code that can lower a license.
    timed = zip(map(profile.stacks.__getitem__, timer.stacks), timer.times, strict=True)
    sampled = grouped((stack.function, time) for stack, time in timed if stack.block_license)
    trials = model.Trials(rows, _places(profile, watched, real, sampled), missed / (seen + missed))
    functions = _functions(profile, trials, real)
    candidates = {(f.object.path, f.address) for f in profile.wide_functions if f.license}
    unsearched = {function for function in candidates if function[0] not in watched.searched}
    unwatched = unsearched | (candidates & _never_swept(trials, watched))
    undercount = cause if missed > seen else _blind_spot(profile, trials, sampled)
    if unsearched and not undercount:
        undercount = "the recording ended before all of the workload's files were searched"
    least = min(filter(None, watched_time(trials).values()), default=0)
    bursts = model.Bursts(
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
    """By the watcher's number for each."""
    hits = {}
    rows = samples.stacks, samples.processes, samples.cpus, samples.times, samples.weights
    for index, process, cpu, time, number in zip(*rows, strict=True):
        stack, trial = profile.stacks[index], watched.trials[number // _SLOTS]
        place = trial.places[number % _SLOTS]
        hits[number] = _Hit(index, process, cpu, time, place, stack.frames[0], stack.block_license)
    return hits


def _trials(watched: Watched, hits: Mapping[int, _Hit]) -> list[model.Trial]:
    """In time order, and with the licenses of their hits.

    A hit with a license of 0 used up its breakpoint, so nobody knows whether the place ran later in
    that trial. It is kept to say so. But before the place's first real hit and after its last, its
    library was most likely not loaded, so there such a hit counts as none.
    """
    real_times = grouped((hit.place, hit.time) for hit in hits.values() if hit.license)
    trials = []
    for index, trial in enumerate(watched.trials):
        kept, licenses = list(trial.hits), [0] * len(trial.places)
        for slot, place in enumerate(trial.places):
            if own := hits.get(index * _SLOTS + slot):
                licenses[slot], real = own.license, real_times[place]
                if not (real and real[0] <= own.time <= real[-1]):
                    kept[slot] = None
        trials.append(trial._replace(hits=kept, licenses=licenses))
    return sorted(trials, key=lambda trial: trial.time)


def _without_cost_of_hits(timer: Samples, hits: Sequence[_Hit]) -> Samples:
    """Drops the samples that landed in the handling of a hit. They would pass for wide code."""
    # The last entry follows every CPU, so that each search finds something.
    moments = [*sorted((hit.cpu, hit.time) for hit in hits), (1 << 16, 0)]
    kept = [
        moments[bisect_left(moments, (cpu, time - _HIT_NS))] > (cpu, time + _HIT_NS)
        for cpu, time in zip(timer.cpus, timer.times, strict=True)
    ]
    return only(timer, kept)


def _places(
    profile: Profile, watched: Watched, hits: Sequence[_Hit], sampled: Mapping[Function, list[int]]
) -> list[Place]:
    is_zen = profile.processes[0].host.cpu_id.startswith("AuthenticAMD")
    scalar_time = time_by(profile, lambda s: s.block_license or _cache_line(s.frames[0]))
    wide_time = time_by(profile, lambda s: s.function if s.block_license else None)
    two_samples = 2 / len(profile.events["time"].stacks or [0])
    leaves = {hit.place: hit.leaf for hit in hits}
    places = []
    for number, (address, known_for) in enumerate(watched.places):
        since, leaf = watched.unused_until.get(address, 0), leaves.get(number)
        if not leaf:
            places.append(Place(None, since, known_for))
            continue
        # The function began to run shortly before the timer first caught it. Had it run for three
        # of the usual intervals between its samples, there would have been an earlier one.
        if len(times := sampled.get(leaf.function, [])) > 1:
            spacing = (times[-1] - times[0]) // (len(times) - 1)
            since = max(since, times[0] - HITS_TO_BE_SURE * spacing)
        # A scalar loop in the place's cache line may have been slowed by the breakpoint. Some
        # scalar time there is only the function's set-up and return: allow twice its wide time.
        allowed = 2 * (wide_time.share(leaf.function) + two_samples)
        beside = max(scalar_time.share(_cache_line(leaf)) - allowed, 0) if is_zen else 0
        places.append(Place(leaf.function, since, known_for, 1 + (_MOST_SLOWING - 1) * beside))
    return places


def _cache_line(frame: Frame) -> tuple[str, int]:
    return frame.function.object.path, frame.address // _CACHE_LINE


def _functions(profile: Profile, trials: model.Trials, hits: Sequence[_Hit]) -> list[BurstFunction]:
    cpu_seconds = sum(profile.events["time"].weights) / 1e9
    counts = Counter(hit.leaf.function for hit in hits)
    licenses = {hit.leaf.function: hit.license for hit in sorted(hits, key=lambda h: h.license)}
    rows = []
    for function, rate in burst_rates(trials).items():
        count = max(round(rate.figure * cpu_seconds), min(counts[function], 1))
        per_second = count / profile.seconds
        rows.append(BurstFunction(function, licenses[function], count, per_second, *rate))
    return sorted(rows, key=lambda row: -row.count)


def _never_swept(trials: model.Trials, watched: Watched) -> set[tuple[str, int]]:
    """The functions with a place that never had a breakpoint, unless its process hardly ran."""
    notable = _NOTABLE_SHARE * sum(trial.weight for trial in trials.rows)
    unswept = (watched.places[place] for place, time in watched_time(trials).items() if not time)
    addresses = {address for address, known_for in unswept if known_for > notable}
    return {watched.functions[address] for address in addresses & watched.functions.keys()}


def _blind_spot(
    profile: Profile, trials: model.Trials, sampled: Mapping[Function, list[int]]
) -> str:
    """If there was code in which no trial could have seen a burst, a clause that says why."""
    if any(place.slowing > _MOST_SLOWING_IGNORED for place in trials.places):
        return "this CPU runs a scalar loop slower while a breakpoint lies beside it"
    found = {place.function for place in trials.places if place.function}
    unseen = sampled.keys() - found
    share = time_by(profile, lambda s: s.block_license and s.function in unseen).share(True)
    # Only the timer finds places outside scanned files, so there two samples with no hit are
    # enough. A single sample may be of code that ran just once.
    if share > _NOTABLE_SHARE or any(sampled[f][1:] for f in unseen if not f.object.scanned):
        return "the timer saw code that can lower a license, and no trial could watch it"
    in_jit = time_by(profile, lambda stack: stack.function.object.path).share(JIT)
    if in_jit > _NOTABLE_SHARE and not any(function.object.path == JIT for function in found):
        return "JIT code ran, in which bursts are found only if the timer lands on one"
    return ""


def _callers(hits: Sequence[_Hit], functions: Sequence[BurstFunction]) -> Samples:
    """The stacks of the hits, weighed so that each function's add up to its count of bursts."""
    by_function, samples = grouped((hit.leaf.function, hit) for hit in hits), SampleColumns()
    for row in functions:
        its_hits = by_function[row.function]
        each, rest = divmod(row.count, len(its_hits))
        for order, hit in enumerate(its_hits[: row.count]):
            samples.append(hit.stack, hit.process, hit.cpu, hit.time, each + (order < rest))
    return samples.finish()


def _without_unused_stacks(profile: Profile) -> Profile:
    numbers = Numbering[int]()
    profile = columns.with_samples(profile, lambda some: columns.renumbered(some, stacks=numbers))
    return replace(profile, stacks=[profile.stacks[index] for index in numbers])
