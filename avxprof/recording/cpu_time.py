"""The CPU time that a workload really uses, to hold the sampled time against."""

import os
import resource
import sys
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from pathlib import Path

from avxkit.host import syscalls
from avxkit.host.processes import cpu_ticks, threads_of


class CpuTime:
    """Counts from now, or from their next exec, in the processes or (None) the whole system."""

    def __init__(self, pids: list[int] | None, cleanup: ExitStack, *, from_exec: bool) -> None:
        self._system_before = _system_seconds() if pids is None else None
        self._counters: list[int] | None = []
        self._ticks_before = {pid: cpu_ticks(pid) or (0, 0) for pid in pids or ()}
        self._ticks = dict(self._ticks_before)
        self._reaped_before = resource.getrusage(resource.RUSAGE_CHILDREN)
        try:
            for thread in (thread for pid in pids or () for thread in threads_of(pid)):
                with suppress(ProcessLookupError):
                    self._counters.append(syscalls.open_task_clock(thread, from_exec=from_exec))
                    cleanup.callback(os.close, self._counters[-1])
        except OSError:
            self._counters = None

    def look_at(self, pids: Iterable[int]) -> None:
        """The counters cannot tell user mode from the kernel, so that split comes from /proc."""
        self._ticks |= {pid: ticks for pid in pids if (ticks := cpu_ticks(pid))}

    def seconds(self) -> tuple[float, float] | None:
        """In user mode, and in all. None if it could not be counted."""
        if self._system_before:
            user, busy = _system_seconds()
            return user - self._system_before[0], busy - self._system_before[1]
        if self._counters is None:
            return None
        total = sum(int.from_bytes(os.read(c, 8), sys.byteorder) for c in self._counters) / 1e9
        before, now = self._reaped_before, resource.getrusage(resource.RUSAGE_CHILDREN)
        user, system = now.ru_utime - before.ru_utime, now.ru_stime - before.ru_stime
        for pid, ticks in self._ticks.items():
            earlier = self._ticks_before.get(pid, (0, 0))
            user += max(ticks[0] - earlier[0], 0) / os.sysconf("SC_CLK_TCK")
            system += max(ticks[1] - earlier[1], 0) / os.sysconf("SC_CLK_TCK")
        return total * user / (user + system) if user else total, total


def _system_seconds() -> tuple[float, float]:
    """Interrupts are left out, because those of an idle CPU are not sampled."""
    user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
    tick = os.sysconf("SC_CLK_TCK")
    return (user + nice) / tick, (user + nice + system) / tick
