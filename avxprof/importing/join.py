"""Joins each distinct place in a recording to the scan of its file."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace

from avxkit.binary.runtimes import runtime_part
from avxkit.binary.source_lines import DebugInfo
from avxkit.console.errors import AvxkitError
from avxprof.importing.binaries import VDSO, Binaries, NotScannable, is_file
from avxprof.importing.records import MappedFile, Place, readable
from avxprof.importing.spots import ResolvedAddress, ScannedFile, spots_without_file
from avxprof.profile.model import Frame, Function, Object, SourceLine, unscanned_cause

_UNREAD = {
    "kernel": "the kernel's code is read only while recording as root, if there is a /proc/kcore",
    "jit": "JIT code is read while recording, from a process that you may attach a debugger to",
    "missing": "nothing is known to have been mapped there",
}


class Join:
    """The spot of each place, the wide functions of all files, and what went unscanned."""

    def __init__(
        self, places: Sequence[Place], loaded: Iterable[MappedFile], binaries: Binaries
    ) -> None:
        self.wide_functions: dict[Function, None] = {}
        self.unscanned: dict[str, list[str]] = defaultdict(list)
        """The paths of the files that ran but could not be scanned, by reason."""
        self.files: dict[Object, ScannedFile] = {}
        self._binaries = binaries
        self._debug_info: dict[Object, DebugInfo] = {}
        by_file: dict[MappedFile, list[int]] = {file: [] for file in loaded}
        for index, place in enumerate(places):
            by_file.setdefault(place.file, []).append(index)
        spots: dict[int, ResolvedAddress] = {}
        for file, indexes in by_file.items():
            found = self._spots_in(file, [places[index] for index in indexes])
            spots.update(zip(indexes, found, strict=True))
        self.spots = [spots[index] for index in range(len(places))]

    @property
    def has_debug_info(self) -> bool:
        return bool(self._debug_info)

    def with_lines(self, frame: Frame) -> Frame:
        if not (debug_info := self._debug_info.get(frame.function.object)):
            return frame
        chain = debug_info.positions(frame.address)
        lines = (SourceLine(at.function, readable(at.path), at.line) for at in chain)
        return replace(frame, lines=tuple(lines))

    def producer(self, frame: Frame) -> str | None:
        debug_info = self._debug_info.get(frame.function.object)
        return debug_info.producer(frame.address) if debug_info else None

    def _spots_in(self, file: MappedFile, places: Sequence[Place]) -> list[ResolvedAddress]:
        reason = _UNREAD[unscanned_cause(Object(file.path, None, False))]
        try:
            if is_file(file.path) or (file.path == VDSO and self._binaries.is_local):
                return self._scan(file, places)
        except (NotScannable, AvxkitError, OSError) as error:
            reason = str(error)
            if places and file.path != VDSO:
                self.unscanned[reason].append(readable(file.path))
        return spots_without_file(file, places, reason)

    def _scan(self, file: MappedFile, places: Sequence[Place]) -> list[ResolvedAddress]:
        opened = self._binaries.open(file)
        scanned = ScannedFile(file.path, opened)
        spots = scanned.spots(places)
        self.files[scanned.object] = scanned
        self.wide_functions |= dict.fromkeys(scanned.wide_functions)
        # Every stack passes through libc, whose lines take long to read and are not the user's.
        if not runtime_part(file.path) and (debug_info := opened.debug_info()):
            self._debug_info[scanned.object] = debug_info
        outside = [place for place, spot in zip(places, spots, strict=True) if not spot]
        others = iter(spots_without_file(file, outside, "the address is outside the file's code"))
        return [spot or next(others) for spot in spots]
