"""The reasons to doubt a profile. Every output repeats those that could change its answer."""

from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain

from avxkit.console.units import counted, percent
from avxprof.profile.model import UNKNOWN, WIDE_CLASSES, Profile, Stack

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


@dataclass(frozen=True)
class Caveats:
    simulated: bool
    lost: int
    uncertain: int
    cut_short: int
    samples: int
    unseen: float | None
    """The share of the workload's CPU time that no sample stands for, where that is known."""
    sentences: list[str]
    """Warnings: the doubts that could change the answer."""
    notes: list[str]
    """The other doubts."""

    @property
    def lost_many(self) -> bool:
        return _lost_many(self.lost, self.samples)


def caveats_of(profile: Profile, shown: Mapping[int, int] | None = None) -> Caveats:
    """`shown` counts samples by stack, for output that leaves some out."""
    counts = Counter(chain.from_iterable(samples.stacks for samples in profile.events.values()))
    stacks = [(profile.stacks[i], n) for i, n in (counts if shown is None else shown).items()]
    unseen = _unseen_share(profile)
    doubts = [
        *([(True, SIMULATED_NOTE)] if profile.simulated else []),
        *_missing_samples(profile, counts.total(), unseen),
        *_broken_stacks(stacks),
        *_scaled_events(profile),
    ]
    return Caveats(
        simulated=profile.simulated,
        lost=profile.lost,
        uncertain=sum(count for stack, count in stacks if stack.uncertain),
        cut_short=sum(count for stack, count in stacks if is_cut_short(stack)),
        samples=counts.total(),
        unseen=unseen,
        sentences=[sentence for matters, sentence in doubts if matters],
        notes=[sentence for matters, sentence in doubts if not matters],
    )


def is_cut_short(stack: Stack) -> bool:
    """The callers that it has are right, but the unwinder stopped before the root."""
    has_callers = len(stack.frames) > 1 and not stack.uncertain
    return has_callers and stack.frames[-1].function.name == UNKNOWN


def _unseen_share(profile: Profile) -> float | None:
    time = profile.events.get("time")
    if not profile.cpu_seconds or not time or time.unit != "ns":
        return None
    return max(0.0, 1 - sum(time.weights) / 1e9 / profile.cpu_seconds)


def _lost_many(lost: int, samples: int) -> bool:
    return lost > _NOTABLE_LOSS * (samples + lost)


def _missing_samples(
    profile: Profile, samples: int, unseen: float | None
) -> Iterator[tuple[bool, str]]:
    if profile.lost:
        matters = _lost_many(profile.lost, samples)
        effect = "so the shares may be skewed" if matters else "too few to skew the shares"
        yield matters, f"perf lost {counted(profile.lost, 'sample')}, {effect}."
    used = profile.cpu_seconds or 0
    if unseen and unseen >= _NOTABLE_UNSEEN and unseen * used >= _NOTABLE_UNSEEN_SECONDS:
        cause = "Short-lived threads are the usual cause"
        if profile.short_threads:
            cause += f": {profile.short_threads:,} ended before the timer could sample them"
        yield (
            True,
            f"Unseen time: no sample stands for {percent(unseen)} of the {used:,.2f} s of CPU time "
            f"that the workload used, and the shares are of the rest. {cause}.",
        )


def _broken_stacks(stacks: list[tuple[Stack, int]]) -> Iterator[tuple[bool, str]]:
    """A doubt also matters if it covers much of the wide code, however little that is."""
    wide = [(stack, count) for stack, count in stacks if stack.code_class in WIDE_CLASSES]
    for applies, wording in (
        (lambda s: s.uncertain, "Uncertain stacks: in {}, callers may be missing or wrong."),
        (is_cut_short, f"Short stacks: in {{}}, the outermost callers are {UNKNOWN}."),
    ):
        part, whole = _count(stacks, applies)
        wide_part, wide_whole = _count(wide, applies)
        noun, matters = "sample", part >= _NOTABLE_DOUBT * whole
        if not matters and wide_part >= max(_FEWEST_WIDE_SAMPLES, _NOTABLE_DOUBT * wide_whole):
            part, whole, noun, matters = wide_part, wide_whole, "wide sample", True
        if part:
            amount = f"{part:,} of {counted(whole, noun)} ({percent(part / whole)})"
            yield matters, wording.format(amount)


def _count(stacks: list[tuple[Stack, int]], applies: Callable[[Stack], bool]) -> tuple[int, int]:
    return sum(n for stack, n in stacks if applies(stack)), sum(n for _, n in stacks)


def _scaled_events(profile: Profile) -> Iterator[tuple[bool, str]]:
    for name, samples in profile.events.items():
        if samples.throttled:
            yield (
                samples.throttled >= _NOTABLE_DOUBT,
                f"The kernel limited the sampling rate of {name}, so {percent(samples.throttled)} "
                "of its weight is extrapolated.",
            )
        if samples.running < 1:
            yield (
                1 - samples.running >= _NOTABLE_DOUBT,
                f"{name} shared its counter and ran for {percent(samples.running)} of the time, "
                "so the rest of its weight is extrapolated.",
            )
