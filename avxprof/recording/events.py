"""Chooses the events to measure: the license counters where they work, and a timer."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import count
from math import isqrt

from avxkit.host.cpu_models import CORE_POWER, cpu_model
from avxkit.host.machine import PERF_TYPE_SOFTWARE, is_virtual, local_host, pmu_type
from avxkit.host.perf import perf_failure, run_perf

# Every period is prime, so that it keeps step with no loop in the workload.
# 997 Hz. At 1000 Hz a load with a 1 ms rhythm is always caught in the same phase.
TIMER_PERIOD_NS = 1_003_001
# A throttle phase of 10 us lasts 19,000 cycles even at 1.9 GHz, so each one gets a sample.
THROTTLE_PERIOD = 18_013
# A busy core is always at one of the levels, so together they fire about as often as the timer.
LEVEL_PERIOD = 2_500_009


@dataclass(frozen=True)
class LicenseCounters:
    """The license events that work on this machine."""

    umasks: Mapping[str, int]
    """By event name. Empty if none works."""
    simulated: bool = False
    obstacle: str = ""
    """Why none works, as a clause that names the CPU or the VM."""


def license_event(name: str, umask: int, *terms: str) -> str:
    """A license event as perf's -e takes it."""
    all_terms = (f"event={CORE_POWER:#x}", f"umask={umask:#04x}", *terms, f"name={name}")
    return f"cpu/{','.join(all_terms)}/"


def timer_event(period_ns: int, *terms: str) -> str:
    # The modifier I leaves out idle CPUs.
    return f"cpu-clock/{','.join((f'period={period_ns}', *terms))}/I"


def prime_from(number: int) -> int:
    return next(n for n in count(number) if all(n % d for d in range(2, isqrt(n) + 1)))


def sampled_license_event(name: str, umask: int, timer_period_ns: int) -> str:
    level_period = prime_from(LEVEL_PERIOD * timer_period_ns // TIMER_PERIOD_NS)
    period = THROTTLE_PERIOD if name == "throttle" else level_period
    return license_event(name, umask, f"period={period}")


def probe_license_counters() -> LicenseCounters:
    """Look this CPU up and try its events. Raises if that needs perf and perf cannot run."""
    host = local_host()
    umasks = cpu_model(host.cpu_id).umasks
    if not umasks:
        return LicenseCounters({}, obstacle=f"this CPU, {host.cpu_name}, has no license counters")
    pmu = pmu_type("cpu")
    if pmu is None or not _they_count(umasks):
        cause = "this virtual machine" if is_virtual() else "the kernel"
        return LicenseCounters(
            {}, obstacle=f"{cause} does not expose the license counters of {host.cpu_name}"
        )
    return LicenseCounters(umasks, simulated=pmu == PERF_TYPE_SOFTWARE)


def check_timer() -> None:
    """Raise, with the remedy, unless perf can measure a process of this user."""
    result = run_perf("stat", "-e", "cpu-clock", "--", "true")
    if result.returncode:
        raise perf_failure(result.stderr)


def _they_count(umasks: Mapping[str, int]) -> bool:
    events = ",".join(license_event(name, umask) for name, umask in umasks.items())
    result = run_perf("stat", "-x,", "-e", events, "--", "true")
    if result.returncode:
        check_timer()
        return False
    # perf exits 0 on an unsupported event, and a hypervisor may let one open but never count.
    counts = [line.partition(",")[0] for line in result.stderr.splitlines()]
    return "<not supported>" not in counts and any(
        count.replace(".", "").isdigit() and float(count) > 0 for count in counts
    )
