"""The reasons to doubt a profile, which every output repeats."""

from collections import Counter
from dataclasses import dataclass
from itertools import chain

from avxkit.console.units import counted, percent
from avxprof.profile.model import UNKNOWN, Profile, Stack

SIMULATED_NOTE = (
    "Simulated: the license events ran on a software PMU, so they count time, not licenses."
)
UNCERTAIN_CALLERS = "[uncertain callers]"
"""The frame drawn between a leaf and callers that may be missing or wrong."""


@dataclass(frozen=True)
class Caveats:
    simulated: bool
    lost: int
    uncertain: int
    cut_short: int
    samples: int
    """Of all events."""

    @property
    def sentences(self) -> list[str]:
        sentences = [SIMULATED_NOTE] if self.simulated else []
        if self.lost:
            lost = counted(self.lost, "sample")
            sentences.append(f"perf lost {lost}, so the shares may be skewed.")
        if self.uncertain:
            part = self._part(self.uncertain)
            sentences.append(f"Uncertain stacks: in {part}, callers may be missing or wrong.")
        if self.cut_short:
            part = self._part(self.cut_short)
            sentences.append(f"Short stacks: in {part}, the outermost callers are {UNKNOWN}.")
        return sentences

    def _part(self, samples: int) -> str:
        share = percent(samples / self.samples)
        return f"{samples:,} of {counted(self.samples, 'sample')} ({share})"


def caveats_of(profile: Profile) -> Caveats:
    counts = Counter(chain.from_iterable(samples.stacks for samples in profile.events.values()))
    stacks = [(profile.stacks[index], count) for index, count in counts.items()]
    return Caveats(
        simulated=profile.simulated,
        lost=profile.lost,
        uncertain=sum(count for stack, count in stacks if stack.uncertain),
        cut_short=sum(count for stack, count in stacks if is_cut_short(stack)),
        samples=counts.total(),
    )


def is_cut_short(stack: Stack) -> bool:
    """The callers that it has are right, but the unwinder stopped before the root."""
    has_callers = len(stack.frames) > 1 and not stack.uncertain
    return has_callers and stack.frames[-1].function.name == UNKNOWN
