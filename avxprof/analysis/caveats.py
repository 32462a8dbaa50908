"""The reasons to doubt a profile. Every output repeats those that could change its answer."""

from collections import Counter
from collections.abc import Mapping
from itertools import chain
from typing import NamedTuple

from avxkit.console.units import counted, percent
from avxprof.profile.model import UNKNOWN, WIDE_CLASSES, Profile, Stack, is_cut_short

SIMULATED_NOTE = (
    "Simulated: the license events ran on a software PMU, so they count time, not licenses."
)
UNCERTAIN_CALLERS = "[uncertain callers]"
"""The frame drawn between a leaf and callers that may be missing or wrong."""

# A few stacks break in every recording, in start-up code for one.
_NOTABLE_DOUBT = 0.05
_NOTABLE_LOSS = 0.01
# Each thread's last, unfinished timer period is unseen in any recording.
_NOTABLE_UNSEEN, _NOTABLE_UNSEEN_SECONDS = 0.1, 0.02
_FEWEST_WIDE_SAMPLES = 10
_UNCERTAIN = "Uncertain stacks: in {}, callers may be missing or wrong."
_SHORT = f"Short stacks: in {{}}, the outermost callers are {UNKNOWN}."


class Caveats(NamedTuple):
    samples: int
    uncertain: int
    cut_short: int
    unseen: float | None
    """The share of the workload's CPU time that no sample stands for, where that is known."""
    sentences: list[str]
    """Warnings: the doubts that could change the answer."""
    notes: list[str]
    """The other doubts."""
    frames: set[str]
    """The warnings that folded stacks carry as frames, having no other place for them."""


def caveats_of(profile: Profile, shown: Mapping[int, int] | None = None) -> Caveats:
    """`shown` counts samples by stack, for output that leaves some out."""
    columns = [samples.stacks for samples in profile.events.values()]
    samples, lost = sum(map(len, columns)), profile.lost
    doubts = {True: [SIMULATED_NOTE] * profile.simulated, False: []}
    lost_many = lost > _NOTABLE_LOSS * (samples + lost)
    if lost:
        effect = "so the shares may be skewed" if lost_many else "too few to skew the shares"
        doubts[lost_many].append(f"perf lost {counted(lost, 'sample')}, {effect}.")

    time, used, unseen = profile.events.get("time"), profile.cpu_seconds or 0, None
    if used and time and time.unit == "ns":
        unseen = max(0.0, 1 - sum(time.weights) / 1e9 / used)
    if unseen and unseen >= _NOTABLE_UNSEEN and unseen * used >= _NOTABLE_UNSEEN_SECONDS:
        cause = "Short-lived threads are the usual cause"
        if profile.short_threads:
            cause += f": {profile.short_threads:,} ended before the timer could sample them"
        doubts[True].append(
            f"Unseen time: no sample stands for {percent(unseen)} of the {used:,.2f} s of CPU time "
            f"that the workload used, and the shares are of the rest. {cause}."
        )

    counts = Counter(chain(*columns)) if shown is None else shown
    stacks = [(profile.stacks[index], count) for index, count in counts.items()]
    uncertain = _count([(stack, count) for stack, count in stacks if stack.uncertain])
    cut_short = _count([(stack, count) for stack, count in stacks if is_cut_short(stack)])
    for (part, wide_part), wording in ((uncertain, _UNCERTAIN), (cut_short, _SHORT)):
        (whole, wide_whole), noun = _count(stacks), "sample"
        # A doubt also matters if it covers much of the wide code, however little that is.
        covers_wide = wide_part >= max(_FEWEST_WIDE_SAMPLES, _NOTABLE_DOUBT * wide_whole)
        if covers_wide and part < _NOTABLE_DOUBT * whole:
            part, whole, noun = wide_part, wide_whole, "wide sample"
        if part:
            amount = f"{part:,} of {counted(whole, noun)} ({percent(part / whole)})"
            doubts[part >= _NOTABLE_DOUBT * whole].append(wording.format(amount))

    for name, event in profile.events.items():
        if event.throttled:
            doubts[event.throttled >= _NOTABLE_DOUBT].append(
                f"The kernel limited the sampling rate of {name}, so {percent(event.throttled)} "
                "of its weight is extrapolated."
            )
        if event.running < 1:
            doubts[1 - event.running >= _NOTABLE_DOUBT].append(
                f"{name} shared its counter and ran for {percent(event.running)} of the time, "
                "so the rest of its weight is extrapolated."
            )
    frames = {"[simulated]"} if profile.simulated else set()
    frames |= {"[samples lost]"} if lost_many else set()
    return Caveats(samples, uncertain[0], cut_short[0], unseen, doubts[True], doubts[False], frames)


def _count(stacks: list[tuple[Stack, int]]) -> tuple[int, int]:
    """All their samples, and the wide ones."""
    return sum(n for _, n in stacks), sum(n for s, n in stacks if s.code_class in WIDE_CLASSES)
