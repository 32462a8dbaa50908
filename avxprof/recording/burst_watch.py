"""Tells the burst watcher where the workload has code that can lower a license."""

import errno
import os
import resource
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from mmap import PAGESIZE
from threading import Event, Thread
from typing import NamedTuple

from avxkit.host.machine import local_host
from avxkit.host.processes import Mapping, threads_of
from avxprof.importing.binaries import Binaries, NotScannable
from avxprof.importing.records import MappedFile, readable
from avxprof.native import BurstWatcher
from avxprof.recording.mapped_files import HeldFiles, file_mappings

# Libraries load early, so look often at first. Later looks take at most 1/200 of a CPU.
_FIRST_PAUSE, _USUAL_PAUSE, _LONGEST_PAUSE, _TIME_PER_COST = 0.02, 0.25, 3.0, 200
# Each thread takes four descriptors for each CPU, and each move a system call for each.
_MOST_THREAD_CPU_PAIRS = 4096
# In the last byte of an entry of /proc/PID/pagemap.
_PRESENT_OR_SWAPPED = 0xC0
_CAUSES = {
    errno.ENOSPC: "a debugger or another profiler holds the CPU's breakpoints",
    errno.EPERM: "breakpoints are not permitted, or `ulimit -l` leaves no room for their buffers",
    errno.EMFILE: "the workload's threads need more descriptors than `ulimit -Hn` allows",
}


class CannotWatch(Exception):
    """The message is the reason, as a clause."""


class Site(NamedTuple):
    path: str
    address: int
    function: int
    """Both are ELF addresses."""
    license: int
    kind: str
    """It lies before the wide code, after it, or within its loop."""


class Window(NamedTuple):
    """A time in which every hit of some targets was counted."""

    start: int
    end: int
    targets: Sequence[int]


class Target(NamedTuple):
    """A runtime address. Forked processes share it."""

    sites: set[Site]
    mapped_at: int
    mapped_seconds: float
    swept_ns: int
    swept_hits: int
    quiet_ns: int
    quiet_until: int
    """How long it was swept before its first hit, and when the last such sweep ended."""


@dataclass(frozen=True)
class Watched:
    targets: Sequence[Target]
    windows: Sequence[Window]
    functions: set[tuple[str, int]]
    """The path and address of each whose sites were all watched, or lay in pages that never ran."""
    hit_ns: int
    was_slowed: bool
    """A breakpoint slowed the workload while it counted."""


class BurstWatch:
    """Watches the processes and all that they start."""

    def __init__(
        self, pids: Sequence[int], stack_bytes: int, held: HeldFiles, binaries: Binaries
    ) -> None:
        self._held, self._binaries = held, binaries
        self._sites_by_page = cache(self._find_sites)
        self._sites: dict[int, set[Site]] = defaultdict(set)
        self._functions: set[tuple[str, int]] = set()
        self._seconds: dict[int, float] = defaultdict(float)
        self._mapped: set[int] = set()
        self._mapped_at: dict[int, int] = {}
        self._looked_at = time.monotonic()
        self._is_over = Event()
        threads = [thread for pid in pids for thread in threads_of(pid)]
        cpus = range(os.sysconf("SC_NPROCESSORS_CONF"))
        if len(threads) * len(cpus) > _MOST_THREAD_CPU_PAIRS:
            raise CannotWatch(
                f"{len(threads)} threads on {len(cpus)} CPUs are too many to attach to"
            )
        is_amd = local_host().cpu_id.startswith("AuthenticAMD")
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        try:
            self.watcher = BurstWatcher(threads, cpus, stack_bytes // 8 * 8, is_amd)
        except OSError as error:
            other = f"this machine gives no hardware breakpoints ({error.strerror})"
            raise CannotWatch(_CAUSES.get(error.errno or 0, other)) from None

    def start(self, find_pids: Callable[[], list[int]]) -> Thread:
        """The thread ends after `stop`, once it has finished any scan."""
        self._looked_at = time.monotonic()
        thread = Thread(target=self._keep_looking, args=(find_pids,))
        thread.start()
        return thread

    def stop(self) -> Watched:
        """It does not wait for a scan that is under way, so it copies what that may change."""
        self._is_over.set()
        rows, windows, was_slowed = self.watcher.stop()
        self._now_mapped(set())
        swept = {address for address, (nanoseconds, _), _ in rows if nanoseconds}
        waiting = (sites for address, sites in self._sites.copy().items() if address not in swept)
        return Watched(
            [
                Target(
                    set(self._sites[at]), self._mapped_at[at], self._seconds[at], *sweeps, *quiet
                )
                for at, sweeps, quiet in rows
            ],
            [Window(*window) for window in windows],
            self._functions - {(s.path, s.function) for sites in waiting for s in set(sites)},
            self.watcher.hit_ns,
            was_slowed,
        )

    def _keep_looking(self, find_pids: Callable[[], list[int]]) -> None:
        pause, least = 0.0, _FIRST_PAUSE
        while not self._is_over.wait(pause):
            before, scanned = time.thread_time(), self._sites_by_page.cache_info().misses
            mappings = list(file_mappings(find_pids()))
            self._held.hold(mappings)
            addresses = {address for mapping in mappings for address in self._touched(mapping)}
            if not self._is_over.is_set():
                self._now_mapped(addresses)
                self.watcher.watch(list(addresses))
            is_routine = scanned == self._sites_by_page.cache_info().misses
            affordable = is_routine * (time.thread_time() - before) * _TIME_PER_COST
            pause = min(max(least, affordable), _LONGEST_PAUSE) if least == _USUAL_PAUSE else least
            least = min(least * 1.5, _USUAL_PAUSE)

    def _now_mapped(self, addresses: set[int]) -> None:
        """An address that came or went since the last look did so halfway, for all we know."""
        since, self._looked_at = self._looked_at, time.monotonic()
        if self._is_over.is_set():
            addresses = self._mapped
        for address, looks in Counter([*self._mapped, *addresses]).items():
            self._seconds[address] += (self._looked_at - since) * looks / 2
        for address in addresses - self._mapped:
            self._mapped_at.setdefault(address, int((since + self._looked_at) / 2 * 1e9))
        self._mapped = addresses

    def _touched(self, mapping: Mapping) -> list[int]:
        """The sites in pages that the process has touched. No other can have run."""
        if self._is_over.is_set() or not (
            pages := self._sites_by_page(self._held.file_of(mapping))
        ):
            return []
        count = (mapping.end - mapping.start) // PAGESIZE
        states = bytes([_PRESENT_OR_SWAPPED]) * count
        with suppress(OSError), open(f"/proc/{mapping.tid}/pagemap", "rb", buffering=0) as table:
            states = os.pread(table.fileno(), 8 * count, 8 * (mapping.start // PAGESIZE))[7::8]
        addresses = []
        for page, sites in pages.items():
            index = page - mapping.offset // PAGESIZE
            if 0 <= index < len(states) and states[index] & _PRESENT_OR_SWAPPED:
                for offset, site in sites:
                    addresses.append(mapping.start - mapping.offset + offset)
                    self._sites[addresses[-1]].add(site)
        return addresses

    def _find_sites(self, file: MappedFile) -> dict[int, list[tuple[int, Site]]]:
        pages = defaultdict(list)
        with suppress(NotScannable, OSError):
            for offset, *fields in self._binaries.open(file).module.burst_sites():
                site = Site._make((readable(file.path), *fields))
                pages[offset // PAGESIZE].append((offset, site))
                if not self._is_over.is_set():
                    self._functions.add((site.path, site.function))
        return pages
