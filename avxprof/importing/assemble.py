"""Puts a Profile together from collected samples and the scan."""

import os
from array import array
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, NamedTuple

from avxkit.console.terminal import warn
from avxkit.host.machine import local_features
from avxprof.importing.binaries import Binaries
from avxprof.importing.header import Header
from avxprof.importing.inspection import inspect
from avxprof.importing.join import Join
from avxprof.importing.records import MappedFile, Place, readable
from avxprof.importing.stacks import RawStack, StackBuilder
from avxprof.profile.columns import COLUMN_TYPES, Numbering, joined, renumbered
from avxprof.profile.model import WIDE_CLASSES, Inspection, Process, Profile, Samples, Source, Stack

if TYPE_CHECKING:
    from avxprof.native import FileRow, Tables

_PATHS_SHOWN = 3
# A counter that ran for nearly as long as the longest was not multiplexed.
_ALWAYS_RUNNING = 0.98


class EventSamples(NamedTuple):
    perf_name: str
    samples: Samples
    """Its columns point into the stacks and the threads of `Collected`."""


class Collected(NamedTuple):
    """A recording before the join."""

    header: Header
    places: Sequence[Place]
    loaded: Sequence[MappedFile]
    """All code that the sampled processes had loaded, whether or not it ran."""
    stacks: Sequence[RawStack]
    threads: Sequence[tuple[int, int, str]]
    """Each pid, tid and name."""
    events: Sequence[EventSamples]
    lost: int
    short_threads: int | None
    too_deep: int
    """Samples whose stacks a larger copy would have taken further."""


def file_of(row: "FileRow") -> MappedFile:
    path, build_id, inode, _ = row
    return MappedFile(os.fsdecode(path), build_id.hex() or None, inode or None)


def collected_from(
    tables: "Tables",
    header: Header,
    event_names: Sequence[str],
    files: Sequence[MappedFile],
    places: Sequence[Place],
    without_periods: Collection[str] = (),
) -> Collected:
    """`files` and `places` stand for the rows of those tables."""
    file_rows, _, stacks, threads, columns, (lost, short_threads, too_deep, *_) = tables
    # Text may declare an event that it has no samples of.
    columns = [*columns, *[([b""] * len(COLUMN_TYPES), 0, 0)] * (len(event_names) - len(columns))]
    longest = max(running for *_, running in columns) or 1
    by_function = [header.event(name).is_license for name in event_names]
    events = []
    for name, (packed, made_up, running) in zip(event_names, columns, strict=True):
        unit = "events" if name in without_periods else header.event(name).unit
        events.append(EventSamples(name, _samples(unit, packed, made_up, running / longest)))
    return Collected(
        header,
        places,
        [file for file, (_, is_loaded) in zip(files, file_rows, strict=True) if is_loaded],
        [
            RawStack(chain, by_function[event], branches, end)
            for event, chain, branches, end in stacks
        ],
        [(pid, tid, os.fsdecode(name) or _unnamed(tid)) for pid, tid, name in threads],
        events,
        lost,
        short_threads,
        too_deep,
    )


def _unnamed(tid: int) -> str:
    return f":{tid}" if tid else "swapper"


def _samples(unit: str, packed: Sequence[bytes], made_up: int, running: float) -> Samples:
    stacks, threads, cpus, times, weights = map(array, COLUMN_TYPES.values(), packed)
    throttled = made_up and made_up / sum(weights)
    if 0 < running < _ALWAYS_RUNNING:
        weights = array("Q", (min(round(weight / running), 1 << 63) for weight in weights))
    else:
        running = 1.0
    return Samples(unit, stacks, threads, cpus, times, weights, throttled, running)


def assemble(collected: Collected, binaries: Binaries) -> Profile:
    header = collected.header
    join = Join(collected.places, collected.loaded, binaries)
    _warn_of_unscanned(join.unscanned)
    built, new_stack = StackBuilder(join.spots).build_all(collected.stacks)
    stacks = _with_lines(built, join) if join.has_debug_info else built
    threads = Numbering[tuple[int, int, str]]()
    new_thread = [threads[thread] for thread in collected.threads]
    # For a license event, having no samples is an answer too.
    kept = [e for e in collected.events if e.samples.stacks or header.event(e.perf_name).is_license]
    events = {
        name: renumbered(samples, new_stack, new_thread)
        for name, samples in _by_name(header, kept).items()
    }
    host, cpu = header.host, local_features() if binaries.is_local else None
    main = events.get("time") or next((s for s in events.values() if s.stacks), None)
    inspection = Inspection([], [], cpu)
    if main and binaries.are_inspected:
        inspection = inspect(main, stacks, join, cpu)
    return Profile(
        source=_source(header, kept),
        simulated=any(header.event(event.perf_name).simulated for event in kept),
        lost=collected.lost,
        seconds=_span(events.values()),
        events=events,
        stacks=stacks,
        processes=[Process(host, pid, tid, readable(name)) for pid, tid, name in threads],
        wide_functions=list(join.wide_functions),
        user_only=any(header.leaves_out_kernel(e.perf_name) for e in kept if e.samples.stacks),
        short_threads=collected.short_threads,
        inspection=inspection,
    )


def _with_lines(stacks: Sequence[Stack], join: Join) -> list[Stack]:
    """The frames of wide stacks get lines, in other stacks too, so that they stay equal."""
    wide = {id(f): f for stack in stacks if stack.code_class in WIDE_CLASSES for f in stack.frames}
    lined = {key: join.with_lines(frame) for key, frame in wide.items()}
    return [
        replace(stack, frames=tuple(map(lined.get, map(id, stack.frames), stack.frames)))
        for stack in stacks
    ]


def _by_name(header: Header, events: Sequence[EventSamples]) -> dict[str, Samples]:
    parts: dict[str, list[Samples]] = {}
    for perf_name, samples in events:
        event = header.event(perf_name)
        if event.counts_every_second:
            samples = replace(samples, weights=array("Q", (max(w, 2) for w in samples.weights)))
        # A second timer beside the first would count the same time twice.
        name = perf_name if event.name in parts and not event.is_hybrid else event.name
        parts.setdefault(name, []).append(samples)
    return {name: joined(name, some) if some[1:] else some[0] for name, some in parts.items()}


def _source(header: Header, events: Sequence[EventSamples]) -> Source:
    meanings = [header.event(event.perf_name) for event in events]
    if any(event.is_license for event in meanings):
        return "license"
    return "timer" if any(event.name == "time" for event in meanings) else "other"


def _span(events: Iterable[Samples]) -> float:
    times = [samples.times for samples in events if samples.times]
    return (max(map(max, times)) - min(map(min, times))) / 1e9 if times else 0.0


def _warn_of_unscanned(paths_by_reason: Mapping[str, Sequence[str]]) -> None:
    for reason, paths in paths_by_reason.items():
        more = f" and {len(paths) - _PATHS_SHOWN} more" if len(paths) > _PATHS_SHOWN else ""
        warn(f"samples in {', '.join(paths[:_PATHS_SHOWN])}{more} are unscanned: {reason}")
