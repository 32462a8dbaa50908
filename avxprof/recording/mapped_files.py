"""Reaches the files that a process has mapped, even in a container or after an upgrade."""

import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path

from avxkit.binary.code_map import CodeMap
from avxkit.console.errors import AvxkitError
from avxkit.console.files import path_of_descriptor
from avxkit.host.processes import Mapping, code_mappings
from avxprof.importing.binaries import is_file
from avxprof.importing.perf_data import PerfView
from avxprof.importing.records import MappedFile

# Well inside the usual limit of 1,024 open files.
_MOST_FILES_HELD = 500
# Where perf looks for its cache under --symfs.
_CACHE = ".debug"


def file_mappings(pids: Iterable[int]) -> Iterator[Mapping]:
    for pid in pids:
        with suppress(OSError):
            yield from (mapping for mapping in code_mappings(pid) if is_file(mapping.path))


class HeldFiles:
    """Keeps mapped files open, for the unwinding and the scan that follow the recording.

    By then a file may be deleted, or its container gone. perf finds the held files in a
    build-id cache, which is laid out in `folder`.
    """

    def __init__(self, folder: Path, cleanup: ExitStack) -> None:
        self.paths: dict[str | int, Path] = {}
        """By build id and by inode."""
        self.shadowed: dict[tuple[int, str], MappedFile] = {}
        """By pid and path: the files whose path leads to another file from here."""
        self._folder, self._cleanup = folder, cleanup
        self._build_ids: dict[tuple[str, int], str | None] = {}
        self._seen: set[tuple[int, tuple[str, int]]] = set()
        self._count = 0

    def look_at(self, pids: Iterable[int]) -> None:
        for mapping in file_mappings(pids):
            identity = (mapping.device, mapping.inode)
            if (mapping.pid, identity) in self._seen or not (route := mapping.reach()):
                continue
            self._seen.add((mapping.pid, identity))
            elsewhere = route != mapping.path
            if identity not in self._build_ids:
                self._build_ids[identity] = None
                # The second half of the room is for files that their paths do not lead to even now.
                if self._count < (_MOST_FILES_HELD if elsewhere else _MOST_FILES_HELD // 2):
                    with suppress(OSError, AvxkitError):
                        self._build_ids[identity] = self._hold(Path(route), mapping.inode)
            if elsewhere and os.path.exists(mapping.path):
                file = MappedFile(mapping.path, self._build_ids[identity], mapping.inode)
                self.shadowed.setdefault((mapping.pid, mapping.path), file)

    def view_for_perf(self) -> PerfView:
        """perf built on libdw unwinds by any file that has the right path, such as the host's
        libc for a container's. So it is shown this machine's files without those."""
        if hidden := {Path(path) for _, path in self.shadowed}:
            _mirror(Path("/"), self._folder, hidden)
        return PerfView(self._folder / _CACHE, self._folder if hidden else None)

    def _hold(self, route: Path, inode: int) -> str | None:
        """Returns its build id."""
        file = self._cleanup.enter_context(route.open("rb"))
        self._count += 1
        path = self.paths[inode] = path_of_descriptor(file.fileno())
        if (build_id := CodeMap(path).build_id) and build_id not in self.paths:
            self.paths[build_id] = path
            entry = self._folder / _CACHE / ".build-id" / build_id[:2] / build_id[2:]
            entry.mkdir(parents=True)
            (entry / "elf").symlink_to(path)
        return build_id


def _mirror(source: Path, copy: Path, hidden: set[Path]) -> None:
    """Link to all that is under `source`, but for the hidden files."""
    on_the_way = {parent for path in hidden for parent in path.parents}
    with suppress(OSError):
        copy.mkdir(exist_ok=True)
        for entry in set(source.iterdir()) - hidden:
            if entry in on_the_way:
                _mirror(entry, copy / entry.name, hidden)
            elif entry.name != _CACHE or source != Path("/"):
                (copy / entry.name).symlink_to(entry)
