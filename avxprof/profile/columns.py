"""Builds Profiles: numbers their distinct values, collects their samples, and merges several."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from itertools import chain, compress
from typing import TypeVar

from avxkit.console.errors import AvxkitError
from avxprof.profile import model
from avxprof.profile.model import BurstFunction, Bursts, Exposure, Inspection, Profile, Samples

Key = TypeVar("Key", bound=Hashable)
Value = TypeVar("Value")

# The array type of each column of Samples. The profile file stores them as they are.
COLUMN_TYPES = {"stacks": "I", "processes": "I", "cpus": "h", "times": "Q", "weights": "Q"}


class Numbering(dict[Key, int]):
    """Gives each distinct value the next index when it is first looked up."""

    def __missing__(self, value: Key) -> int:
        index = self[value] = len(self)
        return index


def grouped(pairs: Iterable[tuple[Key, Value]]) -> defaultdict[Key, list[Value]]:
    groups = defaultdict(list)
    for key, value in pairs:
        groups[key].append(value)
    return groups


class SampleColumns:
    """One event's samples while they are being collected."""

    def __init__(self) -> None:
        columns = (array(code) for code in COLUMN_TYPES.values())
        self.stacks, self.processes, self.cpus, self.times, self.weights = columns

    def append(self, stack: int, process: int, cpu: int, time: int, weight: int) -> None:
        self.stacks.append(stack)
        self.processes.append(process)
        self.cpus.append(cpu)
        self.times.append(time)
        self.weights.append(weight)

    def finish(self) -> Samples:
        return Samples("events", self.stacks, self.processes, self.cpus, self.times, self.weights)


def only(samples: Samples, wanted: Sequence[bool]) -> Samples:
    columns = {c: array(t, compress(getattr(samples, c), wanted)) for c, t in COLUMN_TYPES.items()}
    return replace(samples, **columns)  # type: ignore[arg-type]


def renumbered(samples: Samples, **numbers: Sequence[int] | Numbering[int]) -> Samples:
    """Each keyword names a column, and gives the new index for each old one."""
    new = {c: array("I", map(n.__getitem__, getattr(samples, c))) for c, n in numbers.items()}
    return replace(samples, **new)  # type: ignore[arg-type]


def with_samples(profile: Profile, change: Callable[[Samples], Samples]) -> Profile:
    """Changes the samples of each event, and those of the bursts."""
    events = {name: change(samples) for name, samples in profile.events.items()}
    bursts = profile.bursts and replace(profile.bursts, samples=change(profile.bursts.samples))
    return replace(profile, events=events, bursts=bursts)


def merge(profiles: Sequence[Profile]) -> Profile:
    """What any input did not record, the whole did not either."""
    if len(profiles) == 1:
        return profiles[0]
    stacks, processes = Numbering[model.Stack](), Numbering[model.Process]()
    parts = []
    for profile in profiles:
        new_stacks = [stacks[stack] for stack in profile.stacks]
        new_processes = [processes[process] for process in profile.processes]
        renumber = partial(renumbered, stacks=new_stacks, processes=new_processes)
        parts.append(with_samples(profile, renumber))
    events = grouped(item for part in parts for item in part.events.items())
    bursts = [part.bursts for part in parts if part.bursts]
    call_counts = grouped(item for part in parts for item in part.call_counts.items())
    by_host = grouped((host, p) for p in profiles for host in {t.host.name for t in p.processes})
    used = [p.cpu_seconds for p in profiles if p.cpu_seconds is not None]
    short = [p.short_threads for p in profiles if p.short_threads is not None]
    return Profile(
        source=min((profile.source for profile in profiles), key=model.SOURCES.index),
        simulated=any(profile.simulated for profile in profiles),
        lost=sum(profile.lost for profile in profiles),
        seconds=sum(profile.seconds for profile in profiles),
        events={name: joined(name, some) for name, some in events.items()},
        stacks=list(stacks),
        processes=list(processes),
        wide_functions=list(dict.fromkeys(f for p in profiles for f in p.wide_functions)),
        call_counts={name: sum(counts) for name, counts in call_counts.items()},
        user_only=any(profile.user_only for profile in profiles),
        rate=profiles[0].rate if len({profile.rate for profile in profiles}) == 1 else None,
        cpu_seconds=sum(used) if len(used) == len(profiles) else None,
        short_threads=sum(short) if short else None,
        slowdowns={host: kept for p in profiles for host, kept in p.slowdowns.items()},
        bursts=_merged_bursts(profiles, bursts) if len(bursts) == len(profiles) else None,
        bursts_obstacle=max(profile.bursts_obstacle for profile in profiles),
        inspection=_merged_inspection([profile.inspection for profile in profiles]),
        host_exposures={
            host: _mean_exposures(own, "exposures")
            for host, own in by_host.items()
            # A host's share is left out where it is only a lower bound.
            if all(p.bursts and not (p.bursts.lows and p.bursts.undercount) for p in own)
        },
        # Times and CPU numbers of different recordings do not compare, so `clock` is left out.
    )


