"""Chooses whole cores for AVX work."""

from avxkit.console.errors import AvxkitError
from avxkit.console.terminal import tell
from avxkit.host.cpus import core_of, format_cpus, whole_cores

# Gottschlag and Bellosa gave 2 of their 12 cores to AVX work.
_CORES_PER_AVX_CORE = 6


def last_cores(usable: frozenset[int]) -> frozenset[int]:
    """The default AVX CPUs: the last sixth of the physical cores, and at least one."""
    cores = sorted({core_of(cpu) & usable for cpu in usable}, key=min)
    return frozenset().union(*cores[-max(1, len(cores) // _CORES_PER_AVX_CORE) :])


def check_avx_cpus(cpus: frozenset[int], usable: frozenset[int]) -> None:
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
    check_avx_cpus(chosen, usable)
    whole = whole_cores(chosen) & usable
    check_avx_cpus(whole, usable)
    if siblings := whole - chosen:
        tell(f"Adding CPU {format_cpus(siblings)} to the AVX CPUs: SMT siblings share a license.")
    return whole
