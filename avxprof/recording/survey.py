"""What `record` must learn of the processes while they live: their files and switches."""

import os
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from threading import Lock
from typing import NamedTuple

from avxkit.binary.code_map import CodeMap
from avxkit.console.errors import AvxkitError
from avxkit.console.files import path_of_descriptor
from avxkit.host.processes import Mapping, code_mappings
from avxprof.importing.binaries import is_file
from avxprof.importing.inspection import SWITCHES
from avxprof.importing.records import MappedFile
from avxprof.profile.model import Profile

# Well inside the usual limit of 1,024 open files.
_MOST_FILES_HELD = 500
# Libraries load early, so look often at first. After that, looks take at most 1/100 of a CPU.
_FIRST_PAUSE, _USUAL_PAUSE, _LONGEST_PAUSE, _PAUSE_PER_COST = 0.02, 0.25, 2.0, 100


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
