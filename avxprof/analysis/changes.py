"""What changed between two profiles, by function. They may be of different builds."""

import math
from collections import defaultdict
from dataclasses import dataclass
from itertools import starmap
from typing import NamedTuple

from avxkit.console.errors import AvxkitError
from avxkit.console.units import percent
from avxprof.analysis.amounts import regroup
from avxprof.analysis.breakdown import FunctionPart
from avxprof.analysis.builds import NAMELESS, CommonNames
from avxprof.analysis.findings import Findings
from avxprof.profile.model import WIDE_CLASSES, CodeClass, exposure_at

_STANDARD_ERRORS = 3
# Two runs of one program differ by this much, however many samples they have.
_SMALLEST_CHANGE = 0.01
_RATE_FACTOR, _LOWEST_RATE = 1.5, 10


@dataclass
class Side:
    """A function in one of the profiles."""

    shares: dict[CodeClass, float]
    """Of all samples, heaviest first."""
    per_second: float | None
    """Its bursts, if both profiles watched for them."""


class FunctionChange(NamedTuple):
    file: str
    name: str
    old: Side
    new: Side
    is_clear: bool
    """It is more than sampling noise."""


class Changes:
    def __init__(self, old: Findings, new: Findings) -> None:
        if old.main_event != new.main_event:
            raise AvxkitError(
                f"the baseline samples {old.main_event} and the profile {new.main_event}, so "
                "their shares do not compare. Record both with `avxprof record`."
            )
        self.old, self._new, self._names = old, new, CommonNames(old.profile, new.profile)
        self.exposed = None
        """The old profile's, at the new one's recovery time."""
        if (bursts := old.profile.bursts) and new.bursts:
            self.exposed = exposure_at(bursts.exposures, new.bursts.recovery_us).after_any
        was, now = self._sides(old), self._sides(new)
        self.functions = sorted((self._change(k, was[k], now[k]) for k in now | was), key=_rank)

    @property
    def conclusion(self) -> str:
        old, new, moves = self.old, self._new, []
        for name in WIDE_CLASSES:
            was, now = old.main.classes.share(name), new.main.classes.share(name)
            if self._differ(was, now):
                verb = "rose" if now > was else "fell"
                moves.append(f"{name} code {verb} from {percent(was)} to {percent(now)}")
        text = f"Against the baseline, {' and '.join(moves)} of the {new.whole}."
        if not moves:
            then, since = (percent(each.main.classes.share(*WIDE_CLASSES)) for each in (old, new))
            text = f"Against the baseline, wide code's share of the {new.whole} did not clearly "
            text += f"change: {then} then, and {since} now."
        if self.exposed is not None and new.bursts:
            since = percent(new.bursts.share.figure)
            text += f" The exposed share was {percent(self.exposed)}, and is {since}."
        elif old.bursts or new.bursts:
            text += " Only one of the two was watched for bursts."
        if old.profile.user_only != new.profile.user_only:
            text += " Only one of the two sampled the kernel, which shifts all its shares."
        return " In the baseline: ".join((text, *old.caveats.sentences))

    def _sides(self, findings: Findings) -> dict[tuple[str, str], Side]:
        def key_of(code: FunctionPart) -> tuple[str, str]:
            """Across builds, a nameless function is known by its caller."""
            name = self._names.name(code.function)
            if name == NAMELESS and (caller := findings.caller_of(code)):
                name += f" under {caller.name}"
            return self._names.file(code.function), name

        rate = None if self.exposed is None else 0.0
        sides: dict[tuple[str, str], Side] = defaultdict(lambda: Side({}, rate))
        parts = regroup(((key_of(c), c.code_class), a) for c, a in findings.main.functions.items())
        for key, code_class in parts:
            sides[key].shares[code_class] = parts.share((key, code_class))
        for code, row in findings.burst_functions if rate == 0 else ():
            side = sides[key_of(code)]
            side.per_second = (side.per_second or 0) + row.per_second
        return sides

    def _change(self, key: tuple[str, str], old: Side, new: Side) -> FunctionChange:
        low, high = sorted((old.per_second or 0, new.per_second or 0))
        pairs = ((old.shares.get(c, 0), new.shares.get(c, 0)) for c in old.shares | new.shares)
        is_clear = high > max(_LOWEST_RATE, _RATE_FACTOR * low) or any(starmap(self._differ, pairs))
        return FunctionChange(*key, old, new, is_clear)

    def _differ(self, was: float, now: float) -> bool:
        first, second = (m.whole.samples * m.worth for m in (self.old.main, self._new.main))
        pooled = min(1.0, (was * first + now * second) / (first + second))
        error = math.sqrt(pooled * (1 - pooled) * (1 / first + 1 / second))
        return abs(now - was) > max(_SMALLEST_CHANGE, _STANDARD_ERRORS * error)


def _rank(change: FunctionChange) -> tuple[bool, bool, float]:
    """Clear changes come first, wide code before scalar, and then the largest."""
    old, new = change.old.shares, change.new.shares
    is_wide = change.old.per_second or change.new.per_second or {*old, *new} & {*WIDE_CLASSES}
    distance = sum(abs(new.get(name, 0) - old.get(name, 0)) for name in old | new)
    return not change.is_clear, not is_wide, -distance
