"""Sites: the calls that a profile shows leading into wide code, and what to do about each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from annotate.rewrite import Call
from avxkit.host.machine import Host
from avxprof.analysis.amounts import Amount
from avxprof.profile.model import Object

Decision = Literal["wrap", "marked", "scalar", "skipped", "unresolved"]


@dataclass(frozen=True)
class Site:
    callee: str | None
    decision: Decision
    notes: tuple[str, ...]
    """How it was matched to the source, or why it was not, and other advice."""
    wide_by_license: tuple[int, ...]
    """The weight of its wide samples, by the highest license that their code can ask for."""
    scalar: int = 0
    unscanned: int = 0
    object: Object | None = None
    """The file that makes the call. None if the stacks show no caller."""
    caller: str | None = None
    calls: tuple[Call, ...] = ()
    """Where it is in the source tree."""
    symbol: str | None = None
    """The callee's dynamic symbol, if `avxsched run --wrap` can mark the call."""
    counted_as: str | None = None
    """The symbol to give `avxprof record --count`. An inlined call has none."""

    @property
    def wide(self) -> int:
        return sum(self.wide_by_license)

    @property
    def dragged(self) -> int:
        """The weight of the other samples under it, which a mark would also move."""
        return self.scalar + self.unscanned

    @property
    def weight(self) -> int:
        return self.wide + self.dragged


@dataclass(frozen=True)
class Sites:
    sites: tuple[Site, ...]
    """By falling wide weight."""
    libc: Mapping[str, int]
    """The wide weight that was left out, by memory or string routine."""
    suggestions: tuple[str, ...]
    """Functions akin to those chosen, but not seen in wide code."""
    event: str
    unit: str
    all_samples: Amount
    wide_samples: Amount
    marked_weight: int
    """Of all samples under a site that is to be wrapped or is marked already."""
    probe_samples: int
    """Spent on counting calls, and so left out of all the other amounts."""
    seconds: float
    call_counts: Mapping[str, int]
    hosts: tuple[Host, ...]
    caveats: tuple[str, ...]

    @property
    def chosen(self) -> tuple[Site, ...]:
        return tuple(site for site in self.sites if site.decision == "wrap")
