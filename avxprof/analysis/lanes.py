"""Cuts a profile into a lane per CPU and columns of equal time."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from statistics import median

from avxprof.analysis.caveats import caveats_of
from avxprof.analysis.event_meanings import LEVELS, license_of, main_event
from avxprof.analysis.selection import time_spans
from avxprof.profile.columns import grouped
from avxprof.profile.model import WIDE_CLASSES, Profile

_MOST_COLUMNS = 480
# With fewer, a busy CPU would show gaps between its samples.
_SAMPLES_PER_COLUMN = 2

Band = defaultdict[int, Counter[str]]
"""For each column that has samples, their weight by category."""


class Lane:
    def __init__(self) -> None:
        self.bands: dict[str, Band] = defaultdict(lambda: defaultdict(Counter))
        """Those of class, license and throttle."""
        self.ghz: dict[int, float] = {}
        """The median frequency in each column that `record --clock` has readings in."""

    @property
    def wide_share(self) -> float:
        weights = sum(self.bands["class"].values(), Counter[str]())
        return sum(weights[name] for name in WIDE_CLASSES) / (weights.total() or 1)


class Timeline:
    def __init__(self, profile: Profile) -> None:
        self.profile, self._spans = profile, time_spans(profile)
        self._span = max(map(len, self._spans.values()))
        self.event, self.seconds = main_event(profile), self._span / 1e9
        self.caveats = caveats_of(profile)
        busiest = max(Counter(self._places(self.event)).values())
        self.columns = max(1, min(_MOST_COLUMNS, busiest // _SAMPLES_PER_COLUMN))
        self.lanes: dict[tuple[str, int], Lane] = defaultdict(Lane)
        """By a host's name and a CPU."""
        stacks = profile.stacks
        self._add("class", self.event, ["xmm" if s.is_packed else s.code_class for s in stacks])
        for name in profile.events.keys() & {*LEVELS, "throttle"}:
            self._add("license" if name in LEVELS else name, name, [name] * len(stacks))
        self.licenses_counted = any(level in profile.events for level in LEVELS)
        """If not, a lane's licenses are the most that the sampled code can ask for."""
        if not self.licenses_counted:
            asked = [LEVELS[license_of(s)] * (s.code_class != "unscanned") for s in stacks]
            self._add("license", self.event, [level or "unscanned" for level in asked])
        # Only the profile of a single recording, and so of one host, has a clock.
        if clock := profile.clock:
            host = next(iter(self._spans))
            cells = zip(clock.cpus, (self._column(host, time) for time in clock.times), strict=True)
            for (cpu, column), ghz in sorted(grouped(zip(cells, clock.ghz, strict=True)).items()):
                if (host, cpu) in self.lanes and 0 <= column < self.columns:
                    self.lanes[host, cpu].ghz[column] = median(ghz)

    @property
    def ghz_range(self) -> tuple[float, float] | None:
        """One scale for all lanes. It spans a tenth or more, so that noise does not fill it."""
        if not (readings := sorted(g for lane in self.lanes.values() for g in lane.ghz.values())):
            return None
        stray = len(readings) // 100
        low, high = readings[stray], readings[-1 - stray]
        return math.floor(10 * min(low, 0.9 * high)) / 10, math.ceil(10 * high + 0.1) / 10

    def _add(self, band: str, event: str, category_of_stack: Sequence[str]) -> None:
        samples = self.profile.events[event]
        rows = zip(self._places(event), samples.times, samples.stacks, samples.weights, strict=True)
        for place, time, stack, weight in rows:
            cell = self.lanes[place].bands[band][self._column(place[0], time)]
            cell[category_of_stack[stack]] += weight

    def _column(self, host: str, time: int) -> int:
        return (time - self._spans[host].start) * self.columns // self._span

    def _places(self, event: str) -> Iterable[tuple[str, int]]:
        hosts, samples = [p.host.name for p in self.profile.processes], self.profile.events[event]
        return zip(map(hosts.__getitem__, samples.processes), samples.cpus, strict=True)
