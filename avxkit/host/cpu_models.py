"""Which CPUs count their frequency licenses, and which are known to lose frequency.

Encodings are from Intel's perfmon event lists (github.com/intel/perfmon, commit 6dadedf).
Event 0x28 counts cache or prefetch activity on some older cores and Atoms, and its meaning on
Alder and Raptor Lake is undocumented, so only the models given umasks here may use it.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from avxkit.host.machine import Host

Penalty = Literal["large", "small", "none", "unknown"]

CORE_POWER = 0x28
LEVEL_UMASKS = {"lvl0": 0x07, "lvl1": 0x18, "lvl2": 0x20}
LICENSE_UMASKS = {"throttle": 0x40, **LEVEL_UMASKS}


@dataclass(frozen=True)
class CpuModel:
    name: str
    penalty: Penalty
    """How much frequency wide code is reported to cost. "none" means no clear loss."""
    umasks: Mapping[str, int] = field(default_factory=dict)
    """The CORE_POWER events it has, by avxprof's name for them."""


_INTEL_FAMILY_6 = {
    (0x55,): CpuModel("Skylake-SP or Cascade Lake", "large", LICENSE_UMASKS),
    (0x6A, 0x6C, 0x7D, 0x7E): CpuModel("Ice Lake", "small", LEVEL_UMASKS),
    (0x8C, 0x8D): CpuModel("Tiger Lake", "unknown", LEVEL_UMASKS),
    (0xA7,): CpuModel("Rocket Lake", "none", LEVEL_UMASKS),
    (0x8F,): CpuModel("Sapphire Rapids", "none"),
}
_AMD_FAMILY_25 = {
    (*range(0x10, 0x20), *range(0x60, 0x80), *range(0xA0, 0xB0)): CpuModel("Zen 4", "none"),
}
_FAMILIES = {("GenuineIntel", "6"): _INTEL_FAMILY_6, ("AuthenticAMD", "25"): _AMD_FAMILY_25}

UNLISTED = CpuModel("unlisted", "unknown")


def cpu_model(cpu_id: str) -> CpuModel:
    """Look up an id such as GenuineIntel-6-55-4: decimal family, then hexadecimal model."""
    try:
        vendor, family, model, *_stepping = cpu_id.split("-")
        number = int(model, 16)
    except ValueError:
        return UNLISTED
    models = _FAMILIES.get((vendor, family), {})
    return next((found for numbers, found in models.items() if number in numbers), UNLISTED)


_SENTENCES: dict[Penalty, str] = {
    "large": "{} is known to lose frequency to wide code.",
    "small": "{} is known to lose a little frequency to wide code.",
    "none": "{} is not known to lose frequency to wide code.",
    "unknown": "Whether {} loses frequency to wide code is not known; `avxprof clock` measures it.",
}


def cpu_name(host: Host) -> str:
    model = cpu_model(host.cpu_id)
    return (host.cpu_name or "the recorded CPU") if model is UNLISTED else model.name


def cpu_advice(host: Host) -> str:
    return _SENTENCES[cpu_model(host.cpu_id).penalty].format(cpu_name(host))
