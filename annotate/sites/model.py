"""Sites: the calls that a profile shows leading into wide code, and what to do about each."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from annotate.rewrite import Call
from annotate.sites.system_code import is_python_code
from avxkit.host.machine import Host
from avxprof.analysis.amounts import Amount
from avxprof.analysis.verdict import Verdict
from avxprof.profile.model import Object

Decision = Literal[
    "wrap", "marked", "scalar", "rare", "light", "gainless", "frequent", "skipped", "unresolved"
]


@dataclass(frozen=True)
class Site:
    callee: str | None
    decision: Decision
    notes: tuple[str, ...]
    """How it was matched to the source, or why it was not, and other advice."""
    wide_by_license: tuple[int, ...]
    """The weight of its wide samples, by the highest license that their code can ask for."""
    bursts_by_license: tuple[int, ...]
    bursts: int
    """Its entries into one wide function. A call makes at least one, so it has no more calls."""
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
    is_inlined: bool = False
    has_more_bursts: bool = False
    """Its bursts came too close together to be counted, so there may be far more."""
    is_forced: bool = False
    """--call names it."""

    @property
    def wide(self) -> int:
        return sum(self.wide_by_license)

    @property
    def is_from_python(self) -> bool:
        return bool(self.object and is_python_code(self.object))

    @property
    def wide_share(self) -> float:
        """Kernel time is left out: for small TLS records, sending takes longer than the rest."""
        return self.wide / (self.wide + self.scalar)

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
    """Of all samples under a site that is marked already."""
    probe_samples: int
    """Spent on counting calls, and so left out of all the other amounts."""
    seconds: float
    cpus_seen: int
    busy_threads: int
    """Those with at least a tenth of the samples of the busiest."""
    call_counts: Mapping[str, int]
    hosts: tuple[Host, ...]
    verdict: Verdict
    """What wide code costs the workload, as `avxprof report` says."""
    caveats: tuple[str, ...]
    functions: frozenset[str]
    """The names that the user's binaries show to be functions, and no macros."""

    @property
    def never_inlined(self) -> set[str]:
        called = {site.callee for site in self.sites if site.callee and site.object}
        return called - {site.callee for site in self.sites if site.is_inlined}

    @property
    def chosen(self) -> tuple[Site, ...]:
        return tuple(site for site in self.sites if site.decision == "wrap")
