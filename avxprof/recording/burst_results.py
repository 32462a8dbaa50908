"""From the breakpoints' hits and the timer's samples to rates, callers and exposure."""

from array import array
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress, pairwise
from typing import NamedTuple

from avxprof.importing.perf_data import BURST_CALLERS, BURST_HITS
from avxprof.profile.columns import COLUMN_TYPES, Numbering, SampleColumns
from avxprof.profile.model import (
    JIT,
    BurstFunction,
    Bursts,
    Exposure,
    Function,
    Profile,
    Samples,
    Stack,
)
from avxprof.recording.burst_watch import Site, Target, Watched, Window

RECOVERY_TIMES_US = (100, 250, 500, 680, 1000, 1250, 1500, 2000, 3000)
_NONE = SampleColumns("events").finish()
# Within a loop, hits that follow each other as fast as they can are one burst.
_SAME_BURST_COSTS = 3
# A window in which this many hits were expected is empty one time in twenty.
_HITS_TO_BE_SURE = 3
_JIT_SHARE_THAT_MATTERS = 0.01
_IN_JIT = "wide code is made at run time, and only files are searched for bursts"
_SLOWED = "this CPU runs a loop slower while a breakpoint lies beside it"


class _Hit(NamedTuple):
    time: int
    cpu: int
    target: int
    site: Site
    function: Function
    stack: int
    process: int


class WideTimes:
    """When code that can lower a license was seen to run, on each CPU.

    `windows` are the times in which the most frequent bursts were all watched.
    """

    def __init__(self, marks: Sequence[tuple[int, int, int]], windows: Sequence[Window]) -> None:
        """Each mark is a time, a CPU and a license."""
        self.windows = windows
        self._starts = [window.start for window in windows]
        self._times: dict[tuple[int, int], list[int]] = defaultdict(list)
        for time, cpu, license in sorted(marks):
            for level in range(1, license + 1):
                self._times[cpu, level].append(time)

    def since(self, time: int, cpu: int, license: int = 1) -> float:
        times = self._times[cpu, license]
        return time - times[index - 1] if (index := bisect_right(times, time)) else float("inf")

    def window_at(self, time: int) -> int | None:
        index = bisect_right(self._starts, time) - 1
        return index if index >= 0 and time < self.windows[index].end else None


def with_bursts(profile: Profile, watched: Watched) -> tuple[Profile, WideTimes]:
    """Turns the hits, which the reader left among the events, into `bursts`."""
    events = dict(profile.events)
    every = list(_hits(profile, events.pop(BURST_HITS, _NONE), watched))
    with_callers = list(_hits(profile, events.pop(BURST_CALLERS, _NONE), watched))
    timer = events.get("time", _NONE)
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
    in_jit = sum(
        weight
        for index, weight in zip(timer.stacks, timer.weights, strict=True)
        if _license(stack := profile.stacks[index]) and stack.frames[0].function.object.path == JIT
    )
    undercount = _SLOWED * watched.was_slowed
    if in_jit > _JIT_SHARE_THAT_MATTERS * sum(timer.weights):
        undercount = _IN_JIT
        if max(totals.values(), default=0) <= 1:
            return _without_unused_stacks(replace(profile, bursts_obstacle=_IN_JIT)), wide
    candidates = {(f.object.path, f.address) for f in profile.wide_functions if f.license}
    # The timer shows that these ran, so they were entered in some way that no site covers.
    sampled = (profile.stacks[index] for index in set(timer.stacks))
    missed = {stack.frames[0].function for stack in sampled if _license(stack)} - set(totals)
    covered = watched.functions - {(f.object.path, f.address) for f in missed}
    least_ns = min(
        (t.swept_ns for t in watched.targets if t.swept_ns and not t.swept_hits), default=0
    )
    bursts = Bursts(
        [BurstFunction(f, licenses[f], n, n / profile.seconds) for f, n in totals.most_common()],
        _callers(with_callers, every, counts),
        _exposures(profile, wide, totals.total(), began),
        watched=len(candidates & covered),
        unwatched=len(candidates - covered),
        lowest_per_second=_HITS_TO_BE_SURE * 1e9 / least_ns if least_ns else None,
        undercount=undercount,
    )
    return _without_unused_stacks(replace(profile, bursts=bursts)), wide


