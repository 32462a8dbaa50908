"""What a profile's events mean to a reader, and which one to show."""

from collections.abc import Mapping

from avxkit.console.errors import AvxkitError
from avxkit.host.frequencies import RECOVERY_SECONDS
from avxprof.analysis.amounts import Amount, time_by
from avxprof.profile.model import WIDE_CLASSES, Profile, Samples, Stack, exposure_at

LEVELS = ("lvl0", "lvl1", "lvl2")
LOWERED_LEVELS = ("lvl2", "lvl1")
SLOWDOWNS = ("throttle", *LOWERED_LEVELS)
BURSTS = "bursts"
_NOT_OUR_RECORDING = "perf or an older avxprof made this recording. `avxprof record` watches them"
CAUSE_NAMES = {
    "kernel": "kernel code",
    "jit": "JIT code",
    "missing": "code of missing or changed files",
}

NOTABLE_SHARE = 0.01
"""Of CPU time. Less than this is next to none."""
_FEWEST_SAMPLES, _SHARE_NEEDING_NO_COUNT = 10, 0.1

_HIGHEST_LICENSE = {"zmm": 2, "ymm": 1}


def whole_of(profile: Profile, event: str) -> str:
    """What this event's shares are shares of."""
    whole = {"time": "CPU time", BURSTS: "bursts"}.get(event, f"{event} samples")
    return f"user-mode {whole}" if profile.user_only and event != BURSTS else whole


def events_and_bursts(profile: Profile) -> Mapping[str, Samples]:
    """All that can be drawn."""
    return {**profile.events, BURSTS: profile.bursts.samples} if profile.bursts else profile.events


def choose_event(profile: Profile, requested: str | None = None, *, wide_only: bool = True) -> str:
    """The requested event, or else the one that best shows what slows the core.

    Bursts are all wide, so they are no choice for someone who asks for other code too.
    """
    if requested is None:
        event = _first_sampled(profile, *SLOWDOWNS, "time")
        return BURSTS if wide_only and event == "time" and _only_bursts_show_it(profile) else event
    if requested not in events_and_bursts(profile):
        missing = f"no bursts, because {why_no_bursts(profile)}" if requested == BURSTS else ""
        raise AvxkitError(
            f"the profile has {missing or f'no event {requested!r}'}. "
            f"Choose one of: {', '.join(events_and_bursts(profile))}."
        )
    return requested


def main_event(profile: Profile) -> str:
    """The event that best shows all that ran."""
    return _first_sampled(profile, "time")


def why_no_bursts(profile: Profile) -> str:
    return profile.bursts_obstacle or _NOT_OUR_RECORDING


def license_of(stack: Stack) -> int:
    """The most that the sampled block, or else its function, can ask of a Skylake-SP."""
    if stack.block:
        return stack.block.license
    return min(stack.function.license, _HIGHEST_LICENSE.get(stack.code_class, 0))


def is_notable(part: Amount, whole: Amount) -> bool:
    """A handful of stray samples is not."""
    least = NOTABLE_SHARE if part.samples >= _FEWEST_SAMPLES else _SHARE_NEEDING_NO_COUNT
    return part.share_of(whole) >= least


def _only_bursts_show_it(profile: Profile) -> bool:
    if not profile.bursts or not len(profile.bursts.samples.weights):
        return False
    licenses = time_by(profile, license_of)
    if is_notable(licenses.amount(1, 2), licenses.whole):
        return False
    exposed = exposure_at(profile.bursts.exposures, RECOVERY_SECONDS * 1e6).after_any
    classes = time_by(profile, lambda stack: stack.code_class)
    return exposed >= NOTABLE_SHARE or classes.keys().isdisjoint(WIDE_CLASSES)


def _first_sampled(profile: Profile, *preferred: str) -> str:
    for event in (*preferred, *profile.events):
        if event in profile.events and len(profile.events[event].weights):
            return event
    raise AvxkitError("the profile has no samples. Record again while the workload is busy.")
