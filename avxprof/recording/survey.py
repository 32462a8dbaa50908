"""What `record` must learn of the processes while they live: their files, switches and CPU time."""

import errno
import os
import resource
import sys
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from threading import Lock
from typing import NamedTuple

from avxkit.binary.code_map import CodeMap
from avxkit.console.errors import AvxkitError
from avxkit.console.files import path_of_descriptor
from avxkit.host import syscalls
from avxkit.host.processes import Mapping, code_mappings, cpu_ticks, threads_of
from avxprof.importing.binaries import is_file
from avxprof.importing.inspection import SWITCHES
from avxprof.importing.records import MappedFile
from avxprof.profile.model import Profile

# Well inside the usual limit of 1,024 open files.
_MOST_FILES_HELD = 500
# Libraries load early, so look often at first. After that, looks take at most 1/100 of a CPU.
_FIRST_PAUSE, _USUAL_PAUSE, _LONGEST_PAUSE, _PAUSE_PER_COST = 0.02, 0.25, 2.0, 100
_TICK = 1 / os.sysconf("SC_CLK_TCK")


def file_mappings(pids: Iterable[int]) -> Iterator[Mapping]:
    for pid in pids:
        with suppress(OSError):
            yield from (mapping for mapping in code_mappings(pid) if is_file(mapping.path))


class HeldFiles:
    """Keeps mapped files open: by their scan they may be deleted, or their container gone."""

    def __init__(self, cleanup: ExitStack) -> None:
        self.paths: dict[str | int, Path] = {}
        """By build id and by inode."""
        self._shadowed: dict[tuple[int, str], MappedFile] = {}
        """By pid and path: the files whose path leads to another file from here."""
        self._cleanup = cleanup
        self._lock = Lock()
        self._build_ids: dict[tuple[str, int], str | None] = {}
        self._seen: set[tuple[int, str, int]] = set()
        self._hold_process = cache(lambda pid: self.hold(file_mappings([pid])))
        self._count = 0

    def hold(self, mappings: Iterable[Mapping]) -> None:
        with self._lock:
            for mapping in mappings:
                key = (mapping.pid, mapping.device, mapping.inode)
                if key not in self._seen and (route := mapping.reach()):
                    self._seen.add(key)
                    self._hold_new(mapping, route)

    def file_of(self, mapping: Mapping) -> MappedFile:
        """The file as perf's records will name it. Hold the mapping first."""
        build_id = self._build_ids.get((mapping.device, mapping.inode))
        return MappedFile(mapping.path, build_id, None if build_id else mapping.inode)

    def identify(self, pid: int, file: MappedFile) -> MappedFile:
        """Corrects perf's idea of a file that was mapped before it attached.

        perf looks up the build id of such a file by its path. If perf may not enter the process's
        container, it finds the build id of the host's file at that path.
        """
        self._hold_process(pid)
        return self._shadowed.get((pid, file.path), file)

    def _hold_new(self, mapping: Mapping, route: str) -> None:
        identity, is_elsewhere = (mapping.device, mapping.inode), route != mapping.path
        if identity not in self._build_ids:
            self._build_ids[identity] = None
            # Keep half of the room for files that cannot be opened by their own path even now.
            if self._count < (_MOST_FILES_HELD if is_elsewhere else _MOST_FILES_HELD // 2):
                with suppress(OSError, AvxkitError):
                    descriptor = os.open(route, os.O_RDONLY)
                    self._cleanup.callback(os.close, descriptor)
                    self._count += 1
                    path = self.paths[mapping.inode] = path_of_descriptor(descriptor)
                    if build_id := CodeMap(path).build_id:
                        self._build_ids[identity] = build_id
                        self.paths.setdefault(build_id, path)
        if is_elsewhere and os.path.exists(mapping.path):
            file = MappedFile(mapping.path, self._build_ids[identity], mapping.inode)
            self._shadowed.setdefault((mapping.pid, mapping.path), file)


class Look(NamedTuple):
    began_ns: int
    pids: list[int]
    mappings: list[Mapping]


class Survey:
    def __init__(self, cleanup: ExitStack) -> None:
        self.files = HeldFiles(cleanup)
        self.next_look = 0.0
        """When the next one is due, by `time.monotonic`."""
        self._pause = _FIRST_PAUSE
        self._switches: dict[int, set[str]] = {}

    def look(self, find_pids: Callable[[], list[int]]) -> Look:
        began, cpu_before = time.monotonic_ns(), time.thread_time()
        pids = find_pids()
        mappings = list(file_mappings(pids))
        self.files.hold(mappings)
        for pid in pids:
            with suppress(OSError):
                # A process that is exiting shows an empty environment.
                if environment := os.fsdecode(Path(f"/proc/{pid}/environ").read_bytes()):
                    pairs = (entry.partition("=") for entry in environment.split("\0"))
                    found = (name for name, _, v in pairs if v and SWITCHES.get(name, "\0") in v)
                    self._switches[pid] = set(found)
        if self._pause < _USUAL_PAUSE:
            self.next_look = time.monotonic() + self._pause
            self._pause *= 1.5
        else:
            affordable = (time.thread_time() - cpu_before) * _PAUSE_PER_COST
            self.next_look = time.monotonic() + min(max(affordable, _USUAL_PAUSE), _LONGEST_PAUSE)
        return Look(began, pids, mappings)

    def with_switches(self, profile: Profile) -> Profile:
        """Notes which variables that force narrower code were set for the sampled processes."""
        names = frozenset(name for p in profile.processes for name in self._switches.get(p.pid, ()))
        inspection = profile.inspection and replace(profile.inspection, variables=names)
        return replace(profile, inspection=inspection)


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
