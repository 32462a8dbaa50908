"""The cross-filter: of one event's samples, keep those that the scan finds in wide code.

A THROTTLE sample can land after the wide burst that caused it has ended. If the scan finds no
wide instruction where it landed, that code cannot be the cause.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from avxkit.console.units import counted, percent
from avxprof.analysis.amounts import Amount, regroup, tally, total
from avxprof.analysis.event_meanings import (
    BURSTS,
    CAUSE_NAMES,
    LOWERED_LEVELS,
    events_and_bursts,
    whole_of,
)
from avxprof.profile.model import CODE_CLASSES, WIDE_CLASSES, Profile, Stack, unscanned_cause

Keep = Literal["wide", "unscanned", "all"]

KEPT_CLASSES = {
    "wide": WIDE_CLASSES,
    "unscanned": (*WIDE_CLASSES, "unscanned"),
    "all": CODE_CLASSES,
}
KEPT_NAMES = {"wide": "wide code", "unscanned": "wide or unscanned code", "all": "all code"}
_SCALAR, _PACKED = "scalar code", "128-bit code"


@dataclass(frozen=True)
class Filtered:
    event: str
    keep: Keep
    kept: Mapping[tuple[int, int], Amount]
    """By index into Profile.stacks and index into Profile.processes."""
    hidden: Mapping[str, Amount]
    """By the kind of code, in words."""
    whole: Amount
    user_only: bool

    @property
    def summary(self) -> str:
        samples = counted(self.whole.samples, "sample")
        if self.event == BURSTS:
            return (
                f"Showing about {self.whole.weight:,} entries into code that can lower a license, "
                f"estimated from {samples}. A frame's width is its number of entries, not its time."
            )
        shown = total(self.kept.values())
        sentence = (
            f"Showing {KEPT_NAMES[self.keep]}{' only' * (self.keep == 'wide')}: "
            f"{percent(shown.share_of(self.whole))} of the "
            f"{whole_of(self.event, user_only=self.user_only)} ({shown.samples:,} of {samples})."
        )
        hidden = ", ".join(
            f"{percent(amount.share_of(self.whole))} {kind}{_role(self.event, kind)}"
            for kind, amount in self.hidden.items()
        )
        return f"{sentence} Hidden: {hidden}." if hidden else sentence


def cross_filter(profile: Profile, event: str, keep: Keep = "wide") -> Filtered:
    samples = events_and_bursts(profile)[event]
    amounts = tally(zip(samples.stacks, samples.processes, strict=True), samples.weights)
    kept, hidden = {}, []
    for (index, process), amount in amounts.items():
        if (stack := profile.stacks[index]).code_class in KEPT_CLASSES[keep]:
            kept[index, process] = amount
        else:
            hidden.append((_kind(stack), amount))
    return Filtered(event, keep, kept, regroup(hidden), total(amounts.values()), profile.user_only)


def _kind(stack: Stack) -> str:
    if stack.code_class == "scalar":
        return _PACKED if stack.is_packed else _SCALAR
    return f"unscanned {CAUSE_NAMES[unscanned_cause(stack.frames[0].function.object)]}"


def _role(event: str, kind: str) -> str:
    if kind not in (_SCALAR, _PACKED):
        return ""
    if event == "throttle":
        return " (false positives)"
    return " (the victims, which --keep all shows)" if event in LOWERED_LEVELS else ""
