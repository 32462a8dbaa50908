"""Cuts a profile into a lane per CPU and columns of equal time."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from statistics import median

from avxkit.console.errors import AvxkitError
from avxprof.analysis.caveats import Caveats, caveats_of
from avxprof.analysis.event_meanings import LEVELS, LICENSE_EVENTS, license_of, main_event
from avxprof.profile.model import WIDE_CLASSES, Profile, Samples, Stack

_MOST_COLUMNS = 480
# With fewer, a busy CPU would show gaps between its samples.
_SAMPLES_PER_COLUMN = 2

HostCpu = tuple[str, int]
"""A host's name and a CPU."""
Band = Mapping[int, Mapping[str, int]]
"""For each column that has samples, their weight by category."""


@dataclass(frozen=True)
class Lane:
    host: str
    cpu: int
    classes: Band
    licenses: Band
    """By lvl0, lvl1 and lvl2."""
    throttling: Band
    wide_share: float
    ghz: Mapping[int, float]
    """The median frequency in each column that `record --clock` has readings in."""


@dataclass(frozen=True)
class Timeline:
    event: str
    seconds: float
    columns: int
    lanes: Sequence[Lane]
    licenses_counted: bool
    """If not, a lane's licenses are the most that the sampled code can ask for."""
    caveats: Caveats
    bursts_per_second: float

    @property
    def ghz_range(self) -> tuple[float, float] | None:
        """One scale for all lanes. It spans a tenth or more, so that noise does not fill it."""
        readings = sorted(ghz for lane in self.lanes for ghz in lane.ghz.values())
        if not readings:
            return None
        stray = len(readings) // 100
        low, high = readings[stray], readings[-1 - stray]
        return math.floor(10 * min(low, 0.9 * high)) / 10, math.ceil(10 * high + 0.1) / 10


def timeline(profile: Profile) -> Timeline:
    event = main_event(profile)
    grid = _Grid(profile, event)
    classes = grid.bands({event: ["xmm" if s.is_packed else s.code_class for s in profile.stacks]})
    counted = any(level in profile.events for level in LEVELS)
    if counted:
        licenses = grid.bands_by_event(LEVELS)
    else:
        licenses = grid.bands({event: [_level_asked(stack) for stack in profile.stacks]})
    throttling = grid.bands_by_event(["throttle"])
    ghz = grid.frequencies()
    lanes = [
        Lane(
            *place,
            classes[place],
            licenses[place],
            throttling[place],
            _wide(classes[place]),
            ghz.get(place, {}),
        )
        for place in sorted({*classes, *licenses, *throttling})
    ]
    bursts = profile.bursts.per_second if profile.bursts else 0
    caveats = caveats_of(profile)
    return Timeline(event, grid.span / 1e9, grid.columns, lanes, counted, caveats, bursts)


def time_spans(profile: Profile) -> dict[str, range]:
    """By host, in nanoseconds. Hosts share no clock, so each starts at its own first sample."""
    hosts = [process.host.name for process in profile.processes]
    times = defaultdict(list)
    for name in {main_event(profile), *LICENSE_EVENTS} & profile.events.keys():
        samples = profile.events[name]
        for process, time in zip(samples.processes, samples.times, strict=True):
            times[hosts[process]].append(time)
    if not all(map(all, times.values())):
        raise AvxkitError(
            "some samples have no timestamp, so they cannot go on a timeline. Record with "
            "`avxprof record`, or keep the time field in `perf script` text."
        )
    return {host: range(min(some), max(some) + 1) for host, some in times.items()}


class _Grid:
    """Places samples in columns."""

    def __init__(self, profile: Profile, main: str) -> None:
        self._profile = profile
        self._hosts = [process.host.name for process in profile.processes]
        spans = time_spans(profile)
        self._starts = {host: span.start for host, span in spans.items()}
        self.span = max(map(len, spans.values()))
        busiest = max(Counter(self._places(profile.events[main])).values())
        self.columns = max(1, min(_MOST_COLUMNS, busiest // _SAMPLES_PER_COLUMN))

    def bands(self, categories: Mapping[str, Sequence[str]]) -> defaultdict[HostCpu, Band]:
        """`categories` gives, for each event to include, the category of every stack."""
        bands: defaultdict[HostCpu, defaultdict[int, Counter[str]]]
        bands = defaultdict(lambda: defaultdict(Counter))
        for event, category in categories.items():
            samples = self._profile.events[event]
            for place, time, stack, weight in zip(
                self._places(samples), samples.times, samples.stacks, samples.weights, strict=True
            ):
                column = (time - self._starts[place[0]]) * self.columns // self.span
                bands[place][column][category[stack]] += weight
        return defaultdict(dict, bands)

    def bands_by_event(self, events: Iterable[str]) -> defaultdict[HostCpu, Band]:
        stacks = len(self._profile.stacks)
        return self.bands({e: [e] * stacks for e in events if e in self._profile.events})

    def frequencies(self) -> dict[HostCpu, dict[int, float]]:
        """Only the profile of a single recording, and so of one host, has a clock."""
        if not (clock := self._profile.clock):
            return {}
        host, start = next(iter(self._starts.items()))
        readings: defaultdict[int, defaultdict[int, list[float]]]
        readings = defaultdict(lambda: defaultdict(list))
        for cpu, time, ghz in zip(clock.cpus, clock.times, clock.ghz, strict=True):
            if 0 <= time - start < self.span:
                readings[cpu][(time - start) * self.columns // self.span].append(ghz)
        return {
            (host, cpu): {column: median(values) for column, values in sorted(columns.items())}
            for cpu, columns in readings.items()
        }

    def _places(self, samples: Samples) -> Iterable[HostCpu]:
        return zip(map(self._hosts.__getitem__, samples.processes), samples.cpus, strict=True)


def _level_asked(stack: Stack) -> str:
    if stack.code_class == "unscanned":
        return "unscanned"
    return LEVELS[license_of(stack)]


def _wide(classes: Band) -> float:
    whole = sum(sum(column.values()) for column in classes.values())
    wide = sum(column.get(name, 0) for column in classes.values() for name in WIDE_CLASSES)
    return wide / whole if whole else 0.0
