"""Tells the burst watcher where the workload's files have code that can lower a license."""

import errno
import os
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from functools import cache
from mmap import PAGESIZE
from threading import Event, Thread
from typing import TYPE_CHECKING, NamedTuple

from avxkit.host.processes import Mapping, threads_of
from avxprof.importing.binaries import Binaries, NotScannable
from avxprof.importing.records import MappedFile, readable
from avxprof.native import BurstWatcher
from avxprof.recording.mapped_files import HeldFiles
from avxprof.recording.survey import Look

if TYPE_CHECKING:
    from avxprof.native import TrialRow

# A page that is first used in a short phase must be noticed within that phase. Checking for such
# pages takes at most 1/100 of a CPU.
_SHORTEST_PAUSE, _PAUSE_PER_COST = 0.1, 100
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
    """What is known of a place that lies in a file."""

    function: tuple[str, int]
    """The path of its file, and the ELF address of its function."""
    since: int
    """It cannot have run before this time."""


class _Untouched(NamedTuple):
    """The pages of a mapped file that hold places, and that had not been used by this time."""

    pages: set[int]
    time_ns: int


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
        self._pids, self._held, self._binaries = pids, held, binaries
        self._sites_by_page = cache(self._find_sites)
        self._sites: dict[int, Site] = {}
        self._searched: set[str] = set()
        self._look, self._has_news = Look(0, [], []), Event()
        self._untouched: dict[Mapping, _Untouched] = {}
        self._watched: Watched | None = None
        try:
            self.watcher = BurstWatcher(stack_bytes // 8 * 8)
        except OSError as error:
            raise CannotWatch(cause_of(error.errno or 0)) from None

    def start(self) -> Thread:
        """Returns the thread that searches files. It ends after `stop`, when its scan is done."""
        for pid in self._pids:
            for tid in threads_of(pid):
                self.watcher.add_thread(pid, tid)
        thread = Thread(target=self._keep_searching)
        thread.start()
        return thread

    def search(self, look: Look) -> None:
        """Has its mappings searched for places, in the background: a large file takes seconds."""
        self._look = look
        self._has_news.set()

    def stop(self) -> Watched:
        """Ends the trials, if they still run, and returns what they found."""
        if not self._watched:
            # A search may still be under way, so copy what it would change.
            self._watched = Watched(*self.watcher.stop(), self._sites.copy(), self._searched.copy())
            self._has_news.set()
        return self._watched

    def _keep_searching(self) -> None:
        look = self._look
        while not self._watched:
            self._has_news.clear()
            if look is not self._look:
                unmapped_ns, look = look.began_ns, self._look
                self._take_in(look.mappings, unmapped_ns)
            cpu_before = time.thread_time()
            for mapping in self._untouched:
                if addresses := self._newly_touched(mapping):
                    self.watcher.add_places(mapping.pid, addresses)
            cost = time.thread_time() - cpu_before
            if not self._watched:
                self._has_news.wait(max(cost * _PAUSE_PER_COST, _SHORTEST_PAUSE))

    def _take_in(self, mappings: Sequence[Mapping], unmapped_ns: int) -> None:
        """Those of the mappings that are new did not exist yet at `unmapped_ns`."""
        known, self._untouched = self._untouched, {}
        for mapping in mappings:
            if self._watched:
                return
            pages = self._sites_by_page(self._held.file_of(mapping))
            # Send the places of a known mapping again, since an exec makes the watcher drop them.
            since_ns = known[mapping].time_ns if mapping in known else unmapped_ns
            self._untouched[mapping] = _Untouched(set(pages), since_ns)
            self.watcher.add_places(mapping.pid, self._newly_touched(mapping))
            self._searched.add(readable(mapping.path))

    def _newly_touched(self, mapping: Mapping) -> list[int]:
        """The places in the pages that the process has first used since the last call.

        A place in a page that it has never used cannot have run, and needs no sweep.
        """
        pages, since_ns = self._untouched[mapping]
        if not pages:
            return []
        now_ns, touched = time.monotonic_ns(), _touched_pages(mapping, pages)
        self._untouched[mapping] = _Untouched(pages - touched, now_ns)
        sites = self._sites_by_page(self._held.file_of(mapping))
        addresses, path = [], readable(mapping.path)
        for offset, function in (site for page in touched for site in sites[page]):
            addresses.append(mapping.start - mapping.offset + offset)
            self._sites.setdefault(addresses[-1], Site((path, function), since_ns))
        return addresses

    def _find_sites(self, file: MappedFile) -> dict[int, list[tuple[int, int]]]:
        """By page: each site's file offset, and the address of its function."""
        pages = defaultdict(list)
        with suppress(NotScannable, OSError):
            for offset, function in self._binaries.open(file).module.burst_sites():
                pages[offset // PAGESIZE].append((offset, function))
        return pages


def _touched_pages(mapping: Mapping, pages: set[int]) -> set[int]:
    """Those of the file's pages that are in the process's page table, or all if we cannot tell."""
    count, first = (mapping.end - mapping.start) // PAGESIZE, mapping.offset // PAGESIZE
    states = bytes([_PRESENT_OR_SWAPPED]) * count * os.path.exists(f"/proc/{mapping.tid}")
    with suppress(OSError), open(f"/proc/{mapping.tid}/pagemap", "rb", buffering=0) as table:
        states = os.pread(table.fileno(), 8 * count, 8 * (mapping.start // PAGESIZE))[7::8]
    return {
        p for p in pages if 0 <= p - first < len(states) and states[p - first] & _PRESENT_OR_SWAPPED
    }
