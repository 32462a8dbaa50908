"""What the events say together: culprits, victims, bursts and wide code that never ran."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from avxkit.host.frequencies import RECOVERY_SECONDS, Frequencies
from avxkit.host.machine import Host
from avxkit.host.slowdown import Slowdown, slowdown_of
from avxprof.analysis.amounts import NOTHING, Amount, regroup, total
from avxprof.analysis.breakdown import Breakdown, Caller, CpuKey, FunctionPart, break_down
from avxprof.analysis.caveats import Caveats, caveats_of
from avxprof.analysis.event_meanings import (
    LEVELS,
    LOWERED_LEVELS,
    NOTABLE_SHARE,
    SLOWDOWNS,
    events_and_bursts,
    is_notable,
    license_of,
    main_event,
    whole_of,
    why_no_bursts,
)
from avxprof.analysis.exposure import exposing_bursts, exposure_of
from avxprof.analysis.fleet import HostSummary, fleet_of
from avxprof.analysis.live_clock import LiveClock, live_clock
from avxprof.analysis.whereabouts import Whereabouts
from avxprof.profile.model import (
    WIDE_CLASSES,
    BurstFunction,
    Bursts,
    Exposure,
    Function,
    Profile,
    Source,
)

_NEXT_TO_ALL = 0.9


@dataclass(frozen=True)
class BurstFindings:
    recorded: Bursts
    exposure: Exposure
    """At this host's recovery time."""
    low: Exposure | None
    high: Exposure | None
    """Its range, unless the profile is from before there were trials."""
    breakdown: Breakdown

    @property
    def exposed(self) -> float | None:
        """None if the range runs from next to nothing to next to all."""
        low, high = (bound.after_any if bound else 0 for bound in (self.low, self.high))
        return None if low < NOTABLE_SHARE and high > _NEXT_TO_ALL else self.exposure.after_any

    def loss_on(self, slowdown: Slowdown) -> float | None:
        return None if self.exposed is None else self.exposure.loss(slowdown)

    @property
    def functions(self) -> list[tuple[FunctionPart, BurstFunction]]:
        """Each with the part that most of its bursts entered."""
        parts = {code.function: code for code in reversed(list(self.breakdown.functions))}
        return [
            (parts.get(row.function) or FunctionPart(row.function, row.function.code_class), row)
            for row in self.recorded.functions
        ]


@dataclass(frozen=True)
class Findings:
    source: Source
    caveats: Caveats
    seconds: float
    user_only: bool
    hosts: Sequence[Host]
    events: Mapping[str, Breakdown]
    main_event: str
    slowdowns: Sequence[str]
    """Those of throttle, lvl2 and lvl1 that have samples."""
    culprits: Mapping[FunctionPart, Amount]
    """Wide code, by its weight under the slowdowns or, with none, under the main event."""
    victims: Mapping[FunctionPart, Amount]
    """Scalar code, by its cycles at a lowered license."""
    never_sampled: Sequence[Function]
    host: Host
    """Of the hosts that ran code which can lower a license, the one that loses most by it."""
    slowdown: Slowdown | None
    """That host's, if it is known."""
    bursts: BurstFindings | None
    why_no_bursts: str
    clock: LiveClock | None
    fleet: Sequence[HostSummary]

    @property
    def main(self) -> Breakdown:
        return self.events[self.main_event]

    @property
    def whole(self) -> str:
        """What the main event's shares are shares of, such as "CPU time"."""
        return whole_of(self.main_event, user_only=self.user_only)

    def weight_of(self, *events: str) -> Amount:
        return total(self.events[e].classes.whole for e in events if e in self.events)

    @property
    def cycles(self) -> Amount | None:
        """All cycles, if every level was recorded."""
        return self.weight_of(*LEVELS) if self.events.keys() >= set(LEVELS) else None

    @property
    def costly(self) -> Amount:
        """The main event's samples in code that can lower a license."""
        return total(amount for level, amount in self.main.licenses.items() if level)

    def lowered_share(self, cpu: CpuKey) -> float:
        """Of one CPU's cycles, if every level was recorded."""
        cycles = {
            level: self.events[level].cpus[cpu].whole
            for level in LEVELS
            if cpu in self.events[level].cpus
        }
        lowered = total(cycles[level] for level in LOWERED_LEVELS if level in cycles)
        return lowered.share_of(total(cycles.values()))

    def caller_of(self, code: FunctionPart) -> Caller | None:
        callers = (event.callers[code] for event in self._breakdowns if code in event.callers)
        return min(callers, key=lambda caller: caller.uncertain, default=None)

    def license_of(self, code: FunctionPart) -> int:
        """By the timer's samples where there are some, since only they know their block."""
        return next(e.license_of[code] for e in self._breakdowns if code in e.license_of)

    def whereabouts_of(self, code: FunctionPart) -> Whereabouts | None:
        """By the event that has the most samples of it."""
        found = (event.whereabouts[code] for event in self._breakdowns if code in event.whereabouts)
        return max(found, key=lambda whereabouts: whereabouts.whole.samples, default=None)

    def suspects(self) -> dict[FunctionPart, float]:
        """The code that can lower a license and runs enough to matter, the likeliest first.

        Each has its share of such code's samples or of the bursts, whichever is larger.
        """
        costly = {code: a for code, a in self.culprits.items() if self.license_of(code)}
        sampled = total(costly.values())
        shares = {}
        if self.slowdowns or is_notable(self.costly, self.main.classes.whole):
            shares = {code: amount.share_of(sampled) for code, amount in costly.items()}
        if self.bursts and self.bursts.exposure.after_any >= NOTABLE_SHARE:
            recovery_us = self.bursts.exposure.recovery_us
            counts = [
                (code, exposing_bursts(row, recovery_us)) for code, row in self.bursts.functions
            ]
            entries = sum(count for _, count in counts) or 1
            for code, count in counts:
                shares[code] = max(shares.get(code, 0), count / entries)
        # Code that also takes time comes before a short helper that is merely entered more often.
        order = {
            c: share + self.main.share(self.main.functions.get(c, NOTHING))
            for c, share in shares.items()
        }
        return dict(sorted(shares.items(), key=lambda item: -order[item[0]]))

    @property
    def _breakdowns(self) -> list[Breakdown]:
        return [self.main, *self.events.values(), *([self.bursts.breakdown] if self.bursts else [])]


