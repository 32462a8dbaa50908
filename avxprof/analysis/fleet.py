"""The hosts of a merged profile, and which of them stand out."""

import math
from statistics import median

from avxkit.host.frequencies import RECOVERY_SECONDS
from avxkit.host.machine import Host
from avxkit.host.slowdown import slowdown_of
from avxprof.analysis.amounts import grouped, regroup
from avxprof.analysis.breakdown import Breakdown, Split
from avxprof.profile.model import Profile, exposure_at

# Of two hosts that differ, neither is the odd one.
_FEWEST_HOSTS = 3
_SMALLEST_DIFFERENCE, _DEVIATIONS = 0.05, 4
# For a normal distribution, this turns the median absolute deviation into the standard one.
_MAD_TO_SIGMA = 1.4826


class HostSummary:
    def __init__(self, profile: Profile, host: Host, classes: Split) -> None:
        self.host, self.classes = host, classes
        self.slowdown = slowdown = slowdown_of(host, profile.slowdowns.get(host.name))
        recovery = slowdown.recovery_seconds if slowdown else RECOVERY_SECONDS
        exposures = profile.host_exposures.get(host.name)
        exposure = None if exposures is None else exposure_at(exposures, recovery * 1e6)
        self.exposed = exposure.after_any if exposure else None
        self.loss = exposure.loss(slowdown) if exposure and slowdown else None
        if slowdown and not slowdown.drops:
            self.loss = 0.0
        self.measures = {"estimated loss": self.loss, "exposed": self.exposed}
        self.measures |= {"zmm": classes.share("zmm"), "ymm": classes.share("ymm")}
        self.oddities: dict[str, tuple[float, float]] = {}
        """The measures in which it stands out, each with its value and the median host's."""


def fleet_of(profile: Profile, main: Breakdown) -> list[HostSummary]:
    """Those that stand out come first, then the costliest. Empty for a single host."""
    hosts = {process.host.name: process.host for process in profile.processes}
    if len(hosts) < 2:
        return []
    parts = grouped(
        (host, item) for (host, _), split in main.cpus.items() for item in split.items()
    )
    rows = [HostSummary(profile, hosts[name], Split(regroup(own))) for name, own in parts.items()]
    known = ((m, (row, v)) for row in rows for m, v in row.measures.items() if v is not None)
    by_measure = grouped(known)
    for measure in rows[0].measures:
        if len(values := by_measure.get(measure, [])) < _FEWEST_HOSTS:
            continue
        typical = median(value for _, value in values)
        spread = _MAD_TO_SIGMA * median(abs(value - typical) for _, value in values)
        # A host must differ by more than the fleet's spread, and than its own sampling error.
        for row, value in values:
            variance = max(value * (1 - value), typical * (1 - typical), 0)
            error = math.sqrt((variance or 0.25) / row.classes.whole.samples / main.worth)
            if abs(value - typical) > max(_SMALLEST_DIFFERENCE, _DEVIATIONS * max(spread, error)):
                row.oddities[measure] = value, typical
    return sorted(
        rows, key=lambda r: (not r.oddities, -(r.loss or 0), -r.classes.share("zmm", "ymm"))
    )
