"""What a recording's header says: its host, and what its events mean."""

import os
import re
from dataclasses import dataclass
from typing import NamedTuple

from avxkit.host.cpu_models import CORE_POWER, LICENSE_UMASKS, cpu_model
from avxkit.host.machine import PERF_TYPE_SOFTWARE, Host

_EDGE_DETECT = 1 << 18
_USER_MODIFIER = re.compile(r"[:/][hIGHpPSDW]*u[hIGHpPSDW]*$")
_HYBRID = re.compile(r"cpu_(?:core|atom|lowpower)/(.*)/(\w*)")
_TIMERS = ("cpu-clock", "task-clock")
# `record` switches from the first to the second, so each has a part of the time.
FAST_TIMER, SLOW_TIMER = "cpu-clock-fast", "cpu-clock-slow"
_LICENSE_NAMES = {
    **{name: name for name in LICENSE_UMASKS},
    "core_power.throttle": "throttle",
    **{f"core_power.lvl{level}_turbo_license": f"lvl{level}" for level in range(3)},
}


class Attributes(NamedTuple):
    is_software: bool = False
    config: int = 0
    excludes_kernel: bool = False


@dataclass(frozen=True)
class Event:
    name: str
    unit: str
    """Of its period."""
    simulated: bool = False
    is_hybrid: bool = False
    """It is a part of the event: that of one kind of core, or of one of `record`'s timers."""

    @property
    def counts_every_second(self) -> bool:
        """It counts the starts of phases, and x86 raises a period of 1 to 2."""
        return self.is_license and self.unit == "events"

    @property
    def is_license(self) -> bool:
        return self.name in LICENSE_UMASKS


class Header:
    """Text saved without `--header` has none, and then events go by their names alone."""

    def __init__(self) -> None:
        self._fields: dict[str, str] = {}
        self._attributes: dict[str, Attributes] = {}

    def declare(self, perf_name: str, attributes: Attributes) -> None:
        self._attributes[perf_name] = attributes

    def add(self, field: str, value: str) -> None:
        if field == "event":
            name, _, attributes = value.removeprefix("name = ").partition(", ")
            found = dict(re.findall(r"(\w+) = (0x[0-9a-f]+|[1-9]\d*)", attributes))
            kind, config, user = (
                int(found.get(key, "0"), 0) for key in ("type", "config", "exclude_kernel")
            )
            self.declare(name, Attributes(kind == PERF_TYPE_SOFTWARE, config, user == 1))
        else:
            self._fields[field] = value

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
    def is_local(self) -> bool:
        here = os.uname()
        return (self.host.name, self._fields.get("os release")) == (here.nodename, here.release)

    def event(self, perf_name: str) -> Event:
        bare = re.split("[/:]", perf_name.lower().removeprefix("cpu/"))[0]
        if bare in _TIMERS:
            return Event("time", "ns")
        if bare in (FAST_TIMER, SLOW_TIMER):
            return Event("time", "ns", is_hybrid=True)
        if name := _LICENSE_NAMES.get(bare.split(",")[0]) or self._license_encoded_by(bare):
            is_software, config, _ = self._attributes.get(perf_name, Attributes())
            return Event(name, "events" if config & _EDGE_DETECT else "cycles", is_software)
        unit = "cycles" if "cycles" in perf_name else "events"
        if hybrid := _HYBRID.fullmatch(perf_name):
            return Event(":".join(filter(None, hybrid.groups())), unit, is_hybrid=True)
        return Event(perf_name or "samples", unit)

    def leaves_out_kernel(self, perf_name: str) -> bool:
        if perf_name in self._attributes:
            return self._attributes[perf_name].excludes_kernel
        return _USER_MODIFIER.search(perf_name) is not None

    def _license_encoded_by(self, terms: str) -> str | None:
        """A raw encoding, r4028 or event=0x28,umask=0x40, counts only on a CPU that has it."""
        for name, umask in cpu_model(self.host.cpu_id).umasks.items():
            raw = rf"r0*{umask:x}{CORE_POWER:x}"
            spelled = rf"event=0x{CORE_POWER:x},umask=0x0*{umask:x}(,(period|freq)=\d+)?"
            if re.fullmatch(f"{raw}|{spelled}", terms):
                return name
        return None
