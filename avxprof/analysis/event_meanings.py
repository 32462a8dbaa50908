"""What a profile's events mean to a reader, and which one to show."""

from avxkit.console.errors import AvxkitError
from avxprof.profile.model import CodeClass, Function, Profile

LEVELS = ("lvl0", "lvl1", "lvl2")
LOWERED_LEVELS = ("lvl2", "lvl1")
SLOWDOWNS = ("throttle", *LOWERED_LEVELS)
LICENSE_EVENTS = (*SLOWDOWNS, "lvl0")

_HIGHEST_LICENSE = {"zmm": 2, "ymm": 1}
_MEANINGS = {
    "throttle": "Cycles throttled while the license changes",
    "lvl2": "Cycles at license 2",
    "lvl1": "Cycles at license 1",
    "lvl0": "Cycles at license 0",
    "time": "Time",
}


def meaning(event: str) -> str:
    return _MEANINGS.get(event, f"Samples of {event}")


def choose_event(profile: Profile, requested: str | None = None) -> str:
    """The requested event, or else the one that best shows what slows the core."""
    if requested is None:
        return _first_sampled(profile, *SLOWDOWNS, "time")
    if requested not in profile.events:
        known = ", ".join(profile.events)
        raise AvxkitError(f"the profile has no event '{requested}'. Choose one of: {known}.")
    return requested


def main_event(profile: Profile) -> str:
    """The event that best shows all that ran."""
    return _first_sampled(profile, "time")


def highest_license(function: Function, code_class: CodeClass) -> int:
    """The highest license that this part of a function can ask of a Skylake-SP."""
    return min(function.license, _HIGHEST_LICENSE.get(code_class, 0))


def _first_sampled(profile: Profile, *preferred: str) -> str:
    for event in (*preferred, *profile.events):
        if event in profile.events and len(profile.events[event].weights):
            return event
    raise AvxkitError("the profile has no samples. Record again while the workload is busy.")
