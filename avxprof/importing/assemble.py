"""Puts a Profile together from collected samples and the scan."""

from array import array
from collections.abc import Sequence
from typing import NamedTuple

from avxkit.host.machine import local_features
from avxprof.importing.binaries import Binaries
from avxprof.importing.header import Event, Header
from avxprof.importing.inspection import inspect
from avxprof.importing.join import Join
from avxprof.importing.records import MappedFile, Place, readable
from avxprof.importing.stacks import RawStack, StackBuilder
from avxprof.profile.columns import COLUMN_TYPES, joined
from avxprof.profile.model import Inspection, Process, Profile, Samples

# A counter that ran for nearly as long as the longest was not multiplexed.
_ALWAYS_RUNNING = 0.98


class Collected(NamedTuple):
    """A recording before the join. From `stacks` on, it is as the native collector gives it."""

    header: Header
    loaded: Sequence[MappedFile]
    """All code that the sampled processes had loaded, whether or not it ran."""
    places: Sequence[Place]
    stacks: Sequence[RawStack]
    threads: Sequence[tuple[int, int, str]]
    """Each pid, tid and name."""
    events: Sequence[tuple[int, Sequence[bytes], int, int]]
    """Each one's index, its columns, its weight for throttled time, and how long it ran."""
    lost: int
    short_threads: int | None
    too_deep: int
    """Samples whose stacks a larger copy would have taken further."""


def assemble(collected: Collected, binaries: Binaries) -> Profile:
    header, host = collected.header, collected.header.host
    join = Join(collected.places, collected.loaded, binaries)
    stacks, numbers = StackBuilder(join, header.events).build_all(collected.stacks)
    sampled = _sampled_events(collected, numbers)
    parts: dict[str, list[Samples]] = {}
    for event, samples in sampled:
        # A second timer beside the first would count the same time twice.
        name = event.perf_name if event.name in parts and not event.is_part else event.name
        parts.setdefault(name, []).append(samples)
    events = {name: joined(name, some) if some[1:] else some[0] for name, some in parts.items()}
    main = events.get("time") or next((s for s in events.values() if s.stacks), None)
    inspection = Inspection([], [], local_features() if binaries.is_local else None)
    if main and binaries.wanted == "all":
        inspection = inspect(main, stacks, join, inspection.cpu_features)
    has_licenses = any(event.is_license for event, _ in sampled)
    ends = [end(s.times) for s in events.values() if s.times for end in (min, max)] or [0]
    return Profile(
        source="license" if has_licenses else "timer" if "time" in events else "other",
        simulated=any(event.simulated for event, _ in sampled),
        lost=collected.lost,
        seconds=(max(ends) - min(ends)) / 1e9,
        events=events,
        stacks=stacks,
        processes=[
            Process(host, pid, tid, readable(name) or (f":{tid}" if tid else "swapper"))
            for pid, tid, name in collected.threads
        ],
        wide_functions=list(join.wide_functions),
        user_only=any(event.user_only for event, samples in sampled if samples.stacks),
        short_threads=collected.short_threads,
        inspection=inspection,
    )


def _sampled_events(collected: Collected, numbers: Sequence[int]) -> list[tuple[Event, Samples]]:
    """`numbers` renumbers the stacks. For a license event, having no samples is an answer too."""
    found = {row[0]: row for row in collected.events}
    longest = max((running for *_, running in collected.events), default=0) or 1
    sampled = []
    for index, event in enumerate(collected.header.events):
        _, packed, made_up, ran = found.get(index, (index, [b""] * len(COLUMN_TYPES), 0, 0))
        stacks, threads, cpus, times, weights = map(array, COLUMN_TYPES.values(), packed)
        stacks = array("I", map(numbers.__getitem__, stacks))
        throttled = made_up and made_up / sum(weights)
        running = ran / longest if 0 < ran / longest < _ALWAYS_RUNNING else 1.0
        if running < 1 or event.counts_phases:
            # x86 raises a period of 1 to 2, so a sample of phases stands for at least two.
            least = 2 * event.counts_phases
            weights = array("Q", (min(max(round(w / running), least), 1 << 63) for w in weights))
        if stacks or event.is_license:
            samples = Samples(event.unit, stacks, threads, cpus, times, weights, throttled, running)
            sampled.append((event, samples))
    return sampled
