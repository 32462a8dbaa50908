"""From the breakpoints' hits and the timer's samples to rates and callers."""

from array import array
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress

from avxprof.importing.perf_data import BURST_CALLERS, BURST_HITS
from avxprof.profile.columns import COLUMN_TYPES, Numbering, SampleColumns
from avxprof.profile.model import (
    JIT,
    BurstFunction,
    Bursts,
    Function,
    Profile,
    Samples,
    exposure_at,
)
from avxprof.recording.burst_watch import Site, Target, Watched
from avxprof.recording.exposure import (
    NO_SAMPLES,
    Hit,
    WideTimes,
    exposures,
    license_run,
    spans_of,
    wide_times,
)

# Within a loop, hits that follow each other as fast as they can are one burst.
_SAME_BURST_COSTS = 3
# A window in which this many hits were expected is empty one time in twenty.
_HITS_TO_BE_SURE = 3
_NOTABLE_SHARE = 0.01
_WATCHED_AT_ONCE, _NOTABLE_PER_SECOND = 3, 100
_IN_JIT = "wide code is made at run time, and only files are searched for bursts"
_SLOWED = "this CPU runs a loop slower while a breakpoint lies beside it"
_UNSEEN = "some code that can lower a license ran with no burst of it seen"
_TOO_MANY = "more places make bursts than can be watched at once"


def with_bursts(profile: Profile, watched: Watched) -> tuple[Profile, WideTimes]:
    """Turns the hits, which the reader left among the events, into `bursts`."""
    events = dict(profile.events)
    every = list(_hits(profile, events.pop(BURST_HITS, NO_SAMPLES), watched))
    with_callers = list(_hits(profile, events.pop(BURST_CALLERS, NO_SAMPLES), watched))
    timer = whole_timer = events.get("time", NO_SAMPLES)
    kept = _undisturbed(profile, timer, [*every, *with_callers], watched.hit_ns)
    if not all(kept):
        columns = {c: array(t, compress(getattr(timer, c), kept)) for c, t in COLUMN_TYPES.items()}
        cost = (sum(timer.weights) - sum(columns["weights"])) / 1e9
        timer = events["time"] = replace(timer, **columns)  # type: ignore[arg-type]
        profile = replace(
            profile, cpu_seconds=profile.cpu_seconds and max(profile.cpu_seconds - cost, 0)
        )
    profile = replace(profile, events=events)

    counts, began = _counts([*every, *with_callers], every, watched)
    totals: Counter[Function] = Counter()
    licenses: dict[Function, int] = defaultdict(int)
    for (function, site), count in counts.items():
        totals[function] += count
        licenses[function] = max(licenses[function], site.license)
    wide = wide_times(profile, every, totals, watched.windows)
    costly: Counter[Function] = Counter()
    for index, weight in zip(timer.stacks, timer.weights, strict=True):
        if license_run(stack := profile.stacks[index]):
            costly[stack.frames[0].function] += weight
    # The timer shows that these ran, so they were entered in some way that no site covers.
    missed = {function: weight for function, weight in costly.items() if function not in totals}
    exposed = exposures(profile, whole_timer, kept, every, counts, watched.windows, wide, began)
    notable = _NOTABLE_SHARE * sum(timer.weights)
    outside = 1 - costly.total() / (sum(timer.weights) or 1)
    usual = exposure_at(exposed, 680)
    least = usual.after_license_2 if 2 in licenses.values() else usual.after_any
    undercount = ""
    if sum(weight for function, weight in missed.items() if function.object.path == JIT) > notable:
        undercount, wide = _IN_JIT, wide_times(profile, [], {}, [])
        if max(totals.values(), default=0) <= 1:
            return _without_unused_stacks(replace(profile, bursts_obstacle=_IN_JIT)), wide
    elif watched.was_slowed:
        undercount = _SLOWED
    elif sum(missed.values()) > notable:
        undercount = _UNSEEN
    elif _are_too_many(counts, profile) and least < 0.9 * outside:
        undercount = _TOO_MANY
    candidates = {(f.object.path, f.address) for f in profile.wide_functions if f.license}
    covered = watched.functions - {(f.object.path, f.address) for f in missed}
    least_ns = min(
        (t.swept_ns for t in watched.targets if t.swept_ns and not t.swept_hits), default=0
    )
    bursts = Bursts(
        [BurstFunction(f, licenses[f], n, n / profile.seconds) for f, n in totals.most_common()],
        _callers(with_callers, every, counts),
        exposed,
        watched=len(candidates & covered),
        unwatched=len(candidates - covered),
        lowest_per_second=_HITS_TO_BE_SURE * 1e9 / least_ns if least_ns else None,
        undercount=undercount,
    )
    return _without_unused_stacks(replace(profile, bursts=bursts)), wide


