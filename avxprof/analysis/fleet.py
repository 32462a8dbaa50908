"""The hosts of a merged profile, and which of them stand out."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

from avxkit.host.frequencies import RECOVERY_SECONDS
from avxkit.host.machine import Host
from avxkit.host.slowdown import Slowdown, slowdown_of
from avxprof.analysis.amounts import regroup
from avxprof.analysis.breakdown import Breakdown, Split
from avxprof.profile.model import Exposure, Profile, exposure_at

# Of two hosts that differ, neither is the odd one.
_FEWEST_HOSTS = 3
_SMALLEST_DIFFERENCE = 0.05
_DEVIATIONS = 4
# For a normal distribution, this turns the median absolute deviation into the standard one.
_MAD_TO_SIGMA = 1.4826


@dataclass(frozen=True)
class Oddity:
    measure: str
    value: float
    typical: float
    """The median host's."""


@dataclass(frozen=True)
class HostSummary:
    host: Host
    classes: Split
    slowdown: Slowdown | None
    exposure: Exposure | None
    """At this host's recovery time, if bursts were watched there."""
    oddities: tuple[Oddity, ...] = ()

    @property
    def loss(self) -> float | None:
        if self.slowdown and not self.slowdown.drops:
            return 0.0
        return self.exposure.loss(self.slowdown) if self.exposure and self.slowdown else None


_MEASURES: dict[str, Callable[[HostSummary], float | None]] = {
    "estimated loss": lambda row: row.loss,
    "exposed": lambda row: row.exposure.after_any if row.exposure else None,
    "zmm": lambda row: row.classes.share("zmm"),
    "ymm": lambda row: row.classes.share("ymm"),
}


def fleet_of(profile: Profile, main: Breakdown) -> list[HostSummary]:
    """Those that stand out come first, then the costliest. Empty for a single host."""
    hosts = {process.host.name: process.host for process in profile.processes}
    if len(hosts) < 2:
        return []
    splits: dict[str, list[Split]] = {}
    for key, split in main.cpus.items():
        splits.setdefault(key.host, []).append(split)
    rows = [_summary(profile, hosts[name], parts) for name, parts in splits.items()]
    for measure in _MEASURES:
        for index, oddity in list(_oddities(rows, measure)):
            rows[index] = replace(rows[index], oddities=(*rows[index].oddities, oddity))
    return sorted(
        rows, key=lambda r: (not r.oddities, -(r.loss or 0), -r.classes.share("zmm", "ymm"))
    )


def _summary(profile: Profile, host: Host, parts: Sequence[Split]) -> HostSummary:
    slowdown = slowdown_of(host, profile.slowdowns.get(host.name))
    recovery = slowdown.recovery_seconds if slowdown else RECOVERY_SECONDS
    exposures = profile.host_exposures.get(host.name)
    return HostSummary(
        host,
        Split(regroup(item for part in parts for item in part.amounts.items())),
        slowdown,
        None if exposures is None else exposure_at(exposures, recovery * 1e6),
    )


def _oddities(rows: Sequence[HostSummary], measure: str) -> Iterator[tuple[int, Oddity]]:
    """A host must differ by more than the fleet's spread, and than its own sampling error."""
    values = {
        i: value for i, row in enumerate(rows) if (value := _MEASURES[measure](row)) is not None
    }
    if len(values) < _FEWEST_HOSTS:
        return
    typical = statistics.median(values.values())
    spread = _MAD_TO_SIGMA * statistics.median(abs(value - typical) for value in values.values())
    for index, value in values.items():
        variance = max(value * (1 - value), typical * (1 - typical), 0)
        error = math.sqrt((variance or 0.25) / rows[index].classes.whole.samples)
        if abs(value - typical) > max(_SMALLEST_DIFFERENCE, _DEVIATIONS * max(spread, error)):
            yield index, Oddity(measure, value, typical)
