"""Whether marks pay: frequency won back, against what they cost under each backend.

All amounts of CPU time are in busy CPUs, that is CPU seconds a second. docs/annotate.md derives
the formulas.
"""

import math
import os
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from decimal import Decimal
from functools import cache
from itertools import accumulate
from operator import mul
from typing import Literal, get_args

from annotate.sites.choose import Sites
from annotate.sites.stacks import Site
from avxkit.host.frequencies import PAPER_FREQUENCIES, PAPER_PAIR_NS, RECOVERY_SECONDS
from avxkit.host.machine import local_host
from avxkit.host.slowdown import SKYLAKE_SP, Slowdown
from avxsched.backends import last_cores, max_paying_rate
from avxsched.runtime.settings import Settings, pair_ns
from avxsched.scheduler import state

Backend = Literal["scheduler", "affinity"]

# The scan gives the most that code can ask for, and calls come in bursts, so the raw gain is high.
_CREDITED_SHARE = 0.5
# How long the stock scheduler leaves a CPU idle while threads queue on another: a tick at 250 Hz.
_BALANCE_SECONDS = 4e-3
# Two migrations, for a machine that has no idle second core to time them on.
_AFFINITY_PAIR_SECONDS = 50e-6
_LONGEST_IDLE_PAIR_SECONDS = 500e-6
_RATES = tuple(10 ** (step / 50) for step in reversed(range(400)))


@dataclass(frozen=True)
class Workload:
    cpus: int
    threads: int
    """Those with at least a tenth of the time of the busiest."""
    busy: float
    """All its CPU time."""
    marked: float
    """The part of that under the marks."""
    slowdown: float
    """The share of its frequency that a core loses to the marked code."""
    recovery_seconds: float = RECOVERY_SECONDS
    loss: float = 1.0
    """All that wide code costs it, by the verdict. Marks cannot win more."""

    def gain(self, rate: float) -> float:
        """The share of its CPU time that is saved if scalar work always runs at full speed."""
        slowed = -math.expm1(-rate * self.recovery_seconds / self.busy)
        modelled = _CREDITED_SHARE * self.slowdown * (1 - self.marked / self.busy) * slowed
        return min(modelled, self.loss)

    def throughput(self, backend: Backend, pair_seconds: float, rate: float, avx: int) -> float:
        """What is left of it with `avx` AVX CPUs and no frequency won, if every move is made."""
        pairs = rate * pair_seconds
        unhindered = self.busy / (self.busy + pairs)
        if backend == "scheduler":
            # Idle AVX CPUs take scalar work at once, so only crowding them costs more.
            return min(unhindered, avx / (self.marked + pairs / 2))
        # A thread has its own mask between regions, so rare moves are evened out again.
        unbalanced = -math.expm1(-rate * _BALANCE_SECONDS / self.busy)
        return unhindered * (1 - unbalanced * _lost_to_waiting(self, avx))

    def change(self, backend: Backend, pair_seconds: float, rate: float) -> tuple[float, int]:
        """The change in throughput, with the fewest AVX CPUs that give the best."""
        least = max(1, min(int(self.marked), self.cpus - 1))
        choices = range(least, min(self.cpus, 2 * least + 4))
        left = {avx: self.throughput(backend, pair_seconds, rate, avx) for avx in choices}
        avx = max(left, key=left.__getitem__)
        return left[avx] * (1 + self.gain(rate)) - 1, avx

    def break_even_rate(self, backend: Backend, pair_seconds: float) -> float:
        """The calls a second above which marks lose. 0 if they never pay."""
        paying = (rate for rate in _RATES if self.change(backend, pair_seconds, rate)[0] > 0)
        return next(paying, 0.0)


@cache
def _lost_to_waiting(workload: Workload, avx: int) -> float:
    """The share of throughput lost if threads queue for one kind of CPU while the other idles.

    This is Gordon and Newell's closed network. A thread is on AVX CPUs, on scalar ones, or asleep.
    """
    threads = max(min(workload.threads, workload.cpus), round(workload.busy), 1)
    stations = (
        (workload.marked, avx),
        (workload.busy - workload.marked, workload.cpus - avx),
        (max(threads - workload.busy, 0), threads),
    )
    # Entry n is in proportion to how likely the stations so far are to hold n threads.
    weights = [Decimal(1)] + [Decimal(0)] * threads
    for demand, cpus in stations:
        steps = (Decimal(demand) / min(n, cpus) for n in range(1, threads + 1))
        own = list(accumulate(steps, mul, initial=Decimal(1)))
        weights = [sum(map(mul, weights, own[n::-1]), Decimal(0)) for n in range(threads + 1)]
    rounds = float(weights[-2] / weights[-1]) * max(workload.busy / threads, 1)
    return max(1 - rounds, 0)


