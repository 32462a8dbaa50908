"""Sites: the calls that a profile shows leading into wide code, and what to do about each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from annotate.rewrite import Call
from annotate.sites.binaries import RecordedCall
from annotate.sites.system_code import is_python_code
from avxprof.analysis.amounts import Amount
from avxprof.analysis.verdict import Verdict
from avxprof.profile.model import Frame, Function, Profile

Decision = Literal[
    "wrap", "marked", "scalar", "rare", "light", "gainless", "frequent", "skipped", "unresolved"
]
Edge = tuple[Frame, Function | None]
"""A frame and, where that matters, the function of the next one."""


@dataclass(frozen=True)
class Site:
    callee: str | None
    notes: tuple[str, ...]
    """How it was matched to the source, or why it was not, and other advice."""
    call: RecordedCall | None = None
    """None if the stacks show no caller."""
    calls: tuple[Call, ...] = ()
    """Where it is in the source tree."""
    edges: frozenset[Edge] = frozenset()
    """A sample ran under the call if its stack has one of these."""
    decision: Decision = "unresolved"
    wide_by_license: tuple[int, ...] = ()
    """The weight of its wide samples, by the highest license that their code can ask for."""
    bursts_by_license: tuple[int, ...] = ()
    bursts: int = 0
    """Its entries into one wide function. A call makes at least one, so it has no more calls."""
    rate: float = 0.0
    """Calls a second, or 0 if that is not known."""
    is_counted: bool = False
    """The rate is from `avxprof record --count`, and not from bursts."""
    scalar: int = 0
    unscanned: int = 0

    @property
    def caller(self) -> str | None:
        in_source = self.calls[0].caller if len(self.calls) == 1 else None
        return (self.call and self.call.caller) or in_source

    @property
    def is_missing_from_source(self) -> bool:
        return bool(self.call and not (self.calls or is_python_code(self.call.object)))

    @property
    def symbol(self) -> str | None:
        """The callee's dynamic symbol, if `avxsched run --wrap` can mark the call."""
        return self.call.symbol if self.call else None

    @property
    def counted_as(self) -> str | None:
        """The symbol to give `avxprof record --count`. An inlined call has none."""
        return self.call.target_symbol if self.call else None

    @property
    def wide(self) -> int:
        return sum(self.wide_by_license)

    @property
    def weight(self) -> int:
        """That of all the samples that a mark would move."""
        return self.wide + self.scalar + self.unscanned


@dataclass(frozen=True)
class Sites:
    profile: Profile
    sites: tuple[Site, ...]
    """By falling wide weight."""
    libc: Mapping[str, int]
    """The wide weight that was left out, by memory or string routine."""
    suggestions: tuple[str, ...]
    """Functions akin to those chosen, but not seen in wide code."""
    all_samples: Amount
    wide_samples: Amount
    marked_weight: int
    """Of all samples under a site that is marked already."""
    probe_samples: int
    """Spent on counting calls, and so left out of all the other amounts."""
    verdict: Verdict
    """What wide code costs the workload, as `avxprof report` says."""
    symbols: Mapping[str, bool]
    """The names that the user's binaries show to be functions, and whether each may be inlined."""

    @property
    def chosen(self) -> tuple[Site, ...]:
        return tuple(site for site in self.sites if site.decision == "wrap")
