"""Why hot code is no wider or no faster, each reason in a sentence with the next step."""

from avxprof.analysis.missed.fallbacks import Fallbacks
from avxprof.analysis.missed.hot_code import HotCode, Missed
from avxprof.analysis.missed.loops import loops
from avxprof.analysis.missed.slow_calls import dirty, intrinsics
from avxprof.profile.model import Profile

__all__ = ["Missed", "missed_in"]


def missed_in(profile: Profile) -> list[Missed] | None:
    """The largest first. None if the profile holds nothing about the binaries."""
    if not (inspection := profile.inspection):
        return None
    hot_code = HotCode(profile, inspection)
    found: list[Missed] = []
    for missed in (*intrinsics(hot_code), *Fallbacks(hot_code), *dirty(hot_code), *loops(hot_code)):
        # A fallback is meant to be narrow, and a loop of calls to intrinsics cannot be vectorized.
        explained = {f for earlier in found for f in (earlier.function, *earlier.others)}
        is_news = missed.kind == "dirty-upper" or missed.function not in explained
        if is_news and missed.share >= hot_code.least_share:
            found.append(missed)
    return sorted(found, key=lambda missed: -missed.share)
