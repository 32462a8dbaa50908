"""Tells the burst watcher where the workload's files have code that can lower a license.

native/perf/src/bursts/mod.rs explains places, trials and sweeps.
"""

import errno
import os
import time
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cache
from mmap import PAGESIZE
from threading import Event, Thread
from typing import NamedTuple

from avxkit.host.processes import Mapping, threads_of
from avxprof.importing.binaries import Binaries, NotScannable
from avxprof.importing.records import MappedFile, readable
from avxprof.native import BurstWatcher
from avxprof.profile.columns import grouped
from avxprof.profile.model import Trial
from avxprof.recording.survey import HeldFiles, Look

# Code that runs only in a short phase must be found within that phase, so check often for pages
# that have come into use. But spend at most 1/100 of a CPU on that.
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


def cause_of(error: int) -> str:
    return _CAUSES.get(error, f"this machine gives no hardware breakpoints ({os.strerror(error)})")


class Watched(NamedTuple):
    trials: Sequence[Trial]
    """In the order in which they ended, and with no licenses yet."""
    places: Sequence[tuple[int, int]]
    """The runtime address of each, and the CPU time of the processes that were known to have it."""
    missed: dict[int, int]
    """The CPU time that no trial stands for, by the errno that says why."""
    functions: dict[int, tuple[str, int]]
    """By the runtime address of a place in a file: the file's path, and its function's address."""
    unused_until: dict[int, int]
    """Likewise: the last time at which its page was seen not to have been used."""
    searched: set[str]
    """The paths of the files that were searched for places."""


class BurstWatch:
    """Raises OSError if this machine gives no breakpoints."""

    def __init__(self, stack_bytes: int, held: HeldFiles, binaries: Binaries) -> None:
        self.watcher = BurstWatcher(stack_bytes // 8 * 8)
        self._held, self._binaries = held, binaries
        self._places_by_page = cache(self._find_places)
        self._functions: dict[int, tuple[str, int]] = {}
        self._unused_until: dict[int, int] = {}
        self._searched: set[str] = set()
        self._look, self._has_news = Look(0, [], []), Event()
        self._unused: dict[Mapping, tuple[set[int], int]] = {}
        """The file's pages that hold places and had not been used, and when that was checked."""
        self._watched: Watched | None = None

    def start(self, pids: Iterable[int]) -> Thread:
        """Returns the thread that searches files. After `stop`, it ends with the file at hand."""
        for pid in pids:
            for tid in threads_of(pid):
                self.watcher.add_thread(pid, tid, pid)
        (thread := Thread(target=self._keep_searching)).start()
        return thread

    def search(self, look: Look) -> None:
        """Has its mappings searched for places, in the background: a large file takes seconds."""
        self._look = look
        self._has_news.set()

    def stop(self) -> Watched:
        """Ends the trials, if they still run, and returns what they found."""
        if not self._watched:
            rows, places, missed = self.watcher.stop()
            # A search may still be under way, so copy what it would change.
            found = self._functions.copy(), self._unused_until.copy(), self._searched.copy()
            trials = [Trial(**row, licenses=()) for row in rows]
            self._watched = Watched(trials, places, missed, *found)
            self._has_news.set()
        return self._watched

    def _keep_searching(self) -> None:
        look = Look(0, [], [])
        while not self._watched:
            self._has_news.clear()
            if look is not self._look:
                last_look_ns, look = look.began_ns, self._look
                known, self._unused = self._unused, {}
                # A mapping that is new did not exist at the last look. One that is known is sent
                # again, because the watcher drops a process's places at an exec.
                for mapping in (mapping for mapping in look.mappings if not self._watched):
                    pages = set(self._places_by_page(self._held.file_of(mapping)))
                    self._unused[mapping] = pages, known.get(mapping, (pages, last_look_ns))[1]
                    self.watcher.add_places(mapping.pid, self._newly_used(mapping))
                    self._searched.add(readable(mapping.path))
            cpu_before = time.thread_time()
            for mapping in self._unused:
                if addresses := self._newly_used(mapping):
                    self.watcher.add_places(mapping.pid, addresses)
            cost = time.thread_time() - cpu_before
            if not self._watched:
                self._has_news.wait(max(cost * _PAUSE_PER_COST, _SHORTEST_PAUSE))

    def _newly_used(self, mapping: Mapping) -> list[int]:
        """The places in the pages that the process has first used since the last call.

        A place in a page that it has never used cannot have run, and needs no sweep.
        """
        pages, checked_ns = self._unused[mapping]
        now_ns, used = time.monotonic_ns(), _used_pages(mapping, pages) if pages else pages
        self._unused[mapping] = pages - used, now_ns
        addresses = []
        for page in used:
            for offset, function in self._places_by_page(self._held.file_of(mapping))[page]:
                addresses.append(address := mapping.start - mapping.offset + offset)
                self._functions.setdefault(address, (readable(mapping.path), function))
                self._unused_until.setdefault(address, checked_ns)
        return addresses

    def _find_places(self, file: MappedFile) -> dict[int, list[tuple[int, int]]]:
        """By page of the file: each place's file offset, and the address of its function."""
        with suppress(NotScannable, OSError):
            sites = self._binaries.open(file).module.burst_sites()
            return grouped((site[0] // PAGESIZE, site) for site in sites)
        return {}


def _used_pages(mapping: Mapping, pages: set[int]) -> set[int]:
    """Those of the file's pages that are in the process's page table, or all if we cannot tell."""
    count, first = (mapping.end - mapping.start) // PAGESIZE, mapping.offset // PAGESIZE
    states = bytes([_PRESENT_OR_SWAPPED]) * count * os.path.exists(f"/proc/{mapping.tid}")
    with suppress(OSError), open(f"/proc/{mapping.tid}/pagemap", "rb", buffering=0) as table:
        states = os.pread(table.fileno(), 8 * count, 8 * (mapping.start // PAGESIZE))[7::8]
    mapped = (page for page in pages if 0 <= page - first < len(states))
    return {page for page in mapped if states[page - first] & _PRESENT_OR_SWAPPED}
