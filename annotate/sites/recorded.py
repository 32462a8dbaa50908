"""Finds the files that a profile was recorded on, and checks that they are still the same."""

from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path

from avxkit.binary.code_map import CodeMap, open_recorded
from avxkit.binary.debug_files import find_debug_file
from avxkit.binary.native import CodeFile
from avxkit.binary.source_lines import DebugInfo
from avxkit.console.errors import AvxkitError
from avxkit.console.terminal import warn
from avxkit.host.sysroot import Sysroot
from avxprof.profile.model import Object, Profile


@dataclass(frozen=True)
class RecordedBinary:
    object: Object
    code: CodeMap
    debug: DebugInfo


class RecordedBinaries:
    def __init__(self, profile: Profile, sysroot: Sysroot) -> None:
        self._sysroot = sysroot
        self.open_quietly = cache(self._open)
        self._untold: dict[Object, AvxkitError] = {}
        functions = (frame.function for stack in profile.stacks for frame in stack.frames)
        self.objects = list(dict.fromkeys(function.object for function in functions))

    def open(self, recorded: Object) -> RecordedBinary | None:
        """The file, or None, with one warning, if it is not the one that was recorded."""
        binary = self.open_quietly(recorded)
        if error := self._untold.pop(recorded, None):
            warn(f"{error}. Its calls go by the names in the profile, and are not decoded.")
        return binary

    @cached_property
    def at_hand(self) -> list[RecordedBinary]:
        """The files that a call may lead into."""
        return list(filter(None, map(self.open_quietly, self.objects)))

    def _open(self, recorded: Object) -> RecordedBinary | None:
        if not recorded.scanned:
            return None
        try:
            code = open_recorded(recorded.path, recorded.build_id, self._sysroot)
            if code is None:
                raise AvxkitError(f"{recorded.path} is not here (--sysroot says where to look)")
            if code.build_id and not recorded.build_id:
                raise AvxkitError(
                    f"{code.path} has been rebuilt since the recording (record again)"
                )
            debug = find_debug_file(CodeFile(code.path), recorded.path, self._sysroot) or code.path
            return RecordedBinary(recorded, code, DebugInfo(Path(debug), self._sysroot))
        except AvxkitError as error:
            self._untold[recorded] = error
            return None
