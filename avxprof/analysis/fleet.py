"""A profile's hosts: which loses most by wide code, and which stand out from the others."""

import math
from statistics import median

from avxkit.host.frequencies import RECOVERY_SECONDS
from avxkit.host.machine import Host
from avxkit.host.slowdown import slowdown_of
from avxprof.analysis.breakdown import Breakdown, Split
from avxprof.analysis.event_meanings import events_and_bursts, license_of
from avxprof.profile.model import BITS, Profile, exposure_at

# Of two hosts that differ, neither is the odd one.
_FEWEST_HOSTS = 3
_SMALLEST_DIFFERENCE, _DEVIATIONS = 0.05, 4
# For a normal distribution, this turns the median absolute deviation into the standard one.
_MAD_TO_SIGMA = 1.4826


class HostSummary:
    def __init__(self, profile: Profile, host: Host, main: Breakdown) -> None:
        self.host, self.classes = host, main.hosts.get(host.name, Split())
        self.slowdown = slowdown = slowdown_of(host, profile.slowdowns.get(host.name))
        self.recovery_seconds = slowdown.recovery_seconds if slowdown else RECOVERY_SECONDS
        self.exposed = self.loss = None
        if (exposures := profile.host_exposures.get(host.name)) is not None:
            exposure = exposure_at(exposures, self.recovery_seconds * 1e6)
            self.exposed = exposure.after_any
            self.loss = exposure.loss(slowdown) if slowdown else None
        if slowdown and not slowdown.drops:
            self.loss = 0.0
        self.measures = {"estimated loss": self.loss, "exposed": self.exposed}
        self.measures |= {name: self.classes.share(name) for name in BITS}
        self.oddities: dict[str, tuple[float, float]] = {}
        """The measures in which it stands out, each with its value and the median host's."""


def worst_host(profile: Profile, main: Breakdown) -> HostSummary:
    """Of the hosts that ran code which can lower a license, the one that loses most by it."""
    hosts = dict.fromkeys(process.host for process in profile.processes)
    if len(hosts) > 1:
        costly, events = list(map(license_of, profile.stacks)), events_and_bursts(profile).values()
        rows = (row for e in events for row in zip(e.stacks, e.processes, strict=True))
        threads = {thread for stack, thread in rows if costly[stack]}
        hosts = dict.fromkeys(profile.processes[p].host for p in sorted(threads)) or hosts
    summaries = (HostSummary(profile, host, main) for host in hosts)
    # An unknown drop is worse than none.
    return max(summaries, key=lambda row: (row.slowdown.drop(2), 0) if row.slowdown else (0, 1))


def fleet_of(profile: Profile, main: Breakdown) -> list[HostSummary]:
    """Those that stand out come first, then the costliest. Empty for a single host."""
    hosts = {process.host.name: process.host for process in profile.processes}
    if len(hosts) < 2:
        return []
    rows = [HostSummary(profile, hosts[name], main) for name in sorted(main.hosts)]
    for measure in rows[0].measures:
        values = {row: value for row in rows if (value := row.measures[measure]) is not None}
        if len(values) < _FEWEST_HOSTS:
            continue
        typical = median(values.values())
        spread = _MAD_TO_SIGMA * median(abs(value - typical) for value in values.values())
        # A host must differ by more than the fleet's spread, and than its own sampling error.
        for row, value in values.items():
            variance = max(value * (1 - value), typical * (1 - typical), 0)
            error = math.sqrt((variance or 0.25) / row.classes.whole.samples / main.worth)
            if abs(value - typical) > max(_SMALLEST_DIFFERENCE, _DEVIATIONS * max(spread, error)):
                row.oddities[measure] = value, typical
    return sorted(rows, key=lambda r: (not r.oddities, -(r.loss or 0), -r.classes.share(*BITS)))
