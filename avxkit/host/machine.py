"""What this machine says about itself. Honors perf's own PERF_CPUID and SYSFS_PATH."""

import os
from dataclasses import dataclass
from functools import cache
from itertools import takewhile
from pathlib import Path

PERF_TYPE_SOFTWARE = 1


@dataclass(frozen=True, slots=True)
class Host:
    name: str
    cpu_name: str
    cpu_id: str
    """As perf spells it, such as GenuineIntel-6-55-4. Empty if the recording does not say."""


def local_host() -> Host:
    name = os.uname().nodename
    if cpu_id := os.environ.get("PERF_CPUID"):
        return Host(name, f"{cpu_id} (set by PERF_CPUID)", cpu_id)
    cpu = _first_cpu()
    if "cpu family" not in cpu:
        return Host(name, os.uname().machine, "")
    cpu_id = f"{cpu['vendor_id']}-{cpu['cpu family']}-{int(cpu['model']):X}"
    if cpu["stepping"].isdigit():
        cpu_id += f"-{int(cpu['stepping']):X}"
    return Host(name, cpu["model name"], cpu_id)


def is_virtual() -> bool:
    return "hypervisor" in local_features()


def local_features() -> frozenset[str]:
    return frozenset(_first_cpu().get("flags", "").split())


def pmu_type(name: str) -> int | None:
    """The number by which perf_event_open knows a PMU, or None if there is no such PMU."""
    sysfs = os.environ.get("SYSFS_PATH", "/sys")
    return _number_in(Path(sysfs, "bus/event_source/devices", name, "type"))


def paranoid_level() -> int | None:
    """kernel.perf_event_paranoid, or None if the kernel has no perf events."""
    return _number_in(Path("/proc/sys/kernel/perf_event_paranoid"))


def _number_in(path: Path) -> int | None:
    try:
        return int(path.read_text())
    except (OSError, ValueError):
        return None


@cache
def _first_cpu() -> dict[str, str]:
    with open("/proc/cpuinfo") as lines:
        fields = (line.partition(":") for line in takewhile(str.strip, lines))
        return {name.strip(): value.strip() for name, _, value in fields}
