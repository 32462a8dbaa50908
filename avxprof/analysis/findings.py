"""What the events say together: culprits, victims, bursts, odd hosts and code that never ran."""

import math
from statistics import median

from avxkit.host.frequencies import RECOVERY_SECONDS, Frequencies
from avxkit.host.machine import Host
from avxkit.host.slowdown import Slowdown, slowdown_of
from avxprof.analysis import event_meanings as meanings
from avxprof.analysis.amounts import Amount, Sums, regroup, total
from avxprof.analysis.breakdown import Breakdown, Caller, FunctionPart, Sampled, Split
from avxprof.analysis.caveats import caveats_of
from avxprof.analysis.event_meanings import (
    LEVELS,
    LOWERED_LEVELS,
    NOTABLE_SHARE,
    events_and_bursts,
    license_of,
)
from avxprof.analysis.exposure import exposure_of
from avxprof.analysis.live_clock import LiveClock
from avxprof.profile.model import BITS, WIDE_CLASSES, Bursts, Function, Profile, exposure_at

# Of two hosts that differ, neither is the odd one.
_FEWEST_HOSTS = 3
_SMALLEST_DIFFERENCE, _DEVIATIONS = 0.05, 4
# For a normal distribution, this turns the median absolute deviation into the standard one.
_MAD_TO_SIGMA = 1.4826
_NEXT_TO_ALL = 0.9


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


class BurstFindings:
    def __init__(self, profile: Profile, recorded: Bursts, recovery_us: float) -> None:
        self.recorded, self.recovery_us = recorded, recovery_us
        self.exposure = exposure_of(profile, recorded, recovery_us)
        self.share = figure, low, high = self.exposure.share
        self.exposed = None if (low or 0) < NOTABLE_SHARE and (high or 0) > _NEXT_TO_ALL else figure
        """None if the range runs from next to nothing to next to all."""
        self.breakdown = Breakdown(profile, recorded.samples)
        parts = {code.function: code for code in reversed(self.breakdown.functions)}
        self.functions = [
            (parts.get(row.function) or FunctionPart(row.function, row.function.code_class), row)
            for row in recorded.functions
        ]
        """Each with the part that most of its bursts entered."""


class Findings:
    def __init__(self, profile: Profile, ghz: Frequencies | None = None) -> None:
        """`ghz` replaces what is known of the recorded host's frequencies."""
        self.profile, self.ghz, self.caveats = profile, ghz, caveats_of(profile)
        self.main_event = meanings.main_event(profile)
        self.events = {name: Breakdown(profile, some) for name, some in profile.events.items()}
        self.main = self.events[self.main_event]
        self.whole = meanings.whole_of(profile, self.main_event)
        """What the main event's shares are shares of, such as "CPU time"."""
        self.cycles = self.weight_of(*LEVELS) if self.events.keys() >= set(LEVELS) else None
        self.costly = self.main.licenses.amount(1, 2)
        """The main event's samples in code that can lower a license."""
        self.slowdowns = [name for name in meanings.SLOWDOWNS if self.weight_of(name).samples]
        self.culprits = self._functions(self.slowdowns or [self.main_event], *WIDE_CLASSES)
        self.victims = self._functions([e for e in self.slowdowns if e in LOWERED_LEVELS], "scalar")
        self.fleet, worst = fleet_of(profile, self.main), worst_host(profile, self.main)
        self.host, recovery = worst.host, worst.recovery_seconds
        self.slowdown = Slowdown("given", ghz, recovery) if ghz else worst.slowdown
        trace, bursts = profile.clock, profile.bursts
        self.clock = LiveClock(trace, recovery * 1e9) if trace and trace.ghz else None
        self.bursts = BurstFindings(profile, bursts, recovery * 1e6) if bursts else None
        self.burst_functions = self.bursts.functions if self.bursts else []
        self.suspects = self._suspects()

    def weight_of(self, *events: str) -> Amount:
        return total(self.events[e].whole for e in events if e in self.events)

    def lowered_share(self, cpu: tuple[str, int]) -> float:
        """Of one CPU's cycles, if every level was recorded."""
        levels = (level for level in LEVELS if cpu in self.events[level].cpus)
        return regroup((e, self.events[e].cpus[cpu].whole) for e in levels).share(*LOWERED_LEVELS)

    def sampled(self, code: FunctionPart) -> list[Sampled]:
        """In each event. The main one comes first, since only the timer knows a sample's block."""
        events = self.main, *self.events.values(), self.bursts and self.bursts.breakdown
        return [event.sampled[code] for event in events if event and code in event.sampled]

    def caller_of(self, code: FunctionPart) -> Caller | None:
        callers = (each.caller for each in self.sampled(code) if each.caller)
        return min(callers, key=lambda caller: caller.uncertain, default=None)

    @property
    def never_sampled(self) -> list[Function]:
        """A function that was only ever a caller still ran. The highest licenses come first."""
        seen = self.profile.functions.union(row.function for _, row in self.burst_functions)
        unseen = (function for function in self.profile.wide_functions if function not in seen)
        return sorted(unseen, key=lambda function: (-function.license, function.symbol is None))

    def _suspects(self) -> dict[FunctionPart, float]:
        """The code that can lower a license and runs enough to matter, the likeliest first.

        Each has its share of such code's samples or of the bursts, whichever is larger.
        """
        shares, bursts, time = {}, self.bursts, self.main.functions
        if self.slowdowns or meanings.is_notable(self.costly, self.main.whole):
            costly = Sums((c, a) for c, a in self.culprits.items() if self.sampled(c)[0].license)
            shares = {code: costly.share(code) for code in costly}
        if bursts and bursts.share.figure >= NOTABLE_SHARE:
            # One burst in each recovery time already exposes all time, so more add no blame.
            counts = [
                (code, row.count / max((row.per_cpu_second or 0) * bursts.recovery_us / 1e6, 1))
                for code, row in bursts.functions
            ]
            entries = sum(count for _, count in counts) or 1
            for code, count in counts:
                shares[code] = max(shares.get(code, 0), count / entries)
        # Code that also takes time comes before a short helper that is merely entered more often.
        return dict(sorted(shares.items(), key=lambda item: -item[1] - time.share(item[0])))

    def _functions(self, events: list[str], *classes: str) -> Sums[FunctionPart]:
        rows = (row for name in events for row in self.events[name].functions.items())
        return regroup((code, amount) for code, amount in rows if code.code_class in classes)
