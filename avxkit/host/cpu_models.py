"""Which CPUs count their frequency licenses, and which are known to lose frequency.

Encodings are from Intel's perfmon event lists (github.com/intel/perfmon, commit 6dadedf).
Event 0x28 counts cache or prefetch activity on some older cores and Atoms, and its meaning on
Alder and Raptor Lake is undocumented, so only the models given umasks here may use it.
"""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from avxkit.host.machine import Host

Penalty = Literal["large", "small", "none", "unknown"]

CORE_POWER = 0x28
LEVEL_UMASKS = {"lvl0": 0x07, "lvl1": 0x18, "lvl2": 0x20}
LICENSE_UMASKS = {"throttle": 0x40, **LEVEL_UMASKS}


class CpuModel(NamedTuple):
    name: str
    penalty: Penalty
    """How much frequency wide code is reported to cost. "none" means no clear loss."""
    umasks: Mapping[str, int] = {}
    """The CORE_POWER events it has, by avxprof's name for them."""


# By a pattern for the start of perf's id: the vendor, the decimal family, the hexadecimal model.
_MODELS = {
    "GenuineIntel-6-55": CpuModel("Skylake-SP or Cascade Lake", "large", LICENSE_UMASKS),
    "GenuineIntel-6-(6A|6C|7D|7E)": CpuModel("Ice Lake", "small", LEVEL_UMASKS),
    "GenuineIntel-6-(8C|8D)": CpuModel("Tiger Lake", "unknown", LEVEL_UMASKS),
    "GenuineIntel-6-A7": CpuModel("Rocket Lake", "none", LEVEL_UMASKS),
    "GenuineIntel-6-8F": CpuModel("Sapphire Rapids", "none"),
    "AuthenticAMD-25-[167A][0-9A-F]": CpuModel("Zen 4", "none"),
}
_UNLISTED = CpuModel("", "unknown")


def cpu_model(cpu_id: str) -> CpuModel:
    """Look up an id such as GenuineIntel-6-55-4."""
    found = (_MODELS[start] for start in _MODELS if re.match(rf"(?i){start}\b", cpu_id))
    return next(found, _UNLISTED)


_SENTENCES: dict[Penalty, str] = {
    "large": "{} is known to lose frequency to wide code.",
    "small": "{} is known to lose a little frequency to wide code.",
    "none": "{} is not known to lose frequency to wide code.",
    "unknown": "Whether {} loses frequency to wide code is not known; `avxprof clock` measures it.",
}


def cpu_name(host: Host) -> str:
    return cpu_model(host.cpu_id).name or host.cpu_name or "the recorded CPU"


def cpu_advice(host: Host) -> str:
    return _SENTENCES[cpu_model(host.cpu_id).penalty].format(cpu_name(host))
