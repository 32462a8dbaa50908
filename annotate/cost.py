"""Whether marking a call pays: frequency won back, against what the marks cost.

All amounts of CPU time are in busy CPUs, that is CPU seconds a second. docs/annotate.md derives
the formulas.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from annotate.sites.model import Site, Sites
from avxkit.binary.native import demangle, source_name
from avxkit.host.cpu_models import Penalty, cpu_model
from avxkit.host.frequencies import PAPER_FREQUENCIES, PAPER_PAIR_NS, RECOVERY_SECONDS, Frequencies

# The scan gives the most that code can ask for, and calls come in bursts, so the raw gain is high.
_CREDITED_SHARE = 0.5
_AVX_CORE_LOAD = 0.8
_BISECTION_STEPS = 60

_WORST_FIRST: tuple[Penalty, ...] = ("large", "small", "unknown", "none")


@dataclass(frozen=True)
class CostModel:
    ghz: Frequencies
    pair_seconds: float
    busy: float
    """All CPU time of the workload."""
    outside: float
    """The part outside the marks, which would be kept at full speed."""

    def slowdown(self, license_weights: Sequence[float]) -> float:
        """The share of its frequency that a core loses, from the wide time at each license."""
        losses = (1 - ghz / self.ghz.l0 for ghz in self.ghz)
        lost = sum(loss * weight for loss, weight in zip(losses, license_weights, strict=True))
        return lost / (sum(license_weights) or 1)

    def net_gain(self, slowdown: float, rate: float) -> float:
        """The share of all CPU time that marking saves at this many calls a second."""
        slowed_share = -math.expm1(-rate * RECOVERY_SECONDS / self.busy)
        gain = _CREDITED_SHARE * slowdown * self.outside * slowed_share
        return (gain - rate * self.pair_seconds) / self.busy

    def break_even_rate(self, slowdown: float) -> float:
        """The calls a second above which marking loses. 0 if it never pays."""
        pays, loses = 0.0, slowdown * self.outside / self.pair_seconds
        for _ in range(_BISECTION_STEPS):
            rate = (pays + loses) / 2
            pays, loses = (rate, loses) if self.net_gain(slowdown, rate) > 0 else (pays, rate)
        return pays

    def avx_cores(self, rate: float) -> int:
        """How many CPUs the marked calls need, with room for bursts."""
        load = self.busy - self.outside + rate * self.pair_seconds
        return max(1, math.ceil(load / _AVX_CORE_LOAD))


@dataclass(frozen=True)
class SiteEstimate:
    break_even_rate: float
    """0 if marking never pays."""
    rate: float | None
    """Calls a second, if they were counted."""
    net_gain: float | None
    """The share of all CPU time saved at that rate."""


@dataclass(frozen=True)
class Estimate:
    ghz: Frequencies
    ghz_assumed: bool
    pair_seconds: float
    pair_assumed: bool
    cpu_name: str
    penalty: Penalty
    by_site: Mapping[Site, SiteEstimate]
    """Empty if the profile does not tell how much CPU time the workload took."""
    avx_cores: int | None
    busy_cpus: float

    @property
    def can_help(self) -> bool:
        """Whether the CPU is known, or said, to lose frequency."""
        return self.penalty in ("large", "small") or not self.ghz_assumed


def estimate(sites: Sites, ghz: Frequencies | None, pair_seconds: float | None) -> Estimate:
    frequencies, pair = ghz or PAPER_FREQUENCIES, pair_seconds or PAPER_PAIR_NS / 1e9
    seconds_each = {"ns": 1e-9, "cycles": 1e-9 / frequencies.l0}.get(sites.unit, 0.0)
    cpus_each = seconds_each / sites.seconds if sites.seconds else 0.0
    busy = sites.all_samples.weight * cpus_each
    model = CostModel(frequencies, pair, busy, outside=busy - sites.marked_weight * cpus_each)
    by_site = {site: _site_estimate(site, sites, model) for site in sites.chosen if busy}
    rates = [each.rate for each in by_site.values() if each.rate is not None]
    penalty, cpu_name = min(
        ((cpu_model(host.cpu_id).penalty, host.cpu_name) for host in sites.hosts),
        key=lambda host: _WORST_FIRST.index(host[0]),
    )
    return Estimate(
        ghz=frequencies,
        ghz_assumed=ghz is None,
        pair_seconds=pair,
        pair_assumed=pair_seconds is None,
        cpu_name=cpu_name,
        penalty=penalty,
        by_site=by_site,
        avx_cores=model.avx_cores(sum(rates)) if rates else None,
        busy_cpus=busy,
    )


def _site_estimate(site: Site, sites: Sites, model: CostModel) -> SiteEstimate:
    slowdown, rate = model.slowdown(site.wide_by_license), _rate(site, sites)
    net_gain = None if rate is None else model.net_gain(slowdown, rate)
    return SiteEstimate(model.break_even_rate(slowdown), rate, net_gain)


def _rate(site: Site, sites: Sites) -> float | None:
    """Calls are counted by function, so its sites share the count in proportion to their time."""
    if site.counted_as is None:
        return None
    # One symbol is one overload or template instance. A shorter name counted them all.
    key = str if site.counted_as in sites.call_counts else _plain
    wanted = key(site.counted_as)
    counts = [count for name, count in sites.call_counts.items() if key(name) == wanted]
    if not counts:
        return None
    alike = (other for other in sites.sites if key(other.counted_as or "") == wanted)
    return max(counts) / sites.seconds * site.weight / sum(other.weight for other in alike)


def _plain(name: str) -> str:
    return source_name(demangle(name))