def _mean(values: Iterable[float], weights: Sequence[float]) -> float:
    weights = weights if any(weights) else [1] * len(weights)
    return sum(v * weight for v, weight in zip(values, weights, strict=True)) / sum(weights)


def joined(name: str, parts: Sequence[Samples]) -> Samples:
    unit, *others = dict.fromkeys(part.unit for part in parts)
    if others:
        raise AvxkitError(
            f"the event {name} is weighed in {unit} in one input and in {others[0]} in another, "
            "so they do not add up. Save `perf script` text with its periods (-F +period), or "
            "read the inputs one at a time."
        )
    columns = {
        column: array(code, chain.from_iterable(getattr(part, column) for part in parts))
        for column, code in COLUMN_TYPES.items()
    }
    totals = [sum(part.weights) for part in parts]
    throttled = _mean((part.throttled for part in parts), totals)
    running = _mean((part.running for part in parts), totals)
    return Samples(unit, throttled=throttled, running=running, **columns)


def _merged_inspection(inspections: Sequence[Inspection | None]) -> Inspection | None:
    parts = [part for part in inspections if part]
    if len(parts) < len(inspections):
        return None
    cpus = [part.cpu_features for part in parts if part.cpu_features is not None]
    return Inspection(
        list({hot.function: hot for part in parts for hot in part.hot}.values()),
        list(dict.fromkeys(function for part in parts for function in part.dirty)),
        frozenset.intersection(*cpus) if len(cpus) == len(parts) else None,
        frozenset.union(*(part.variables for part in parts)),
    )


def _merged_bursts(profiles: Sequence[Profile], parts: Sequence[Bursts]) -> Bursts:
    rows = grouped(((row.function, row.license), row) for part in parts for row in part.functions)
    seconds = sum(profile.seconds for profile in profiles) or 1
    cpu_seconds = sum(sum(p.events["time"].weights) for p in profiles if "time" in p.events) / 1e9
    functions = (_merged_function(some, seconds, cpu_seconds) for some in rows.values())
    has_ranges = all(part.lows for part in parts)
    return Bursts(
        sorted(functions, key=lambda row: -row.count),
        joined("bursts", [part.samples for part in parts]),
        _mean_exposures(profiles, "exposures"),
        max(part.watched for part in parts),
        max(part.unwatched for part in parts),
        max(part.lowest_per_second or 0 for part in parts) or None,
        max(part.undercount for part in parts),
        _mean_exposures(profiles, "lows") if has_ranges else (),
        _mean_exposures(profiles, "highs") if has_ranges else (),
    )


def _merged_function(
    rows: Sequence[BurstFunction], seconds: float, cpu_seconds: float
) -> BurstFunction:
    count = sum(row.count for row in rows)
    merged = BurstFunction(rows[0].function, rows[0].license, count, count / seconds)
    if not cpu_seconds or any(row.per_cpu_second is None for row in rows):
        return merged
    least = sum(row.count * row.sure_part for row in rows) / cpu_seconds
    is_sure = all(row.at_least is None for row in rows)
    return replace(merged, per_cpu_second=count / cpu_seconds, at_least=None if is_sure else least)


def _mean_exposures(profiles: Sequence[Profile], table: str) -> list[Exposure]:
    parts = [getattr(profile.bursts, table) for profile in profiles]
    used = [profile.cpu_seconds or profile.seconds for profile in profiles]
    exposures = []
    for recovery in sorted({each.recovery_us for part in parts for each in part}):
        _, *shares = zip(*(model.exposure_at(part, recovery) for part in parts), strict=True)
        exposures.append(Exposure(recovery, *(_mean(share, used) for share in shares)))
    return exposures
