"""What a recording's header says: its host, and what its events mean."""

import os
import re
from typing import NamedTuple

from avxkit.host.cpu_models import CORE_POWER, LICENSE_UMASKS, cpu_model
from avxkit.host.machine import PERF_TYPE_SOFTWARE, Host

_EDGE_DETECT = 1 << 18
_HYBRID = re.compile(r"cpu_(?:core|atom|lowpower)/(.*)/(\w*)")
# `record` switches from the first to the second, so each has a part of the time.
FAST_TIMER, SLOW_TIMER = "cpu-clock-fast", "cpu-clock-slow"
_NAMES = {
    **dict.fromkeys(("cpu-clock", "task-clock", FAST_TIMER, SLOW_TIMER), "time"),
    **{name: name for name in LICENSE_UMASKS},
    "core_power.throttle": "throttle",
    **{f"core_power.lvl{level}_turbo_license": f"lvl{level}" for level in range(3)},
}


class Event(NamedTuple):
    perf_name: str
    name: str
    unit: str
    """Of its period."""
    user_only: bool
    is_license: bool
    simulated: bool
    counts_phases: bool
    is_part: bool
    """Of the event: that of one kind of core, or of one of `record`'s timers."""


class Header:
    """Text saved without `--header` has none, and then events go by their names alone."""

    def __init__(self) -> None:
        self.fields: dict[str, str] = {}
        self.events: list[Event] = []

    @property
    def host(self) -> Host:
        cpu_id = self.fields.get("cpuid", "")
        if numbers := re.fullmatch(r"(\w+),(\d+),(\d+),(\d+)", cpu_id):
            vendor, family, model, stepping = numbers.groups()
            cpu_id = f"{vendor}-{family}-{int(model):X}-{int(stepping):X}"
        return Host(self.fields.get("hostname", "unknown"), self.fields.get("cpudesc", ""), cpu_id)

    @property
    def is_local(self) -> bool:
        here = os.uname()
        return (self.host.name, self.fields.get("os release")) == (here.nodename, here.release)

    def declare(
        self, perf_name: str, kind: int = 0, config: int = 0, user_only: bool = False
    ) -> None:
        terms = re.split("[/:]", perf_name.lower().removeprefix("cpu/"))[0]
        name = _NAMES.get(terms.split(",")[0]) or self._license_encoded_by(terms)
        is_license = name in LICENSE_UMASKS
        phases = is_license and bool(config & _EDGE_DETECT)
        is_cycles = (is_license or "cycles" in perf_name) and not phases
        unit = "ns" if name == "time" else "cycles" if is_cycles else "events"
        if hybrid := _HYBRID.fullmatch(perf_name):
            name = ":".join(filter(None, hybrid.groups()))
        is_part = bool(hybrid) or terms in (FAST_TIMER, SLOW_TIMER)
        flags = user_only, is_license, is_license and kind == PERF_TYPE_SOFTWARE, phases, is_part
        self.events.append(Event(perf_name, name or perf_name or "samples", unit, *flags))

    def _license_encoded_by(self, terms: str) -> str | None:
        """A raw encoding, r4028 or event=0x28,umask=0x40, counts only on a CPU that has it."""
        for name, umask in cpu_model(self.host.cpu_id).umasks.items():
            raw = rf"r0*{umask:x}{CORE_POWER:x}"
            spelled = rf"event=0x{CORE_POWER:x},umask=0x0*{umask:x}(,(period|freq)=\d+)?"
            if re.fullmatch(f"{raw}|{spelled}", terms):
                return name
        return None