class Estimate:
    """Of all the chosen sites together, under one backend."""

    def __init__(
        self, workload: Workload, rates: Sequence[float], backend: Backend, given: float | None
    ) -> None:
        pair, source = pair_cost(backend) if given is None else (given, "from --pair-cost")
        self.backend, self.pair_seconds, self.pair_source = backend, pair, source
        self.break_even_rate = workload.break_even_rate(backend, pair)
        rate = sum(rates)
        # The calls that were counted may be too many already, whatever the others add.
        is_known = all(rates) or rate > self.break_even_rate
        self.change = workload.change(backend, pair, rate) if is_known else None
        """In throughput if every move is made, with the number of AVX CPUs."""
        self.gives_up = rate / max(1, workload.busy) > max_paying_rate(pair * 1e9)
        """`avxsched run` would stop moving threads, and nothing is won or much lost."""
        gain = self.change[0] if self.change else self.break_even_rate
        self.may_pay = gain > 0 and not self.gives_up


def leave_out_gainless(sites: Sites, pair_seconds: float | None, forced: Collection[str]) -> None:
    """Leave out each site that would not pay at any rate, even under the scheduler.

    One that is called too often to pay goes too, unless all are: then the verdict says so.
    """
    pair = pair_seconds or PAPER_PAIR_NS / 1e9
    for site in (site for site in sites.chosen if site.callee not in forced):
        if not _drop(_slowdown_for(sites), [site]):
            site.decision = "light"
        elif workload := workload_of(sites, [site]):
            limit = workload.break_even_rate("scheduler", pair)
            if not limit or site.rate > limit:
                site.decision = "frequent" if limit else "gainless"
    if not sites.chosen:
        for site in (site for site in sites.sites if site.decision == "frequent"):
            site.decision = "wrap"


def estimates(sites: Sites, given: float | None) -> list[Estimate]:
    """For each backend, unless wide code costs nothing or the profile has no CPU time."""
    workload = workload_of(sites, sites.chosen) if sites.chosen else None
    if not workload or sites.verdict.answer == "nothing":
        return []
    rates = [site.rate for site in sites.chosen]
    return [Estimate(workload, rates, backend, given) for backend in get_args(Backend)]


def pair_cost(backend: Backend) -> tuple[float, str]:
    """In seconds, and where the figure is from: this machine, if it can run the backend."""
    if backend == "scheduler":
        if state.is_loaded():
            return pair_ns(Settings("scx")) / 1e9, "measured here"
        return PAPER_PAIR_NS / 1e9, "the paper's figure; the scheduler is not loaded here"
    usable = frozenset(os.sched_getaffinity(0))
    if (avx_cpus := last_cores(usable)) != usable:
        # A longer one has waited for other programs, and the model counts waiting by itself.
        readings = (pair_ns(Settings("affinity", avx_cpus)) / 1e9 for _ in range(3))
        if seconds := next((s for s in readings if s < _LONGEST_IDLE_PAIR_SECONDS), None):
            return seconds, "measured here"
    return _AFFINITY_PAIR_SECONDS, "assumed, since no two cores were idle to measure it on"


def workload_of(sites: Sites, marked: Sequence[Site]) -> Workload | None:
    slowdown = _slowdown_for(sites)
    ghz = slowdown.ghz or PAPER_FREQUENCIES
    profile, samples = sites.profile, sites.profile.events[sites.event]
    seconds_each = {"ns": 1e-9, "cycles": 1e-9 / ghz.l0}.get(samples.unit, 0.0)
    cpus_each = seconds_each / profile.seconds if profile.seconds else 0.0
    if not (busy := sites.all_samples.weight * cpus_each):
        return None
    is_local = local_host() in (process.host for process in profile.processes)
    by_thread = sorted(Counter(samples.processes).values())
    under_marks = sites.marked_weight + sum(site.weight for site in marked)
    return Workload(
        cpus=max(2, len(os.sched_getaffinity(0)) * is_local, len(set(samples.cpus)), round(busy)),
        threads=sum(count * 10 >= by_thread[-1] for count in by_thread),
        busy=busy,
        marked=min(under_marks * cpus_each, busy),
        slowdown=_drop(slowdown, marked),
        recovery_seconds=slowdown.recovery_seconds,
        loss=sites.verdict.loss if sites.verdict.answer == "costs" and sites.verdict.loss else 1.0,
    )


def _slowdown_for(sites: Sites) -> Slowdown:
    """Source outlives a host. Where this one has no known drop, choose for a CPU that has."""
    known = sites.verdict.slowdown
    return known if known and (known.drops or known.origin == "given") else SKYLAKE_SP


def _drop(slowdown: Slowdown, marked: Sequence[Site]) -> float:
    """The share of its frequency that a core loses after their code. Bursts show that best."""
    by_bursts = [site.bursts_by_license for site in marked if site.bursts]
    split = sum(by_bursts or [site.wide_by_license for site in marked], Counter[int]())
    return sum(slowdown.drop(at) * weight for at, weight in split.items()) / (split.total() or 1)
