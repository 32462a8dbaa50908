"""What changed between two profiles, by function. They may be of different builds."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from avxkit.console.errors import AvxkitError
from avxkit.console.units import percent
from avxprof.analysis.amounts import regroup
from avxprof.analysis.breakdown import Breakdown, FunctionPart
from avxprof.analysis.builds import NAMELESS, CommonNames
from avxprof.analysis.findings import Findings, findings_of
from avxprof.profile.model import WIDE_CLASSES, CodeClass, Profile, exposure_at

_STANDARD_ERRORS = 3
# Two runs of one program differ by this much, however many samples they have.
_SMALLEST_CHANGE = 0.01
_RATE_FACTOR, _LOWEST_RATE = 1.5, 10


class _Key(NamedTuple):
    file: str
    name: str


@dataclass(frozen=True)
class Side:
    """A function in one of the profiles."""

    shares: dict[CodeClass, float]
    """Of all samples, heaviest first."""
    per_second: float | None
    """Its bursts, if both profiles watched for them."""

    @property
    def share(self) -> float:
        return sum(self.shares.values())


@dataclass(frozen=True)
class FunctionChange:
    file: str
    name: str
    old: Side
    new: Side
    is_clear: bool
    """It is more than sampling noise."""

    @property
    def is_wide(self) -> bool:
        sides = (self.old, self.new)
        return any(side.per_second or side.shares.keys() & set(WIDE_CLASSES) for side in sides)


@dataclass(frozen=True)
class Changes:
    conclusion: str
    old: Findings
    exposed: float | None
    """The old profile's, at the new one's recovery time."""
    functions: Sequence[FunctionChange]
    """Clear changes first, wide code before scalar, and then the largest."""


def changes_between(before: Profile, after: Profile, new: Findings) -> Changes:
    old, names = findings_of(before), CommonNames(before, after)
    if old.main_event != new.main_event:
        raise AvxkitError(
            f"the baseline samples {old.main_event} and the profile {new.main_event}, so their "
            "shares do not compare. Record both with `avxprof record`."
        )
    watched = bool(old.bursts and new.bursts)
    sides = [_sides(findings, names, watched=watched) for findings in (old, new)]
    absent, functions = Side({}, 0.0 if watched else None), []
    for key in {**sides[1], **sides[0]}:
        was, now = (side.get(key, absent) for side in sides)
        is_clear = _rate_changed(was, now) or any(
            _differ(old.main, was.shares.get(name, 0), new.main, now.shares.get(name, 0))
            for name in {**was.shares, **now.shares}
        )
        functions.append(FunctionChange(*key, was, now, is_clear))
    functions.sort(key=lambda f: (not f.is_clear, not f.is_wide, -_distance(f)))
    exposed = None
    if before.bursts and new.bursts:
        exposed = exposure_at(before.bursts.exposures, new.bursts.exposure.recovery_us).after_any
    return Changes(_conclusion(old, new, exposed), old, exposed, functions)


def _sides(findings: Findings, names: CommonNames, *, watched: bool) -> dict[_Key, Side]:
    def key_of(code: FunctionPart) -> _Key:
        """Across builds, a nameless function is known by its caller."""
        name = names.name(code.function)
        if name == NAMELESS and (caller := findings.caller_of(code)):
            name += f" under {caller.name}"
        return _Key(names.file(code.function), name)

    main = findings.main
    shares: dict[_Key, dict[CodeClass, float]] = {}
    parts = regroup(((key_of(code), code.code_class), a) for code, a in main.functions.items())
    for (key, code_class), amount in parts.items():
        shares.setdefault(key, {})[code_class] = main.share(amount)
    rates: dict[_Key, float] = {}
    for code, row in findings.bursts.functions if findings.bursts and watched else ():
        rates[key_of(code)] = rates.get(key_of(code), 0) + row.per_second
    return {
        key: Side(shares.get(key, {}), rates.get(key, 0.0) if watched else None)
        for key in (*shares, *rates)
    }


def _distance(change: FunctionChange) -> float:
    old, new = change.old.shares, change.new.shares
    return sum(abs(new.get(name, 0) - old.get(name, 0)) for name in {**old, **new})


def _differ(old: Breakdown, was: float, new: Breakdown, now: float) -> bool:
    first, second = old.classes.whole.samples, new.classes.whole.samples
    pooled = min(1.0, (was * first + now * second) / (first + second))
    error = math.sqrt(pooled * (1 - pooled) * (1 / first + 1 / second))
    return abs(now - was) > max(_SMALLEST_CHANGE, _STANDARD_ERRORS * error)


def _rate_changed(old: Side, new: Side) -> bool:
    low, high = sorted((old.per_second or 0, new.per_second or 0))
    return high > max(_LOWEST_RATE, _RATE_FACTOR * low)


def _conclusion(old: Findings, new: Findings, exposed: float | None) -> str:
    moves = []
    for name in WIDE_CLASSES:
        was, now = old.main.classes.share(name), new.main.classes.share(name)
        if _differ(old.main, was, new.main, now):
            verb = "rose" if now > was else "fell"
            moves.append(f"{name} code {verb} from {percent(was)} to {percent(now)}")
    if moves:
        sentences = [f"Against the baseline, {' and '.join(moves)} of the {new.whole}."]
    else:
        then, since = (percent(each.main.classes.share(*WIDE_CLASSES)) for each in (old, new))
        sentences = [
            f"Against the baseline, wide code's share of the {new.whole} did not clearly change: "
            f"{then} then, and {since} now."
        ]
    if exposed is not None and new.bursts:
        since = percent(new.bursts.exposure.after_any)
        sentences.append(f"The exposed share was {percent(exposed)}, and is {since}.")
    elif old.bursts or new.bursts:
        sentences.append("Only one of the two was watched for bursts.")
    if old.user_only != new.user_only:
        sentences.append("Only one of the two sampled the kernel, which shifts all its shares.")
    sentences += (f"In the baseline: {sentence}" for sentence in old.caveats.sentences)
    return " ".join(sentences)
