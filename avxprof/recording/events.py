"""Finds out which events this machine can measure: the license counters, and the timer."""

from collections.abc import Mapping
from typing import NamedTuple

from avxkit.host.cpu_models import CORE_POWER, cpu_model
from avxkit.host.machine import PERF_TYPE_SOFTWARE, is_virtual, local_host, pmu_type
from avxkit.host.perf import perf_failure, run_perf


class LicenseCounters(NamedTuple):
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


def probe_license_counters() -> LicenseCounters:
    """Look this CPU up and try its events. Raises if that needs perf and perf cannot run."""
    host = local_host()
    umasks = cpu_model(host.cpu_id).umasks
    if not umasks:
        return LicenseCounters({}, obstacle=f"this CPU, {host.cpu_name}, has no license counters")
    pmu = pmu_type("cpu")
    if pmu is None or not _they_count(umasks):
        cause = "this virtual machine" if is_virtual() else "the kernel"
        obstacle = f"{cause} does not expose the license counters of {host.cpu_name}"
        return LicenseCounters({}, obstacle=obstacle)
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
