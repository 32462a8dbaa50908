"""The shares of the functions that ran, and the form of a reason."""

import math
import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from avxprof.analysis.amounts import tally
from avxprof.analysis.event_meanings import main_event
from avxprof.analysis.switches import PREBUILT
from avxprof.analysis.whereabouts import short
from avxprof.profile.model import (
    Function,
    Inspection,
    Profile,
    Stack,
    display_name,
    width_of,
)

Kind = Literal["fallback", "intrinsic-not-inlined", "dirty-upper", "scalar-loop", "narrow-loop"]

_NOTICEABLE, _FEWEST_SAMPLES = 0.05, 10
# Version managers build interpreters on the user's machine, with debug information.
_INSTALLED = re.compile(PREBUILT + r"|/\.(pyenv|rbenv|rustup|nvm|sdkman)/")


@dataclass(frozen=True)
class Missed:
    kind: Kind
    function: Function
    share: float
    instead: str | None
    """The sibling that never ran, the intrinsic, or the function that lacks `vzeroupper`."""
    text: str
    others: Sequence[Function] = ()
    """The other functions whose time is in `share`."""


class HotCode:
    def __init__(self, profile: Profile, inspection: Inspection) -> None:
        self.profile, self.inspection = profile, inspection
        self.samples = profile.events[main_event(profile)]
        self.whole = sum(self.samples.weights) or 1
        self.least_share = max(_NOTICEABLE, _FEWEST_SAMPLES / len(self.samples.weights))
        self.stacks: dict[Function, list[tuple[Stack, float]]] = defaultdict(list)
        """By their leaf's function, each with its share."""
        for index, amount in tally(self.samples.stacks, self.samples.weights).items():
            stack = profile.stacks[index]
            self.stacks[stack.frames[0].function].append((stack, amount.weight / self.whole))

    def share(self, function: Function, below: float = math.inf) -> float:
        """Of its code that is narrower than `below` bits."""
        return sum(share for stack, share in self.stacks[function] if width_of(stack) < below)


def name_of(function: Function) -> str:
    return short(display_name(function))


def is_own(function: Function) -> bool:
    return not _INSTALLED.search(function.object.path)
