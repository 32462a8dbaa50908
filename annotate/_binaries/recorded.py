"""Finds the files that a profile was recorded on, and checks that they are still the same."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from annotate._binaries.debug_info import DebugInfo
from avxprof._profile import Object, Profile
from avxscan._code_map import CodeMap
from avxscan._debug_files import find_debug_file
from avxscan._errors import AvxkitError
from avxscan._native import Elf
from avxscan._sysroot import Sysroot
from avxscan._terminal import warn


@dataclass(frozen=True)
class RecordedBinary:
    object: Object
    code: CodeMap
    debug: DebugInfo


class RecordedBinaries:
    def __init__(self, profile: Profile, sysroot: Sysroot) -> None:
        self._sysroot = sysroot
        self._opened: dict[Object, RecordedBinary | None] = {}
        self._untold: dict[Object, AvxkitError] = {}
        functions = (frame.function for stack in profile.stacks for frame in stack.frames)
        self.objects = list(dict.fromkeys(function.object for function in functions))

    def open(self, recorded: Object) -> RecordedBinary | None:
        """The file, or None, with one warning, if it is not the one that was recorded."""
        binary = self._open_quietly(recorded)
        if error := self._untold.pop(recorded, None):
            warn(f"{error}. Its calls go by the names in the profile, and are not decoded.")
        return binary

    @cached_property
    def at_hand(self) -> list[RecordedBinary]:
        """The files that a call may lead into."""
        return list(filter(None, map(self._open_quietly, self.objects)))

    def _open_quietly(self, recorded: Object) -> RecordedBinary | None:
        if recorded not in self._opened:
            try:
                self._opened[recorded] = self._open(recorded) if recorded.scanned else None
            except AvxkitError as error:
                self._opened[recorded], self._untold[recorded] = None, error
        return self._opened[recorded]

    def _open(self, recorded: Object) -> RecordedBinary:
        path = self._sysroot.locate(recorded.path)
        if path is None:
            raise AvxkitError(f"{recorded.path} is not here (--sysroot says where to look)")
        code_map = CodeMap(Path(path))
        if code_map.build_id != recorded.build_id:
            raise AvxkitError(f"{path} has been rebuilt since the recording (record again)")
        debug_file = find_debug_file(Elf(path), recorded.path, self._sysroot) or path
        return RecordedBinary(recorded, code_map, DebugInfo(Path(debug_file), self._sysroot))
