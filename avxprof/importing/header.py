"""What a recording's header says: its host, and what its events mean."""

import re
from dataclasses import dataclass

from avxkit.host.cpu_models import CORE_POWER, LICENSE_UMASKS, cpu_model
from avxkit.host.machine import PERF_TYPE_SOFTWARE, Host
from avxprof.importing.records import HeaderField

_EDGE_DETECT = 1 << 18
_USER_MODIFIER = re.compile(r"[:/][hIGHpPSDW]*u[hIGHpPSDW]*$")
_TIMERS = ("cpu-clock", "task-clock")
_LICENSE_NAMES = {
    **{name: name for name in LICENSE_UMASKS},
    "core_power.throttle": "throttle",
    **{f"core_power.lvl{level}_turbo_license": f"lvl{level}" for level in range(3)},
}


@dataclass(frozen=True)
class Event:
    name: str
    unit: str
    """Of its period."""
    simulated: bool = False

    @property
    def is_license(self) -> bool:
        return self.name in LICENSE_UMASKS


class Header:
    """Text saved without `--header` has none, and then events go by their names alone."""

    def __init__(self) -> None:
        self._fields: dict[str, str] = {}
        self._attributes: dict[str, str] = {}

    def add(self, field: HeaderField) -> None:
        if field.name == "event":
            name, _, attributes = field.value.removeprefix("name = ").partition(", ")
            self._attributes[name] = attributes
        else:
            self._fields[field.name] = field.value

    @property
    def event_names(self) -> list[str]:
        return list(self._attributes)

    @property
    def host(self) -> Host:
        cpu_id = self._fields.get("cpuid", "")
        if numbers := re.fullmatch(r"(\w+),(\d+),(\d+),(\d+)", cpu_id):
            vendor, family, model, stepping = numbers.groups()
            cpu_id = f"{vendor}-{family}-{int(model):X}-{int(stepping):X}"
        return Host(
            self._fields.get("hostname", "unknown"), self._fields.get("cpudesc", ""), cpu_id
        )

    @property
    def kernel(self) -> str:
        return self._fields.get("os release", "")

    def event(self, perf_name: str) -> Event:
        bare = re.split("[/:]", perf_name.lower().removeprefix("cpu/"))[0]
        if bare in _TIMERS:
            return Event("time", "ns")
        if name := _LICENSE_NAMES.get(bare.split(",")[0]) or self._license_encoded_by(bare):
            counts_starts = (self._attribute(perf_name, "config") & _EDGE_DETECT) != 0
            simulated = self._attribute(perf_name, "type") == PERF_TYPE_SOFTWARE
            return Event(name, "events" if counts_starts else "cycles", simulated)
        return Event(perf_name or "samples", "cycles" if "cycles" in perf_name else "events")

    def leaves_out_kernel(self, perf_name: str) -> bool:
        if perf_name in self._attributes:
            return self._attribute(perf_name, "exclude_kernel") == 1
        return _USER_MODIFIER.search(perf_name) is not None

    def _attribute(self, perf_name: str, attribute: str) -> int:
        found = re.search(
            rf"\b{attribute} = (0x[0-9a-f]+|[1-9]\d*)", self._attributes.get(perf_name, "")
        )
        return int(found[1], 0) if found else 0

    def _license_encoded_by(self, terms: str) -> str | None:
        """A raw encoding, r4028 or event=0x28,umask=0x40, counts only on a CPU that has it."""
        for name, umask in cpu_model(self.host.cpu_id).umasks.items():
            raw = rf"r0*{umask:x}{CORE_POWER:x}"
            spelled = rf"event=0x{CORE_POWER:x},umask=0x0*{umask:x}(,(period|freq)=\d+)?"
            if re.fullmatch(f"{raw}|{spelled}", terms):
                return name
        return None
