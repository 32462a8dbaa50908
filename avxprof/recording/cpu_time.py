"""Counts the workload's CPU time, which shows how much of it the samples missed."""

import errno
import os
import resource
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from avxkit.host import syscalls
from avxkit.host.processes import cpu_ticks, threads_of

_TICK = 1 / os.sysconf("SC_CLK_TCK")


class CpuTime:
    """The CPU time that the processes really use, which shows how much of it the timer missed.

    It counts from now, or from their next exec. With None for `pids`, it counts the whole system.
    """

    def __init__(self, pids: list[int] | None, cleanup: ExitStack, *, from_exec: bool) -> None:
        self._system_before = _system_seconds() if pids is None else None
        self._ticks_before = {pid: cpu_ticks(pid) or (0, 0) for pid in pids or ()}
        self._ticks = dict(self._ticks_before)
        self._reaped_before = resource.getrusage(resource.RUSAGE_CHILDREN)
        self._counters: list[int] | None = None
        with suppress(OSError):
            threads = [(thread,) for pid in pids or () for thread in threads_of(pid)]
            task_clock = partial(syscalls.open_task_clock, from_exec=from_exec)
            self._counters = open_counters(task_clock, threads, cleanup)

    def look_at(self, pids: Iterable[int]) -> float:
        """Notes their time in user mode and in the kernel, which the counters cannot tell apart.

        Returns the CPU seconds that these processes have used in their lives.
        """
        living = {pid: ticks for pid in pids if (ticks := cpu_ticks(pid))}
        self._ticks |= living
        return sum(map(sum, living.values())) * _TICK

    def seconds(self) -> tuple[float, float] | None:
        """In user mode, and in all. None if it could not be counted."""
        if self._system_before:
            user, busy = _system_seconds()
            return user - self._system_before[0], busy - self._system_before[1]
        if self._counters is None:
            return None
        total = total_of(self._counters) / 1e9
        before, now = self._reaped_before, resource.getrusage(resource.RUSAGE_CHILDREN)
        user, system = now.ru_utime - before.ru_utime, now.ru_stime - before.ru_stime
        for pid, ticks in self._ticks.items():
            earlier = self._ticks_before.get(pid, (0, 0))
            user += max(ticks[0] - earlier[0], 0) * _TICK
            system += max(ticks[1] - earlier[1], 0) * _TICK
        return total * user / (user + system) if user else total, total


def open_counters(
    open_one: Callable[..., int], targets: Iterable[tuple[int, ...]], cleanup: ExitStack
) -> list[int]:
    """Calls `open_one` with each target, but skips threads that have exited, and offline CPUs."""
    counters = []
    for target in targets:
        try:
            counters.append(open_one(*target))
            cleanup.callback(os.close, counters[-1])
        except OSError as error:
            if error.errno not in (errno.ESRCH, errno.ENODEV):
                raise
    return counters


def total_of(counters: Iterable[int]) -> int:
    """Reads perf counters, by their descriptors."""
    return sum(int.from_bytes(os.read(counter, 8), sys.byteorder) for counter in counters)


def _system_seconds() -> tuple[float, float]:
    """Interrupts are left out, because those of an idle CPU are not sampled."""
    user, nice, system = map(int, Path("/proc/stat").read_text().split()[1:4])
    return (user + nice) * _TICK, (user + nice + system) * _TICK
