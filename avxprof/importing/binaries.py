"""Finds the very file that was recorded, or says why it cannot be scanned."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from avxkit.binary.code_map import CodeMap, OtherBuild, open_recorded
from avxkit.console.errors import AvxkitError
from avxkit.host.sysroot import HOST, Sysroot
from avxprof.importing.records import MappedFile

_DELETED = " (deleted)"

MISSING = "not found here. --sysroot says where the recorded files are"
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


@dataclass(frozen=True)
class Binaries:
    """Where to look for recorded files, and what may stand in for a build id."""

    sysroot: Sysroot | None = None
    """The user's word that the recorded files are under this folder."""
    recorded_at_ns: int | None = None
    """When the recording began, if it was made on this machine just now."""
    held: Mapping[str | int, Path] = field(default_factory=dict)
    """Files that were kept open while recording, by build id and by inode."""
    build_ids: Mapping[str, str] = field(default_factory=dict)
    """By path, for recordings whose mappings carry none."""

    def identify(self, file: MappedFile) -> MappedFile:
        build_id = file.build_id or self.build_ids.get(file.path)
        return MappedFile(file.path, build_id) if build_id else file

    def open(self, file: MappedFile) -> CodeMap:
        try:
            # By its path if possible, since its debug file may lie beside it.
            if not (file.build_id or self.sysroot or self.recorded_at_ns):
                raise NotScannable(UNIDENTIFIED)
            code = self._opened(file.path, file.build_id, self.sysroot or HOST)
            if not file.build_id and not self._is_unchanged(file):
                raise NotScannable(REPLACED)
            return code
        except NotScannable:
            if held := self.held.get(file.build_id or file.inode or ""):
                return self._opened(str(held), file.build_id, HOST)
            raise

    def _opened(self, path: str, build_id: str | None, root: Sysroot) -> CodeMap:
        try:
            if code := open_recorded(path, build_id, root):
                return code
        except OtherBuild:
            raise NotScannable(REPLACED if self.recorded_at_ns else CHANGED) from None
        except AvxkitError as error:
            raise NotScannable(str(error)) from None
        raise NotScannable("gone by the end of the recording" if self.recorded_at_ns else MISSING)

    def _is_unchanged(self, file: MappedFile) -> bool:
        if self.recorded_at_ns is None:
            return not file.path.endswith(_DELETED)
        return is_untouched(file, self.recorded_at_ns)


def is_untouched(file: MappedFile, since_ns: int) -> bool:
    """For a recording made on this machine: its path still leads to the same, unchanged file."""
    try:
        status = os.stat(file.path)
    except OSError:
        return False
    return status.st_ino == file.inode and status.st_ctime_ns <= since_ns


def is_file(path: str) -> bool:
    """False for the kernel, its modules, the vDSO and JIT code, none of which is scanned."""
    special = path.startswith(("//", "/memfd:", "/dev/", "/SYSV", "/anon_hugepage"))
    jit_map = path.startswith("/tmp/perf-") and path.endswith(".map")
    module = path.removesuffix(".xz").removesuffix(".zst").removesuffix(".gz").endswith(".ko")
    return path.startswith("/") and not (special or jit_map or module)
