"""Puts a Profile together from collected samples and the scan."""

from array import array
from collections.abc import Callable, Iterable, Mapping, Sequence

from avxkit.console.terminal import warn
from avxprof.importing.collector import Collector
from avxprof.importing.join import Join
from avxprof.importing.records import MappedFile, readable
from avxprof.importing.scans import Scans
from avxprof.importing.stacks import StackBuilder
from avxprof.profile.columns import SampleColumns
from avxprof.profile.model import Process, Profile, Samples, Source, Stack

_PATHS_SHOWN = 3


def assemble(
    collector: Collector, scans: Scans, keeps_name: Callable[[MappedFile], bool]
) -> Profile:
    join = Join(list(collector.places), collector.mapped_files, scans, keeps_name)
    _warn_of_unscanned(join.unscanned)
    # Stacks that differed only in where a library was loaded become one here.
    stacks: dict[Stack, int] = {}
    built = map(StackBuilder(join.spots).build, collector.stacks)
    renumbered = [stacks.setdefault(stack, len(stacks)) for stack in built]
    events = {}
    for event in collector.events:
        columns = collector.columns.get(event.name) or SampleColumns(event.unit)
        columns.stacks = array(columns.stacks.typecode, map(renumbered.__getitem__, columns.stacks))
        events[event.name] = columns.finish()
    host = collector.header.host
    return Profile(
        source=_source(collector),
        simulated=any(event.simulated for event in collector.events),
        lost=collector.lost,
        seconds=_span(events.values()),
        events=events,
        stacks=list(stacks),
        processes=[Process(host, pid, tid, readable(name)) for pid, tid, name in collector.threads],
        wide_functions=list(join.wide_functions),
        user_only=collector.user_only,
    )


def _source(collector: Collector) -> Source:
    if any(event.is_license for event in collector.events):
        return "license"
    return "timer" if "time" in collector.columns else "other"


def _span(events: Iterable[Samples]) -> float:
    times = [samples.times for samples in events if samples.times]
    return (max(map(max, times)) - min(map(min, times))) / 1e9 if times else 0.0


def _warn_of_unscanned(paths_by_reason: Mapping[str, Sequence[str]]) -> None:
    for reason, paths in paths_by_reason.items():
        more = f" and {len(paths) - _PATHS_SHOWN} more" if len(paths) > _PATHS_SHOWN else ""
        warn(f"samples in {', '.join(paths[:_PATHS_SHOWN])}{more} are unscanned: {reason}")
