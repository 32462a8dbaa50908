"""Which backend will serve a program's marks, and on which CPUs."""

import os
from contextlib import suppress

from avxkit.console.errors import AvxkitError
from avxkit.console.terminal import tell, warn
from avxkit.host.cpus import core_of, format_cpus, online_cpus, whole_cores
from avxsched.runtime.settings import Settings
from avxsched.scheduler import state

# Gottschlag and Bellosa gave 2 of their 12 cores to AVX work.
_CORES_PER_AVX_CORE = 6
# Moves may take this share of a thread's time. Specialization gained Gottschlag and Bellosa 8% of
# throughput, so beyond it little is left even on a CPU with the full penalty.
_ADAPTIVE_BUDGET = 0.05
# A pair measured on a busy machine includes waiting for the CPU, which is no reason to stop at
# rates this low.
_LOWEST_MAX_RATE = 200


def last_cores(usable: frozenset[int]) -> frozenset[int]:
    """The default AVX CPUs: the last sixth of the physical cores, and at least one."""
    cores = sorted({core_of(cpu) & usable for cpu in usable}, key=min)
    return frozenset().union(*cores[-max(1, len(cores) // _CORES_PER_AVX_CORE) :])


def _check_avx_cpus(cpus: frozenset[int], usable: frozenset[int]) -> None:
    if outside := cpus - usable:
        raise AvxkitError(
            f"--avx-cpus names CPU {format_cpus(outside)}, which cannot be used here; "
            f"choose among {format_cpus(usable)}"
        )
    if cpus == usable:
        raise AvxkitError(
            f"with AVX work on CPU {format_cpus(cpus)} no core is left for scalar work; "
            "name fewer with --avx-cpus, or use at least two physical cores"
        )


def choose_avx_cpus(requested: frozenset[int] | None, usable: frozenset[int]) -> frozenset[int]:
    """Widen a request to whole cores, and say so; with no request take the default.

    A license belongs to the core, so a scalar thread on a sibling would pay for it too.
    """
    chosen = last_cores(usable) if requested is None else requested
    _check_avx_cpus(chosen, usable)
    whole = whole_cores(chosen) & usable
    _check_avx_cpus(whole, usable)
    if siblings := whole - chosen:
        tell(f"Adding CPU {format_cpus(siblings)} to the AVX CPUs: SMT siblings share a license.")
    return whole


def choose_backend(wanted: str, avx_cpus: frozenset[int] | None) -> Settings:
    """Resolve `auto`, check the CPUs, and warn of anything that will blunt the marks."""
    if avx_cpus is not None:
        _check_avx_cpus(avx_cpus, online_cpus())
    if wanted != "affinity" and state.is_loaded():
        in_use: frozenset[int] = frozenset()
        # Marks reach the scheduler even from a container that cannot reach its loader.
        with suppress(AvxkitError):
            in_use = state.snapshot().avx_cpus
        if avx_cpus is not None and whole_cores(avx_cpus) != in_use:
            warn(
                "--avx-cpus has no effect while the scheduler is loaded; "
                "give it to `avxsched start`, or use --backend affinity"
            )
        return Settings("scx", in_use)
    if wanted == "scx":
        raise AvxkitError(
            "the scheduler is not loaded; run `sudo avxsched start`, or use --backend affinity"
        )
    usable = frozenset(os.sched_getaffinity(0))
    avx_cpus = avx_cpus or last_cores(usable)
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
    return Settings("affinity", avx_cpus)


def max_paying_rate(pair_ns: float) -> int:
    """The pairs a second at which `--adaptive` stops migrating a thread."""
    return max(_LOWEST_MAX_RATE, round(float(f"{_ADAPTIVE_BUDGET * 1e9 / pair_ns:.2g}")))