def wide_times(
    profile: Profile,
    hits: Sequence[_Hit],
    totals: Mapping[Function, int],
    windows: Sequence[Window],
) -> WideTimes:
    timer, marks = profile.events.get("time", _NONE), []
    spent: Counter[Function] = Counter()
    for index, time, cpu, weight in zip(
        timer.stacks, timer.times, timer.cpus, timer.weights, strict=True
    ):
        if license := _license(profile.stacks[index]):
            marks.append((time, cpu, license))
            spent[profile.stacks[index].frames[0].function] += weight
    # Recovery starts when a burst ends, and most hits come at its start.
    lengths = {function: spent[function] // count for function, count in totals.items()}
    for hit in hits:
        length = lengths.get(hit.function, 0) if hit.site.kind == "before" else 0
        marks.append((hit.time + length, hit.cpu, hit.site.license))
    # Where more were found than can be watched at once, every second window is the rarer ones'.
    busiest = Counter(hit.target for hit in hits).most_common(1)
    with_busiest = [window for window in windows if busiest and busiest[0][0] in window.targets]
    together = [*(w for w in windows if with_busiest and w < with_busiest[0]), *with_busiest]
    return WideTimes(marks, together)


def _license(stack: Stack) -> int:
    return stack.block.license if stack.block else 0


def _hits(profile: Profile, samples: Samples, watched: Watched) -> Iterator[_Hit]:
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
                    yield _Hit(time, cpu, target, site, leaf.function, index, process)
                break


def _undisturbed(profile: Profile, timer: Samples, hits: Sequence[_Hit], hit_ns: int) -> list[bool]:
    """False for the samples of a hit's own cost, which would pass for time in the wide code."""
    near = WideTimes([(hit.time - 2 * hit_ns, hit.cpu, 1) for hit in hits], [])
    sites = {(hit.function.address, hit.site.address) for hit in hits}
    return [
        near.since(time, cpu) > 4 * hit_ns
        or not any((f.function.address, f.address) in sites for f in profile.stacks[index].frames)
        for index, time, cpu in zip(timer.stacks, timer.times, timer.cpus, strict=True)
    ]


def _counts(
    found: Sequence[_Hit], every: Sequence[_Hit], watched: Watched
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
        spans = _spans([watched.windows[index] for index in lengths])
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


def _spans(windows: Sequence[Window]) -> list[int]:
    """Costly windows are rarer, so each stands for the time until the next."""
    spans = [b.start - a.start for a, b in pairwise(windows)]
    return [*spans, spans[-1] if spans else 1][: len(windows)]


def _callers(
    with_callers: Sequence[_Hit], every: Sequence[_Hit], counts: Mapping[tuple[Function, Site], int]
) -> Samples:
    by_site: dict[tuple[Function, Site], list[_Hit]] = defaultdict(list)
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


def _exposures(profile: Profile, wide: WideTimes, bursts: int, began: int) -> list[Exposure]:
    """The timer's samples in the windows stand for all. Only those with a known past can tell."""
    timer, windows = profile.events.get("time", _NONE), wide.windows
    spans = _spans(windows)
    rows, outside = [], 0
    for index, time, cpu, weight in zip(
        timer.stacks, timer.times, timer.cpus, timer.weights, strict=True
    ):
        if time < began or _license(profile.stacks[index]):
            continue
        outside += weight
        if (number := wide.window_at(time)) is not None:
            since = [wide.since(time, cpu, n) for n in (1, 2)]
            rows.append((windows[number], weight * spans[number], time, since))
    # All samples tell how much time is outside wide code, and the few in windows how much of that.
    most = outside / (sum(timer.weights) or 1)
    exposures = []
    for recovery_us in RECOVERY_TIMES_US:
        recovery = recovery_us * 1000
        known = [
            (weight / (window.end - window.start - recovery), since)
            for window, weight, time, since in rows
            if time > window.start + recovery
        ]
        if total := sum(weight for weight, _ in known):
            exposed = (sum(w for w, since in known if since[n] <= recovery) for n in (0, 1))
            shares = [most * weight / total for weight in exposed]
        else:
            # They were too rare to meet a window, and so did not overlap.
            shares = [min(bursts * recovery / (sum(timer.weights) or 1), most), 0]
        exposures.append(Exposure(recovery_us, *shares))
    return exposures


def _without_unused_stacks(profile: Profile) -> Profile:
    numbers = Numbering[int]()

    def renumber(samples: Samples) -> Samples:
        return replace(samples, stacks=array("I", map(numbers.__getitem__, samples.stacks)))

    events = {name: renumber(samples) for name, samples in profile.events.items()}
    bursts = profile.bursts and replace(profile.bursts, samples=renumber(profile.bursts.samples))
    return replace(
        profile, events=events, bursts=bursts, stacks=[profile.stacks[n] for n in numbers]
    )
