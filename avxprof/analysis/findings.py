"""What the events say together: culprits, victims and wide code that never ran."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

from avxkit.host.machine import Host
from avxprof.analysis.amounts import Amount, regroup, total
from avxprof.analysis.breakdown import Breakdown, Caller, CpuKey, FunctionPart, break_down
from avxprof.analysis.caveats import Caveats, caveats_of
from avxprof.analysis.event_meanings import LEVELS, LOWERED_LEVELS, SLOWDOWNS, main_event
from avxprof.profile.model import WIDE_CLASSES, Function, Profile, Source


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

    def weight_of(self, *events: str) -> Amount:
        return total(self.events[e].classes.whole for e in events if e in self.events)

    @property
    def cycles(self) -> Amount | None:
        """All cycles, if every level was recorded."""
        return self.weight_of(*LEVELS) if self.events.keys() >= set(LEVELS) else None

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
        callers = (event.callers[code] for event in self.events.values() if code in event.callers)
        return min(callers, key=lambda caller: caller.uncertain, default=None)


def findings_of(profile: Profile) -> Findings:
    main = main_event(profile)
    events = {name: break_down(profile, samples) for name, samples in profile.events.items()}
    slowdowns = [name for name in SLOWDOWNS if name in events and events[name].functions]
    blamed = _functions(events[name] for name in slowdowns or [main])
    lowered = _functions(events[name] for name in slowdowns if name in LOWERED_LEVELS)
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
    )


def _functions(events: Iterable[Breakdown]) -> dict[FunctionPart, Amount]:
    return regroup(item for event in events for item in event.functions.items())


def _never_sampled(profile: Profile) -> list[Function]:
    """A function that was only ever a caller still ran. The highest licenses come first."""
    seen = {
        frame.function
        for stack in profile.stacks
        for frame in stack.frames
        if frame.function.code_class in WIDE_CLASSES
    }
    unseen = (function for function in profile.wide_functions if function not in seen)
    return sorted(unseen, key=lambda function: (-function.license, function.symbol is None))
