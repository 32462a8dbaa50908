"""The running scheduler, as any user can see it."""

import json
import operator
import socket
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

from avxkit.console.errors import AvxkitError

SCHED_EXT = Path("/sys/kernel/sched_ext")
STATUS_SOCKET = "/run/avxsched/status"
_TIMEOUT_SECONDS = 10


class Counters(NamedTuple):
    """In the order of `enum counter` in scheduler/bpf/interface.h."""

    undeclared_ns: int = 0
    scalar_ns: int = 0
    avx_ns: int = 0
    avx_wait_ns: int = 0
    type_changes: int = 0
    migrations: int = 0
    preemptions: int = 0
    overdue_turns: int = 0
    discount_ns: int = 0
    kept_with_waker: int = 0
    moved_by_timer: int = 0


class Snapshot(NamedTuple):
    """The scheduler's settings, and what each CPU has counted over `duration_ns`."""

    avx_cpus: frozenset[int]
    fair_ghz: str | None
    placement: str
    duration_ns: int
    counters: list[Counters]

    @classmethod
    def parse(cls, reply: bytes) -> "Snapshot":
        fields = json.loads(reply)
        counters = [Counters(*column) for column in zip(*fields["counters"], strict=True)]
        settings, uptime_ns = fields["settings"], fields["uptime_ns"]
        avx_cpus = frozenset(settings["avx_cpus"])
        return cls(avx_cpus, settings["fair_ghz"], settings["placement"], uptime_ns, counters)

    def since(self, earlier: "Snapshot") -> "Snapshot":
        pairs = zip(self.counters, earlier.counters, strict=True)
        changes = [Counters(*map(operator.sub, now, then)) for now, then in pairs]
        return self._replace(duration_ns=self.duration_ns - earlier.duration_ns, counters=changes)

    def total(self, cpus: Iterable[int] | None = None) -> Counters:
        rows = self.counters if cpus is None else [self.counters[cpu] for cpu in cpus]
        return Counters(*map(sum, zip(*rows, strict=True)))


def loaded_scheduler() -> str | None:
    """The name of the sched_ext scheduler in charge, if there is one."""
    try:
        return (SCHED_EXT / "root/ops").read_text().strip()
    except OSError:
        return None


def is_loaded() -> bool:
    return loaded_scheduler() == "avxsched"


def snapshot() -> Snapshot:
    """Everything counted since the scheduler started."""
    try:
        with socket.socket(socket.AF_UNIX) as loader:
            loader.settimeout(_TIMEOUT_SECONDS)
            loader.connect(STATUS_SOCKET)
            with loader.makefile("rb") as reply:
                return Snapshot.parse(reply.read())
    except (OSError, ValueError) as error:
        raise AvxkitError(
            f"the scheduler does not answer on {STATUS_SOCKET} ({error}); try again if it is "
            "starting or stopping, and in a container mount the host's /run/avxsched"
        ) from None
