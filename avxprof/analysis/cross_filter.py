"""The cross-filter: of one event's samples, keep those that the scan cannot call scalar.

A THROTTLE sample can land after the wide burst that caused it has ended. If the scan finds no
wide instruction where it landed, that code cannot be the cause.
"""

from collections.abc import Mapping
from dataclasses import dataclass

from avxkit.console.units import counted, percent
from avxprof.analysis.amounts import NOTHING, Amount, tally, total
from avxprof.analysis.event_meanings import LOWERED_LEVELS
from avxprof.profile.model import Profile


@dataclass(frozen=True)
class Filtered:
    event: str
    kept: Mapping[tuple[int, int], Amount]
    """By index into Profile.stacks and index into Profile.processes."""
    dropped: Amount
    unscanned: Amount
    """Part of what was kept."""
    whole: Amount
    enabled: bool

    @property
    def summary(self) -> str:
        samples = f"Event {self.event}, {counted(self.whole.samples, 'sample')}."
        if not self.enabled:
            return f"{samples} The cross-filter is off, and dropped nothing."
        kept = f" It kept {self.unscanned.samples:,} in unscanned code, which it cannot judge."
        return (
            f"{samples} The cross-filter dropped {self.dropped.samples:,} in scalar code "
            f"({percent(self.dropped.share_of(self.whole))}){_role_of_scalar(self.event)}."
            f"{kept if self.unscanned.samples else ''}"
        )


def cross_filter(profile: Profile, event: str, *, enabled: bool = True) -> Filtered:
    samples = profile.events[event]
    amounts = tally(zip(samples.stacks, samples.processes, strict=True), samples.weights)
    kept, dropped, unscanned = {}, NOTHING, NOTHING
    for (stack, process), amount in amounts.items():
        code_class = profile.stacks[stack].code_class
        if code_class == "unscanned":
            unscanned += amount
        if enabled and code_class == "scalar":
            dropped += amount
        else:
            kept[stack, process] = amount
    return Filtered(event, kept, dropped, unscanned, total(amounts.values()), enabled)


def _role_of_scalar(event: str) -> str:
    if event == "throttle":
        return " as false positives"
    return ": the victims, which --no-filter shows" if event in LOWERED_LEVELS else ""