def _are_too_many(counts: Mapping[tuple[Function, Site], int], profile: Profile) -> bool:
    frequent = sum(count > _NOTABLE_PER_SECOND * profile.seconds for count in counts.values())
    return frequent > _WATCHED_AT_ONCE


def _hits(profile: Profile, samples: Samples, watched: Watched) -> Iterator[Hit]:
    """Leaves out the hits of a process that has other code at a watched address."""
    last: dict[tuple[int, int], int] = {}
    for index, process, cpu, time, target in zip(
        samples.stacks, samples.processes, samples.cpus, samples.times, samples.weights, strict=True
    ):
        leaf = profile.stacks[index].frames[0]
        for site in watched.targets[target].sites:
            if site.address == leaf.address and site.function == leaf.function.address:
                gap, last[target, process] = time - last.get((target, process), 0), time
                if site.kind != "within" or gap > _SAME_BURST_COSTS * watched.hit_ns:
                    yield Hit(time, cpu, target, site, leaf.function, index, process)
                break


def _undisturbed(profile: Profile, timer: Samples, hits: Sequence[Hit], hit_ns: int) -> list[bool]:
    """False for the samples of a hit's own cost, which would pass for time in the wide code."""
    near = WideTimes([(hit.time - 2 * hit_ns, hit.cpu, 1) for hit in hits], [])
    sites = {(hit.function.address, hit.site.address) for hit in hits}
    return [
        near.since(time, cpu) > 4 * hit_ns
        or not any((f.function.address, f.address) in sites for f in profile.stacks[index].frames)
        for index, time, cpu in zip(timer.stacks, timer.times, timer.cpus, strict=True)
    ]


def _counts(
    found: Sequence[Hit], every: Sequence[Hit], watched: Watched
) -> tuple[Counter[tuple[Function, Site]], int]:
    """Each site's rate while it was counted, times the time for which it was in use. Also gives
    the time before which none that recurs was in use."""
    all_windows = WideTimes([], watched.windows)
    counted: dict[tuple[int, Site, Function], Counter[int]] = defaultdict(Counter)
    stalls: list[Counter[int]] = [Counter() for _ in watched.windows]
    for hit in every:
        if (index := all_windows.window_at(hit.time)) is not None:
            counted[hit.target, hit.site, hit.function][index] += 1
            stalls[index][hit.cpu] += watched.hit_ns
    nanoseconds: dict[int, dict[int, float]] = defaultdict(dict)
    for index, (start, end, targets) in enumerate(watched.windows):
        # The workload stood still during each hit.
        running = max(end - start - max(stalls[index].values(), default=0), (end - start) / 5)
        for number in targets:
            nanoseconds[number][index] = running
    hit_times = defaultdict(list)
    for hit in found:
        hit_times[hit.target, hit.site, hit.function].append(hit.time)
    counts: Counter[tuple[Function, Site]] = Counter()
    beginnings = []
    for (number, site, function), times in hit_times.items():
        target, lengths = watched.targets[number], nanoseconds[number]
        # One library may take another's place, so the function is part of the key.
        hits = counted[number, site, function]
        if len(times) == 1:  # One hit proves one burst, and no rate.
            counts[function, site] += 1
            continue
        spans = spans_of([watched.windows[index] for index in lengths])
        rates = (
            hits[index] / length * span
            for (index, length), span in zip(lengths.items(), spans, strict=True)
        )
        rate = sum(rates) / (sum(spans) or 1)
        rate = rate or len(times) / (target.swept_ns + sum(lengths.values()) + 1)
        beginnings.append(began := _beginning(target, min(times), rate))
        in_use = target.mapped_seconds * 1e9 - (began - target.mapped_at)
        counts[function, site] += max(round(rate * in_use), hits.total(), 1)
    return counts, min(beginnings, default=0)


def _beginning(target: Target, first_hit: int, rate: float) -> int:
    """When it came into use. Empty sweeps show a late start only if they would have met it."""
    was_idle = rate * target.quiet_ns >= _HITS_TO_BE_SURE
    return (target.quiet_until + first_hit) // 2 if was_idle else target.mapped_at


def _callers(
    with_callers: Sequence[Hit], every: Sequence[Hit], counts: Mapping[tuple[Function, Site], int]
) -> Samples:
    by_site: dict[tuple[Function, Site], list[Hit]] = defaultdict(list)
    for hit in with_callers:
        by_site[hit.function, hit.site].append(hit)
    for hit in every:
        by_site.setdefault((hit.function, hit.site), [hit])
    columns = SampleColumns("events")
    for key, hits in by_site.items():
        each, rest = divmod(counts[key], len(hits))
        for order, hit in enumerate(hits[: counts[key]]):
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
