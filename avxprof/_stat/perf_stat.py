"""One run of `perf stat`."""

import math
import os
import subprocess
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from avxprof._events import LicenseCounters, license_event, probe_license_counters
from avxprof._perf import perf_failure, running_perf
from avxprof._process_tree import any_alive, process_tree
from avxprof._recording import signals
from avxprof._recording.workload import Workload
from avxprof._stat.counts import CPU_TIME, SEPARATOR, Counts, parse_counts
from avxscan._terminal import tell


def count(command: Sequence[str], pid: int | None, duration: float | None) -> tuple[Counts, int]:
    """Count a command, a process tree or, given neither, the whole system.

    Also returns the exit status.
    """
    counters = probe_license_counters()
    with signals.deferred():
        if command:
            counts, status = _count_command(counters, command, duration)
        else:
            counts, status = _count_running(counters, pid, duration), 0
    return replace(counts, simulated=counters.simulated, obstacle=counters.obstacle), status


def _count_command(
    counters: LicenseCounters, command: Sequence[str], duration: float | None
) -> tuple[Counts, int]:
    # Our stdout is for the result, which may be JSON.
    workload = Workload(command, duration, stdout_to_stderr=True)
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
    return counts if pids else replace(counts, cpu_seconds=busy)


@contextmanager
def _counting(
    counters: LicenseCounters, pids: Sequence[int] | None
) -> Iterator[tuple[int, Callable[[], Counts]]]:
    """Once perf is counting, yields its pid and a function that stops it.

    perf counts for as long as its own command runs. That is `cat`, whose echo shows that counting
    has begun, and which ends with its input.
    """
    target = ["--all-cpus"] if pids is None else ["--pid", ",".join(map(str, pids))]
    arguments = ["stat", "-x", SEPARATOR, *_event_options(counters), *target, "--", "cat"]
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


def _event_options(counters: LicenseCounters) -> list[str]:
    if licenses := [license_event(name, umask) for name, umask in counters.umasks.items()]:
        return ["-e", ",".join((CPU_TIME, *licenses))]
    # A hybrid CPU counts each kind of core apart, and perf would scale both up to the whole run.
    return ["-e", f"{CPU_TIME},cycles", "--no-scale"]


def _busy_seconds() -> float:
    user, nice, system, _, _, irq, softirq = map(int, Path("/proc/stat").read_text().split()[1:8])
    return (user + nice + system + irq + softirq) / os.sysconf("SC_CLK_TCK")
