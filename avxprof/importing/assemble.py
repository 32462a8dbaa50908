"""Puts a Profile together from collected samples and the scan."""

from array import array
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from avxkit.host.machine import local_features
from avxprof.importing.binaries import Binaries
from avxprof.importing.header import Header
from avxprof.importing.join import Join
from avxprof.importing.records import MappedFile, Place, readable
from avxprof.importing.stacks import RawStack, StackBuilder
from avxprof.profile.columns import joined
from avxprof.profile.model import Inspection, Process, Profile, Samples


class Collected(NamedTuple):
    """A recording before the join."""

    header: Header
    loaded: Sequence[MappedFile]
    """All code that the sampled processes had loaded, whether or not it ran."""
    places: Sequence[Place]
    samples: Sequence[Samples]
    """For each event of the header, with no unit and with weights as they were sampled."""
    stacks: Sequence[RawStack]
    threads: Sequence[tuple[int, int, str]]
    """Each pid, tid and name."""
    lost: int
    short_threads: int | None = None
    too_deep: int = 0
    """Samples whose stacks a larger copy would have taken further."""


def assemble(collected: Collected, binaries: Binaries) -> Profile:
    header, host = collected.header, collected.header.host
    join = Join(collected.places, collected.loaded if binaries.wanted == "all" else (), binaries)
    stacks, numbers = StackBuilder(join, header.events).build_all(collected.stacks)
    declared = zip(header.events, collected.samples, strict=True)
    # For a license event, having no samples is an answer too.
    sampled = [(event, raw) for event, raw in declared if raw.stacks or event.is_license]
    parts: dict[str, list[Samples]] = {}
    for event, raw in sampled:
        renumbered = array("I", map(numbers.__getitem__, raw.stacks))
        samples = replace(raw, unit=event.unit, stacks=renumbered)
        if raw.running < 1 or event.counts_phases:
            # x86 raises a period of 1 to 2, so a sample of phases stands for at least two.
            weights = (max(round(w / raw.running), 2 * event.counts_phases) for w in raw.weights)
            samples = replace(samples, weights=array("Q", (min(w, 1 << 63) for w in weights)))
        # A second timer beside the first would count the same time twice.
        name = event.perf_name if event.name in parts and not event.is_part else event.name
        parts.setdefault(name, []).append(samples)
    events = {name: joined(name, some) if some[1:] else some[0] for name, some in parts.items()}
    main = events.get("time") or next((s for s in events.values() if s.stacks), None)
    inspection = Inspection([], [], local_features() if binaries.is_local else None)
    if main and binaries.wanted == "all":
        # Imported late, because a flame graph has no use for it.
        from avxprof.importing.inspection import inspect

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
        user_only=any(event.user_only for event, raw in sampled if raw.stacks),
        short_threads=collected.short_threads,
        inspection=inspection,
    )
