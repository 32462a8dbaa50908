"""The cross-filter: of one event's samples, keep those that the scan finds in wide code.

A THROTTLE sample can land after the wide burst that caused it has ended. If the scan finds no
wide instruction where it landed, that code cannot be the cause.
"""

from typing import Literal

from avxkit.console.units import counted, percent
from avxprof.analysis import event_meanings as meanings
from avxprof.analysis.amounts import regroup, tally, total
from avxprof.profile.model import CODE_CLASSES, WIDE_CLASSES, Profile, Stack, unscanned_cause

Keep = Literal["wide", "unscanned", "all"]

KEPT = {
    "wide": (WIDE_CLASSES, "wide code"),
    "unscanned": ((*WIDE_CLASSES, "unscanned"), "wide or unscanned code"),
    "all": (CODE_CLASSES, "all code"),
}


class CrossFilter:
    def __init__(self, profile: Profile, event: str, keep: Keep = "wide") -> None:
        samples, stacks = meanings.events_and_bursts(profile)[event], profile.stacks
        amounts = tally(zip(samples.stacks, samples.processes, strict=True), samples.weights)
        self.event, self._keep, (classes, self.name) = event, keep, KEPT[keep]
        self.kept = {key: a for key, a in amounts.items() if stacks[key[0]].code_class in classes}
        """By index into Profile.stacks and index into Profile.processes."""
        hidden = ((stacks[key[0]], a) for key, a in amounts.items() if key not in self.kept)
        self.hidden = regroup((self._kind(stack), amount) for stack, amount in hidden)
        """By the kind of code, in words."""
        self.whole = total(amounts.values())
        self._whole_name = meanings.whole_of(profile, event)

    @property
    def summary(self) -> str:
        samples, shown = counted(self.whole.samples, "sample"), total(self.kept.values())
        if self.event == meanings.BURSTS:
            return (
                f"Showing about {self.whole.weight:,} entries into code that can lower a license, "
                f"estimated from {samples}. A frame's width is its number of entries, not its time."
            )
        hidden = (f"{percent(a.share_of(self.whole))} {kind}" for kind, a in self.hidden.items())
        return (
            f"Showing {self.name}{' only' * (self._keep == 'wide')}: "
            f"{percent(shown.share_of(self.whole))} of the {self._whole_name} "
            f"({shown.samples:,} of {samples})."
        ) + f" Hidden: {', '.join(hidden)}." * bool(self.hidden)

    @property
    def why_empty(self) -> str:
        if not total(self.hidden.values()).weight:
            return f"Nothing to draw: {self.event} counted nothing. Choose another --event."
        return (
            f"Nothing to draw: no {self.event} sample is in {self.name}. --keep all draws the rest."
        )

    def _kind(self, stack: Stack) -> str:
        if stack.code_class != "scalar":
            cause = unscanned_cause(stack.function.object)
            return f"unscanned {meanings.CAUSE_NAMES[cause]}"
        kind = "128-bit code" if stack.is_packed else "scalar code"
        if self.event in meanings.LOWERED_LEVELS:
            return f"{kind} (the victims, which --keep all shows)"
        return kind + " (false positives)" * (self.event == "throttle")
