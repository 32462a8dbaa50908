"""Finds the very file that was recorded, or says why it cannot be scanned."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path

from avxkit.binary.code_map import CodeMap, OtherBuild, open_recorded
from avxkit.binary.source_lines import DebugInfo
from avxkit.console.errors import AvxkitError
from avxkit.console.files import path_of_descriptor
from avxkit.host.sysroot import HOST, Sysroot
from avxprof.importing.records import MappedFile, Wanted
from avxprof.native import Module
from avxprof.profile.model import is_made_at_run_time

VDSO = "[vdso]"
_DEVICE_OR_KERNEL_MODULE = re.compile(r"^/dev/|\.ko(\.(xz|zst|gz))?$")

MISSING = "not found here. Pass --sysroot with the folder that holds the recorded files"
CHANGED = "changed since the recording (another build id). Record again, or pass --sysroot"
UNIDENTIFIED = (
    "recorded with no build id, so a local file may be another build. "
    "If the files here are the ones that ran, pass --sysroot /"
)
REPLACED = (
    "another file is at that path. If it was upgraded, restart the program and record again; "
    "if it is in a container, let it run for a few seconds"
)


class NotScannable(Exception):
    """The message is the reason, worded to follow a list of files."""


class OpenFile:
    def __init__(self, code_map: CodeMap, root: Sysroot) -> None:
        self.code_map, self._root = code_map, root
        self.module = Module(code_map.path, code_map.debug_file)
        self.version = _version(code_map.path)

    def debug_info(self) -> DebugInfo | None:
        has_own = self.module.has_lines and _version(self.code_map.path) == self.version
        path = self.code_map.debug_file or (self.code_map.path if has_own else None)
        return DebugInfo(Path(path), self._root) if path else None


def _version(path: Path) -> tuple[int, ...]:
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns
    return ()


class Binaries:
    """Where to look for recorded files, and what may stand in for a build id."""

    def __init__(self, sysroot: Sysroot | None = None, wanted: Wanted = "all") -> None:
        self.sysroot, self.wanted = sysroot, wanted
        self.recorded_at_ns: int | None = None
        """When the recording began, if it was made on this machine just now."""
        self.written_at_ns = 0
        """When the recording's file was last changed."""
        self.is_local = False
        """It was recorded under this host name and kernel."""
        self.held: Mapping[str | int, Path] = {}
        """Files that were kept open while recording, by build id and by inode."""
        self.refused: dict[MappedFile, str] = {}
        """Files that must not be scanned, and why."""
        self._opened: dict[MappedFile, OpenFile] = {}

    def open(self, file: MappedFile) -> OpenFile:
        """Raises NotScannable."""
        if file in self.refused:
            raise NotScannable(self.refused[file])
        if file not in self._opened:
            try:
                self._opened[file] = OpenFile(self._find(file), self.sysroot or HOST)
            except OSError as error:
                raise NotScannable(str(error)) from None
        opened = self._opened[file]
        # If it was overwritten in place, as by cp, what we have mapped has changed under us.
        now = _version(opened.code_map.path)
        if now != opened.version and now[:2] == opened.version[:2]:
            raise NotScannable(REPLACED)
        return opened

    def presume(self, file: MappedFile) -> Module | None:
        """For callers and names only: a local file with no build id that seems not to have changed.

        perf notes no build id for a file that only ever appears among the callers.
        """
        is_unidentified = self.is_local and not (file.build_id or self.sysroot)
        if is_unidentified and _is_untouched(file, self.written_at_ns):
            with suppress(OSError):
                return Module(Path(file.path), None)
        return None

    def _find(self, file: MappedFile) -> CodeMap:
        if file.path == VDSO:
            if not self.is_local:
                raise NotScannable(MISSING)
            return self._checked(_own_vdso(), file.build_id, HOST)
        try:
            # By its path if possible, since its debug file may lie beside it.
            if not (file.build_id or self.sysroot or self.recorded_at_ns):
                raise NotScannable(UNIDENTIFIED)
            code = self._checked(file.path, file.build_id, self.sysroot or HOST)
            since = self.recorded_at_ns
            is_same = _is_untouched(file, since) if since else not file.path.endswith(" (deleted)")
            if not (file.build_id or is_same):
                raise NotScannable(REPLACED)
            return code
        except NotScannable:
            if held := self.held.get(file.build_id or file.inode or ""):
                return self._checked(str(held), file.build_id, HOST)
            raise

    def _checked(self, path: str, build_id: str | None, root: Sysroot) -> CodeMap:
        try:
            if code := open_recorded(path, build_id, root):
                return code
        except OtherBuild:
            raise NotScannable(REPLACED if self.recorded_at_ns else CHANGED) from None
        except AvxkitError as error:
            raise NotScannable(str(error)) from None
        raise NotScannable("gone by the end of the recording" if self.recorded_at_ns else MISSING)


@cache
def _own_vdso() -> str:
    """The path of a copy. A kernel gives every 64-bit process the same one."""
    copy = os.memfd_create("vdso")
    if span := re.search(rb"^(\w+)-(\w+) .*\[vdso\]$", Path("/proc/self/maps").read_bytes(), re.M):
        start, end = (int(bound, 16) for bound in span.groups())
        with open("/proc/self/mem", "rb") as memory:
            os.write(copy, os.pread(memory.fileno(), end - start, start))
    return str(path_of_descriptor(copy))


def _is_untouched(file: MappedFile, since_ns: int) -> bool:
    """For a recording made on this machine: its path still leads to the same, unchanged file."""
    try:
        status = os.stat(file.path)
    except OSError:
        return False
    return status.st_ino == file.inode and status.st_ctime_ns <= since_ns


def is_file(path: str) -> bool:
    """False for the kernel, its modules, the vDSO and JIT code."""
    is_special = is_made_at_run_time(path) or _DEVICE_OR_KERNEL_MODULE.search(path)
    return path.startswith("/") and not is_special
