"""Tells the burst watcher where the workload's files have code that can lower a license."""

import errno
import os
import resource
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cache
from mmap import PAGESIZE
from threading import Event, Thread
from typing import TYPE_CHECKING, NamedTuple

from avxkit.host.processes import Mapping, threads_of
from avxprof.importing.binaries import Binaries, NotScannable
from avxprof.importing.records import MappedFile, readable
from avxprof.native import BurstWatcher
from avxprof.recording.mapped_files import HeldFiles, file_mappings

if TYPE_CHECKING:
    from avxprof.native import TrialRow

# Libraries load early, so look often at first. Later looks take at most 1/200 of a CPU.
_FIRST_PAUSE, _USUAL_PAUSE, _LONGEST_PAUSE, _TIME_PER_COST = 0.02, 0.25, 3.0, 200
# In the last byte of an entry of /proc/PID/pagemap.
_PRESENT_OR_SWAPPED = 0xC0
_CAUSES = {
    errno.EAGAIN: "the machine was too busy for trials to begin on time",
    errno.EBUSY: "a debugger is attached, and may need the CPU's breakpoints",
    errno.ENOSPC: "a debugger or another profiler holds the CPU's breakpoints",
    errno.EPERM: "breakpoints are not permitted, or `ulimit -l` leaves no room for their buffers",
    errno.EMFILE: "the workload's threads need more descriptors than `ulimit -Hn` allows",
    errno.ESRCH: "the workload's threads or processes ran before they could be watched",
}


class CannotWatch(Exception):
    """The message is the reason, as a clause."""


def cause_of(error: int) -> str:
    return _CAUSES.get(error, f"this machine gives no hardware breakpoints ({os.strerror(error)})")


class Site(NamedTuple):
    """A place in a file."""

    function: tuple[str, int]
    """Its path and ELF address."""
    since: int
    """It cannot have run before this time."""


class Watched(NamedTuple):
    trials: "Sequence[TrialRow]"
    places: Sequence[tuple[int, int]]
    """The runtime address of each, and the CPU time of the processes that were known to have it."""
    missed: dict[int, int]
    """The CPU time that no trial stands for, by the errno that says why."""
    sites: dict[int, Site]
    """By runtime address."""
    searched: set[str]
    """The paths of the files whose places were looked for."""


class BurstWatch:
    """Watches the processes and all that they start."""

    def __init__(
        self, pids: Sequence[int], stack_bytes: int, held: HeldFiles, binaries: Binaries
    ) -> None:
        self._held, self._binaries = held, binaries
        self._sites_by_page = cache(self._find_sites)
        self._sites: dict[int, Site] = {}
        self._searched: set[str] = set()
        self._last_look = 0
        self._is_over = Event()
        # Each thread takes a descriptor.
        _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
        try:
            self.watcher = BurstWatcher(stack_bytes // 8 * 8)
        except OSError as error:
            raise CannotWatch(cause_of(error.errno or 0)) from None
        self._first_pids = pids

    def start(self, find_pids: Callable[[], list[int]]) -> Thread:
        """The thread ends after `stop`, once it has finished any scan."""
        for pid in self._first_pids:
            for tid in threads_of(pid):
                self.watcher.add_thread(pid, tid)
        thread = Thread(target=self._keep_looking, args=(find_pids,))
        thread.start()
        return thread

    def stop(self) -> Watched:
        """It does not wait for a scan that is under way, so it copies what that may change."""
        self._is_over.set()
        return Watched(*self.watcher.stop(), self._sites.copy(), self._searched.copy())

    def _keep_looking(self, find_pids: Callable[[], list[int]]) -> None:
        pause, least = 0.0, _FIRST_PAUSE
        while not self._is_over.wait(pause):
            before, scanned = time.thread_time(), self._sites_by_page.cache_info().misses
            began = time.monotonic_ns()
            mappings = list(file_mappings(find_pids()))
            self._held.hold(mappings)
            for mapping in mappings:
                if not self._is_over.is_set():
                    self.watcher.add_places(mapping.pid, self._touched(mapping))
                    self._searched.add(readable(mapping.path))
            self._last_look = began
            is_routine = scanned == self._sites_by_page.cache_info().misses
            affordable = is_routine * (time.thread_time() - before) * _TIME_PER_COST
            pause = min(max(least, affordable), _LONGEST_PAUSE) if least == _USUAL_PAUSE else least
            least = min(least * 1.5, _USUAL_PAUSE)

    def _touched(self, mapping: Mapping) -> list[int]:
        """The addresses of the sites in pages that the process has touched. No other has run."""
        if not (pages := self._sites_by_page(self._held.file_of(mapping))):
            return []
        count = (mapping.end - mapping.start) // PAGESIZE
        states = bytes([_PRESENT_OR_SWAPPED]) * count
        with suppress(OSError), open(f"/proc/{mapping.tid}/pagemap", "rb", buffering=0) as table:
            states = os.pread(table.fileno(), 8 * count, 8 * (mapping.start // PAGESIZE))[7::8]
        addresses, path = [], readable(mapping.path)
        for page, sites in pages.items():
            index = page - mapping.offset // PAGESIZE
            if 0 <= index < len(states) and states[index] & _PRESENT_OR_SWAPPED:
                for offset, function in sites:
                    addresses.append(mapping.start - mapping.offset + offset)
                    self._sites.setdefault(addresses[-1], Site((path, function), self._last_look))
        return addresses

    def _find_sites(self, file: MappedFile) -> dict[int, list[tuple[int, int]]]:
        """By page: each site's file offset, and the address of its function."""
        pages = defaultdict(list)
        with suppress(NotScannable, OSError):
            for offset, function in self._binaries.open(file).module.burst_sites():
                pages[offset // PAGESIZE].append((offset, function))
        return pages
