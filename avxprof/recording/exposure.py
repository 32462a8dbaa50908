"""How much CPU time lies within the recovery time after a burst."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from avxprof.profile.columns import SampleColumns
from avxprof.profile.model import Exposure, Function, Profile, Samples, Stack
from avxprof.recording.burst_watch import Site, Window

RECOVERY_TIMES_US = (100, 250, 500, 680, 1000, 1250, 1500, 2000, 3000)
NO_SAMPLES = SampleColumns("events").finish()


class Hit(NamedTuple):
    time: int
    cpu: int
    target: int
    site: Site
    function: Function
    stack: int
    process: int


class _Sample(NamedTuple):
    time: int
    cpu: int
    weight: int
    is_own: bool
    """False if it fell in the cost of a hit."""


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


def wide_times(
    profile: Profile,
    hits: Sequence[Hit],
    totals: Mapping[Function, int],
    windows: Sequence[Window],
) -> WideTimes:
    timer, marks = profile.events.get("time", NO_SAMPLES), []
    spent: Counter[Function] = Counter()
    for index, time, cpu, weight in zip(
        timer.stacks, timer.times, timer.cpus, timer.weights, strict=True
    ):
        if license := license_run(profile.stacks[index]):
            marks.append((time, cpu, license))
            spent[profile.stacks[index].frames[0].function] += weight
    # Recovery starts when a burst ends, and most hits come at its start.
    lengths = {function: spent[function] // count for function, count in totals.items()}
    for hit in hits:
        length = lengths.get(hit.function, 0) if hit.site.kind == "before" else 0
        marks.append((hit.time + length, hit.cpu, hit.site.license))
    busiest = _busiest(hits)
    return WideTimes(marks, [] if busiest is None else _windows_with(busiest, windows))


def _busiest(hits: Iterable[Hit]) -> int | None:
    counts = Counter(hit.target for hit in hits)
    return max(counts, key=counts.__getitem__, default=None)


def _windows_with(target: int, windows: Sequence[Window]) -> list[Window]:
    """Few places are watched at once, so most windows say nothing of it. Earlier ones show that it
    had not begun."""
    own = [window for window in windows if target in window.targets]
    return [*(window for window in windows if own and window < own[0]), *own]


def license_run(stack: Stack) -> int:
    return stack.block.license if stack.block else 0


def spans_of(windows: Sequence[Window]) -> list[int]:
    """Costly windows are rarer, so each stands for the time until the next."""
    spans = [b.start - a.start for a, b in pairwise(windows)]
    return [*spans, spans[-1] if spans else 1][: len(windows)]


def exposures(
    profile: Profile,
    timer: Samples,
    own: Sequence[bool],
    hits: Sequence[Hit],
    counts: Mapping[tuple[Function, Site], int],
    windows: Sequence[Window],
    wide: WideTimes,
    began: int,
) -> list[Exposure]:
    """`timer` still has the samples of the hits' cost, for which `own` is false.

    Each process has the code at its own addresses, and so is judged in the windows of its own most
    frequent place.
    """
    by_process = defaultdict(list)
    for index, process, time, cpu, weight, is_own in zip(
        timer.stacks, timer.processes, timer.times, timer.cpus, timer.weights, own, strict=True
    ):
        if time >= began and not (is_own and license_run(profile.stacks[index])):
            by_process[profile.processes[process].pid].append(_Sample(time, cpu, weight, is_own))
    whole = sum(weight for weight, is_own in zip(timer.weights, own, strict=True) if is_own) or 1
    exposed = {license: [0.0] * len(RECOVERY_TIMES_US) for license in (1, 2)}
    for license, shares in exposed.items():
        strong = [hit for hit in hits if hit.site.license >= license]
        pids = defaultdict(list)
        for hit in strong:
            pids[profile.processes[hit.process].pid].append(hit)
        # A process with no bursts is exposed to those of the others.
        overall = _busiest(strong)
        by_target: dict[int | None, list[_Sample]] = defaultdict(list)
        for pid, samples in by_process.items():
            by_target[_busiest(pids[pid]) if pid in pids else overall] += samples
        for target, samples in by_target.items():
            if target is None:
                continue
            outside = sum(sample.weight for sample in samples if sample.is_own)
            bursts = sum(
                counts[k] for k in {(h.function, h.site) for h in strong if h.target == target}
            )
            turns = _Turns(samples, _windows_with(target, windows), wide, license)
            for number, recovery_us in enumerate(RECOVERY_TIMES_US):
                share = turns.exposed(recovery_us * 1000)
                # With no sample in any window, the bursts were too rare to overlap.
                spent = (
                    min(bursts * recovery_us * 1000, outside) if share is None else share * outside
                )
                shares[number] += spent / whole
    return [
        Exposure(recovery_us, max(by_any, by_second), by_second)
        for recovery_us, by_any, by_second in zip(RECOVERY_TIMES_US, *exposed.values(), strict=True)
    ]


class _Turns:
    """The samples in each window on each CPU, which stand for all until the next window."""

    def __init__(
        self, samples: Sequence[_Sample], windows: Sequence[Window], wide: WideTimes, license: int
    ) -> None:
        self._windows, self._spans, finder = windows, spans_of(windows), WideTimes([], windows)
        self._rows: dict[tuple[int, int], list[tuple[_Sample, float]]] = defaultdict(list)
        for sample in samples:
            if (number := finder.window_at(sample.time)) is not None:
                since = wide.since(sample.time, sample.cpu, license)
                self._rows[number, sample.cpu].append((sample, since))

    def exposed(self, recovery: int) -> float | None:
        exposed = total = 0.0
        for (number, _), rows in self._rows.items():
            start, end, _ = self._windows[number]
            # Only a sample with a known past can tell.
            if known := [row for row in rows if row[0].time > start + recovery]:
                weight = sum(sample.weight for sample, _ in known)
                stands_for = weight * self._spans[number] / (end - start - recovery)
                # Dense hits leave the workload few samples, yet that turn counts in full.
                telling = [row for row in known if row[0].is_own] or known
                exposed += stands_for * sum(s <= recovery for _, s in telling) / len(telling)
                total += stands_for
        return exposed / total if total else None
