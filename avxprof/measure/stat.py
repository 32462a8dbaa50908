"""Counts cycles per license with `perf stat`, and takes no samples."""

import math
import os
import re
import subprocess
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from avxkit.console import signals
from avxkit.console.terminal import tell
from avxkit.host.perf import perf_failure, running_perf
from avxkit.host.processes import any_alive, process_tree
from avxkit.host.workload import Workload
from avxprof.analysis.event_meanings import LEVELS
from avxprof.recording.events import LicenseCounters, license_event, probe_license_counters

SEPARATOR = ";"
CPU_TIME = "task-clock"

# perf dresses names up, as in cycles:u or cpu_core/cycles/.
_EVENT = re.compile(rf"{CPU_TIME}|cycles|throttle|lvl[012]")
_USER_ONLY = re.compile(r"[:/]u$")


class Counts(NamedTuple):
    seconds: float
    cpu_seconds: float
    events: Mapping[str, int]
    """Only those that this machine counted."""
    user_only: bool
    """Cycles in the kernel were left out, though its time was not."""
    simulated: bool = False
    obstacle: str = ""
    """Why there are no license counts."""

    @property
    def cycles(self) -> int | None:
        if self.events.keys() >= set(LEVELS):
            return sum(self.events[level] for level in LEVELS)
        return self.events.get("cycles")

    @property
    def ghz(self) -> float | None:
        return self.cycles / self.cpu_seconds / 1e9 if self.cycles and self.cpu_seconds else None

    def share(self, event: str) -> float | None:
        """Of all cycles."""
        return self.events[event] / self.cycles if self.cycles and event in self.events else None


def parse_counts(text: str, seconds: float) -> Counts:
    """Read the output of `perf stat -x`. An event that perf did not count is left out."""
    events: Counter[str] = Counter()
    user_only = False
    for fields in (line.split(SEPARATOR) for line in text.splitlines()):
        if len(fields) < 4 or not (event := _EVENT.search(fields[2])):
            continue
        user_only |= bool(_USER_ONLY.search(fields[2]))
        # The clock's count has the locale's decimal mark, but its running time is the same figure.
        count = fields[3] if event[0] == CPU_TIME else fields[0]
        if count.isdigit():
            events[event[0]] += int(count)
    cpu_seconds = events.pop(CPU_TIME, 0) / 1e9
    return Counts(seconds, cpu_seconds, dict(events), user_only)


def count(command: Sequence[str], pid: int | None, duration: float | None) -> tuple[Counts, int]:
    """Of a command, a process tree or else the whole system. Also returns the exit status."""
    counters = probe_license_counters()
    with signals.deferred():
        if command:
            counts, status = _count_command(counters, command, duration)
        else:
            counts, status = _count_running(counters, pid, duration), 0
    return counts._replace(simulated=counters.simulated, obstacle=counters.obstacle), status


def _count_command(
    counters: LicenseCounters, command: Sequence[str], duration: float | None
) -> tuple[Counts, int]:
    # Our stdout is for the result, which may be JSON.
    workload = Workload(command, duration, prepare=lambda: os.dup2(2, 1))
    with _counting(counters, [workload.pid]) as (perf, finish):
        workload.helpers.add(perf)
        workload.start()
        arrived = signals.wait_until(workload.is_over, workload.deadline)
        try:
            counts = finish()
        finally:
            workload.release(arrived)
    return counts, workload.wait()


def _count_running(counters: LicenseCounters, pid: int | None, duration: float | None) -> Counts:
    pids = None if pid is None else process_tree(pid)
    with _counting(counters, pids) as (_, finish):
        if duration is None:
            tell("Counting. Press Ctrl-C to stop.")
        busy_before, deadline = _busy_seconds(), time.monotonic() + (duration or math.inf)
        signals.wait_until(lambda: pids is not None and not any_alive(pids), deadline)
        busy, counts = _busy_seconds() - busy_before, finish()
    # On the whole system, perf's clock runs on idle CPUs too.
    return counts if pids else counts._replace(cpu_seconds=busy)


@contextmanager
def _counting(
    counters: LicenseCounters, pids: Sequence[int] | None
) -> Iterator[tuple[int, Callable[[], Counts]]]:
    """Once perf is counting, yields its pid and a function that stops it.

    perf counts for as long as its own command runs. That is `cat`, whose echo shows that counting
    has begun, and which ends with its input.
    """
    target = ["--all-cpus"] if pids is None else ["--pid", ",".join(map(str, pids))]
    licenses = [license_event(name, umask) for name, umask in counters.umasks.items()]
    # A hybrid CPU counts each kind of core apart, and perf would scale both up to the whole run.
    unscaled = [] if licenses else ["--no-scale"]
    events = ",".join((CPU_TIME, *(licenses or ["cycles"])))
    arguments = ["stat", "-x", SEPARATOR, "-e", events, *unscaled, *target, "--", "cat"]
    pipe = subprocess.PIPE
    with running_perf(*arguments, stdin=pipe, stdout=pipe, stderr=pipe) as perf:
        assert perf.stdin and perf.stdout
        with suppress(BrokenPipeError):
            os.write(perf.stdin.fileno(), b"\n")
        if not os.read(perf.stdout.fileno(), 1):
            raise perf_failure(perf.communicate()[1], system_wide=pids is None)
        start = time.monotonic()

        def finish() -> Counts:
            seconds, report = time.monotonic() - start, perf.communicate()[1]
            if CPU_TIME not in report:
                raise perf_failure(report or "it counted nothing")
            return parse_counts(report, seconds)

        yield perf.pid, finish


def _busy_seconds() -> float:
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")