def findings_of(profile: Profile, ghz: Frequencies | None = None) -> Findings:
    """`ghz` replaces what is known of the recorded host's frequencies."""
    main = main_event(profile)
    events = {name: break_down(profile, samples) for name, samples in profile.events.items()}
    slowdowns = [name for name in SLOWDOWNS if name in events and events[name].functions]
    blamed = _functions(events[name] for name in slowdowns or [main])
    lowered = _functions(events[name] for name in slowdowns if name in LOWERED_LEVELS)
    host, slowdown = _worst_host(profile)
    recovery = slowdown.recovery_seconds if slowdown else RECOVERY_SECONDS
    return Findings(
        source=profile.source,
        caveats=caveats_of(profile),
        seconds=profile.seconds,
        user_only=profile.user_only,
        hosts=list(dict.fromkeys(process.host for process in profile.processes)),
        events=events,
        main_event=main,
        slowdowns=slowdowns,
        culprits={code: amount for code, amount in blamed.items() if code.is_wide},
        victims={code: amount for code, amount in lowered.items() if code.code_class == "scalar"},
        never_sampled=_never_sampled(profile),
        host=host,
        slowdown=Slowdown("given", ghz, recovery) if ghz else slowdown,
        bursts=_bursts(profile, recovery),
        why_no_bursts=why_no_bursts(profile),
        clock=live_clock(profile.clock, recovery) if profile.clock else None,
        fleet=fleet_of(profile, events[main]),
    )


def _functions(events: Iterable[Breakdown]) -> dict[FunctionPart, Amount]:
    return regroup(item for event in events for item in event.functions.items())


def _bursts(profile: Profile, recovery_seconds: float) -> BurstFindings | None:
    if not (bursts := profile.bursts):
        return None
    exposure = exposure_of(profile, bursts, recovery_seconds * 1e6)
    return BurstFindings(bursts, *exposure, break_down(profile, bursts.samples))


def _worst_host(profile: Profile) -> tuple[Host, Slowdown | None]:
    hosts = dict.fromkeys(process.host for process in profile.processes)
    if len(hosts) > 1:
        costly = [license_of(stack) for stack in profile.stacks]
        events = events_and_bursts(profile).values()
        threads = {
            p for e in events for s, p in zip(e.stacks, e.processes, strict=True) if costly[s]
        }
        hosts = dict.fromkeys(profile.processes[p].host for p in sorted(threads)) or hosts
    return max(
        ((host, slowdown_of(host, profile.slowdowns.get(host.name))) for host in hosts),
        # An unknown drop is worse than none.
        key=lambda pair: (pair[1].drop(2) if pair[1] else 0, pair[1] is None),
    )


def _never_sampled(profile: Profile) -> list[Function]:
    """A function that was only ever a caller still ran. The highest licenses come first."""
    seen = {
        frame.function
        for stack in profile.stacks
        for frame in stack.frames
        if frame.function.code_class in WIDE_CLASSES
    }
    seen.update(row.function for row in (profile.bursts.functions if profile.bursts else ()))
    unseen = (function for function in profile.wide_functions if function not in seen)
    return sorted(unseen, key=lambda function: (-function.license, function.symbol is None))
