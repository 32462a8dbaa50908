"""The cost model, on the figures of Gottschlag and Bellosa's nginx and against a simulation."""

import heapq
import random
from dataclasses import replace

import pytest

from annotate.cost import Workload

# Two type changes make a pair.
PAPER_RATE = 55_000 / 2
L1, L2 = 1 - 2.4 / 2.8, 1 - 1.9 / 2.8
# Twelve busy cores, of which the marked calls nearly fill two.
PAPER = Workload(cpus=12, threads=12, busy=12, marked=1.5, slowdown=L2)


def test_the_papers_gain_lies_between_those_for_the_two_licenses():
    (least, _), (most, cpus) = (
        replace(PAPER, slowdown=each).change("scheduler", 450e-9, PAPER_RATE) for each in (L1, L2)
    )
    assert 0 < least < 0.112 - 0.032 < most
    assert cpus == 2


@pytest.mark.parametrize("backend", ["scheduler", "affinity"])
def test_slow_pairs_lose_at_the_papers_rate(backend):
    assert replace(PAPER, slowdown=L1).change(backend, 50e-6, PAPER_RATE)[0] < 0


@pytest.mark.parametrize("pair_seconds", [450e-9, 4e-6, 50e-6])
def test_the_gain_changes_sign_at_the_break_even_rate(pair_seconds):
    rate = PAPER.break_even_rate("scheduler", pair_seconds)
    below, above = (PAPER.change("scheduler", pair_seconds, rate * f)[0] for f in (0.9, 1.1))
    assert below > 0 > above


@pytest.mark.parametrize(
    ("workload", "pair_seconds"),
    [(replace(PAPER, slowdown=0), 450e-9), (PAPER, 1e-3), (replace(PAPER, marked=12), 450e-9)],
    ids=["no drop", "marks cost more than the slowdown", "no scalar work"],
)
def test_never_pays(workload, pair_seconds):
    assert workload.break_even_rate("scheduler", pair_seconds) == 0


def test_the_scheduler_loses_what_does_not_fit_on_the_avx_cpus():
    workload = Workload(cpus=2, threads=2, busy=2, marked=1.6, slowdown=0)
    assert workload.throughput("scheduler", 0, 1000, avx=1) == pytest.approx(1 / 1.6)


def simulated_busy_cpus(threads, servers, means):
    """Threads go from the AVX CPUs to the scalar ones, then to sleep, and round again."""
    chance, rounds, now = random.Random(0), 0, 0
    free, waiting, ends = list(servers), [threads, 0, 0], []
    while rounds < 20_000:
        for at in range(3):
            while free[at] and waiting[at]:
                free[at], waiting[at] = free[at] - 1, waiting[at] - 1
                heapq.heappush(ends, (now + chance.expovariate(1) * means[at], at))
        now, at = heapq.heappop(ends)
        free[at] += 1
        waiting[(at + 1) % 3] += 1
        rounds += at == 2
    return rounds * sum(means[:2]) / now


@pytest.mark.parametrize(
    ("cpus", "avx", "busy", "marked"), [(2, 1, 2, 0.1), (2, 1, 1.3, 0.8), (12, 2, 12, 1.8)]
)
def test_waiting_under_affinity_matches_a_simulation(cpus, avx, busy, marked):
    workload = Workload(cpus, threads=cpus, busy=busy, marked=marked, slowdown=0)
    means = marked, busy - marked, cpus - busy
    expected = simulated_busy_cpus(cpus, (avx, cpus - avx, cpus), means) / busy
    assert workload.throughput("affinity", 0, 1e6, avx) == pytest.approx(expected, abs=0.02)
