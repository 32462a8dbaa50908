"""What the events say together: culprits, victims, bursts and wide code that never ran."""

from typing import NamedTuple

from avxkit.host.frequencies import RECOVERY_SECONDS, Frequencies
from avxkit.host.machine import Host
from avxkit.host.slowdown import Slowdown, slowdown_of
from avxprof.analysis import event_meanings as meanings
from avxprof.analysis.amounts import Amount, regroup, total
from avxprof.analysis.breakdown import Breakdown, Caller, FunctionPart, Sampled
from avxprof.analysis.caveats import caveats_of
from avxprof.analysis.event_meanings import LEVELS, LOWERED_LEVELS, NOTABLE_SHARE
from avxprof.analysis.exposure import exposing_bursts, exposure_of
from avxprof.analysis.fleet import fleet_of
from avxprof.analysis.live_clock import live_clock
from avxprof.profile.model import WIDE_CLASSES, BurstFunction, Bursts, Exposure, Function, Profile

_NEXT_TO_ALL = 0.9


class BurstFindings(NamedTuple):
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


class Findings:
    def __init__(self, profile: Profile, ghz: Frequencies | None = None) -> None:
        """`ghz` replaces what is known of the recorded host's frequencies."""
        self.source, self.seconds, self.user_only = (
            profile.source,
            profile.seconds,
            profile.user_only,
        )
        self.caveats, self.why_no_bursts = caveats_of(profile), meanings.why_no_bursts(profile)
        self.main_event = meanings.main_event(profile)
        self.events = {name: Breakdown(profile, some) for name, some in profile.events.items()}
        self.main = self.events[self.main_event]
        self.whole = meanings.whole_of(self.main_event, user_only=profile.user_only)
        """What the main event's shares are shares of, such as "CPU time"."""
        self.cycles = self.weight_of(*LEVELS) if self.events.keys() >= set(LEVELS) else None
        self.costly = total(amount for level, amount in self.main.licenses.items() if level)
        """The main event's samples in code that can lower a license."""
        self.slowdowns = [name for name in meanings.SLOWDOWNS if self.weight_of(name).samples]
        self.culprits = self._functions(self.slowdowns or [self.main_event], *WIDE_CLASSES)
        self.victims = self._functions([e for e in self.slowdowns if e in LOWERED_LEVELS], "scalar")
        self.never_sampled = _never_sampled(profile)
        self.host, known = _worst_host(profile)
        recovery = known.recovery_seconds if known else RECOVERY_SECONDS
        self.slowdown = Slowdown("given", ghz, recovery) if ghz else known
        self.clock = live_clock(profile.clock, recovery) if profile.clock else None
        self.fleet = fleet_of(profile, self.main)
        self.bursts: BurstFindings | None = None
        if bursts := profile.bursts:
            exposure = exposure_of(profile, bursts, recovery * 1e6)
            self.bursts = BurstFindings(bursts, *exposure, Breakdown(profile, bursts.samples))

    def weight_of(self, *events: str) -> Amount:
        return total(self.events[e].classes.whole for e in events if e in self.events)

    def lowered_share(self, cpu: tuple[str, int]) -> float:
        """Of one CPU's cycles, if every level was recorded."""
        cycles = {e: self.events[e].cpus[cpu].whole for e in LEVELS if cpu in self.events[e].cpus}
        lowered = total(cycles[level] for level in LOWERED_LEVELS if level in cycles)
        return lowered.share_of(total(cycles.values()))

    def sampled(self, code: FunctionPart) -> list[Sampled]:
        """In each event. The main one comes first, since only the timer knows a sample's block."""
        events = self.main, *self.events.values(), self.bursts and self.bursts.breakdown
        return [event.sampled[code] for event in events if event and code in event.sampled]

    def caller_of(self, code: FunctionPart) -> Caller | None:
        callers = (each.caller for each in self.sampled(code) if each.caller)
        return min(callers, key=lambda caller: caller.uncertain, default=None)

    def suspects(self) -> dict[FunctionPart, float]:
        """The code that can lower a license and runs enough to matter, the likeliest first.

        Each has its share of such code's samples or of the bursts, whichever is larger.
        """
        costly = {code: a for code, a in self.culprits.items() if self.sampled(code)[0].license}
        sampled = total(costly.values())
        shares = {}
        if self.slowdowns or meanings.is_notable(self.costly, self.main.classes.whole):
            shares = {code: amount.share_of(sampled) for code, amount in costly.items()}
        if self.bursts and self.bursts.exposure.after_any >= NOTABLE_SHARE:
            recovery_us = self.bursts.exposure.recovery_us
            counts = [(c, exposing_bursts(row, recovery_us)) for c, row in self.bursts.functions]
            entries = sum(count for _, count in counts) or 1
            for code, count in counts:
                shares[code] = max(shares.get(code, 0), count / entries)
        # Code that also takes time comes before a short helper that is merely entered more often.
        return dict(sorted(shares.items(), key=lambda item: -item[1] - self.main.share_in(item[0])))

    def _functions(self, events: list[str], *classes: str) -> dict[FunctionPart, Amount]:
        rows = (row for name in events for row in self.events[name].functions.items())
        return regroup((code, amount) for code, amount in rows if code.code_class in classes)


def _worst_host(profile: Profile) -> tuple[Host, Slowdown | None]:
    """Of the hosts that ran code which can lower a license, the one that loses most by it."""
    hosts = dict.fromkeys(process.host for process in profile.processes)
    if len(hosts) > 1:
        costly = list(map(meanings.license_of, profile.stacks))
        events = meanings.events_and_bursts(profile).values()
        rows = (row for e in events for row in zip(e.stacks, e.processes, strict=True))
        threads = {thread for stack, thread in rows if costly[stack]}
        hosts = dict.fromkeys(profile.processes[p].host for p in sorted(threads)) or hosts
    return max(
        ((host, slowdown_of(host, profile.slowdowns.get(host.name))) for host in hosts),
        # An unknown drop is worse than none.
        key=lambda pair: (pair[1].drop(2) if pair[1] else 0, pair[1] is None),
    )


def _never_sampled(profile: Profile) -> list[Function]:
    """A function that was only ever a caller still ran. The highest licenses come first."""
    functions = (frame.function for stack in profile.stacks for frame in stack.frames)
    seen = {function for function in functions if function.code_class in WIDE_CLASSES}
    seen.update(row.function for row in (profile.bursts.functions if profile.bursts else ()))
    unseen = (function for function in profile.wide_functions if function not in seen)
    return sorted(unseen, key=lambda function: (-function.license, function.symbol is None))
