"""Which backend will serve a program's marks, and on which CPUs."""

import os
from dataclasses import dataclass

from avxkit.console.errors import AvxkitError
from avxkit.console.terminal import warn
from avxkit.host.cpus import format_cpus, online_cpus, whole_cores
from avxsched.avx_cpus import check_avx_cpus, last_cores
from avxsched.scheduler import state

# Moves may take this share of a thread's time. Specialization gained Gottschlag and Bellosa 8% of
# throughput, so beyond it little is left even on a CPU with the full penalty.
_ADAPTIVE_BUDGET = 0.05
# A pair measured on a busy machine includes waiting for the CPU, which is no reason to stop at
# rates this low.
_LOWEST_MAX_RATE = 200


@dataclass(frozen=True)
class Backend:
    name: str
    """scx, affinity or, in `bench`, none."""
    avx_cpus: frozenset[int]
    """Empty under a scheduler that has none, or cannot be asked."""

    def describe_cpus(self) -> str:
        return f" (AVX CPUs {format_cpus(self.avx_cpus)})" if self.avx_cpus else ""


def choose_backend(wanted: str, avx_cpus: frozenset[int] | None) -> Backend:
    """Resolve `auto`, check the CPUs, and warn of anything that will blunt the marks."""
    if avx_cpus is not None:
        check_avx_cpus(avx_cpus, online_cpus())
    if wanted != "affinity" and state.is_loaded():
        return _scheduler_backend(avx_cpus)
    if wanted == "scx":
        raise AvxkitError(
            "the scheduler is not loaded; run `sudo avxsched start`, or use --backend affinity"
        )
    return _affinity_backend(avx_cpus)


def max_paying_rate(pair_ns: float) -> int:
    """The pairs a second at which `--adaptive` stops migrating a thread."""
    return max(_LOWEST_MAX_RATE, round(float(f"{_ADAPTIVE_BUDGET * 1e9 / pair_ns:.2g}")))


def _scheduler_backend(requested: frozenset[int] | None) -> Backend:
    try:
        avx_cpus = state.snapshot().avx_cpus
    except AvxkitError:
        # Marks reach the scheduler even from a container that cannot reach its loader.
        avx_cpus = frozenset()
    if requested is not None and whole_cores(requested) != avx_cpus:
        warn(
            "--avx-cpus has no effect while the scheduler is loaded; "
            "give it to `avxsched start`, or use --backend affinity"
        )
    return Backend("scx", avx_cpus)


def _affinity_backend(requested: frozenset[int] | None) -> Backend:
    usable = frozenset(os.sched_getaffinity(0))
    avx_cpus = requested or last_cores(usable)
    if usable <= avx_cpus or usable.isdisjoint(avx_cpus):
        warn(
            f"this process may use only CPU {format_cpus(usable)}, so marks will move nothing; "
            "allow it both AVX and scalar cores"
        )
    elif siblings := whole_cores(avx_cpus) - avx_cpus:
        warn(
            f"scalar work on CPU {format_cpus(siblings)} will share a core, and so a license, "
            "with AVX work; list SMT siblings together in --avx-cpus"
        )
    return Backend("affinity", avx_cpus)
