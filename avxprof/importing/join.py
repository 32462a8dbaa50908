"""Joins each distinct place in a recording to the scan of its file."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cache

from avxkit.binary.runtimes import runtime_part
from avxkit.binary.source_lines import DebugInfo
from avxkit.console.errors import AvxkitError
from avxprof.importing.address_space import MappedAddress
from avxprof.importing.binaries import VDSO, Binaries, NotScannable, is_file
from avxprof.importing.records import FileOffset, MappedFile, readable
from avxprof.importing.spots import ResolvedAddress, ScannedFile, spots_without_file
from avxprof.importing.symbol_anchors import offsets_by_symbols
from avxprof.profile.model import Frame, Function, Object, SourceLine, unscanned_cause

_UNPLACED = (
    "the text does not say where it was loaded. Save it with `perf script --show-mmap-events`, "
    "or read the perf.data"
)
_UNREAD = {
    "kernel": "the kernel's code is read only while recording as root, if there is a /proc/kcore",
    "jit": "JIT code is read while recording, from a process that you may attach a debugger to",
    "missing": "nothing is known to have been mapped there",
}
# In place of an offset that could not be worked out. No code is there.
_ELF_HEADER = FileOffset(0)


class Join:
    """The spot of each place, the wide functions of all files, and what went unscanned."""

    def __init__(
        self, places: Sequence[MappedAddress], loaded: Iterable[MappedFile], binaries: Binaries
    ) -> None:
        self.wide_functions: dict[Function, None] = {}
        self.unscanned: dict[str, list[str]] = defaultdict(list)
        """The paths of the files that ran but could not be scanned, by reason."""
        self.files: dict[Object, ScannedFile] = {}
        self._binaries = binaries
        self._debug_info: dict[Object, DebugInfo] = {}
        # In a non-PIE program one number can be read both ways, so other frames have to decide.
        self._chains_hold_offsets = any(
            place.mapped and place.may_be_offset and place.offset is None for place in places
        )
        identify = cache(binaries.identify)
        by_file: dict[MappedFile, list[int]] = {identify(file): [] for file in loaded}
        for index, place in enumerate(places):
            by_file.setdefault(identify(place.file), []).append(index)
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

    def _spots_in(self, file: MappedFile, places: Sequence[MappedAddress]) -> list[ResolvedAddress]:
        reason = _UNREAD[unscanned_cause(Object(file.path, None, False))]
        try:
            if is_file(file.path) or (file.path == VDSO and self._binaries.is_local):
                return self._scan(file, places)
        except (NotScannable, AvxkitError, OSError) as error:
            reason = str(error)
            if places and file.path != VDSO:
                self.unscanned[reason].append(readable(file.path))
        return spots_without_file(file, places, reason)

    def _scan(self, file: MappedFile, places: Sequence[MappedAddress]) -> list[ResolvedAddress]:
        opened = self._binaries.open(file)
        scanned = ScannedFile(file.path, opened)
        unmapped = [place for place in places if not place.mapped]
        guesses = offsets_by_symbols(opened.code_map, unmapped)
        remaining = iter(guesses)
        offsets = [self._offset(place) if place.mapped else next(remaining) for place in places]
        spots = scanned.spots(places, [offset or _ELF_HEADER for offset in offsets])
        if guesses and not any(spots):
            raise NotScannable(_UNPLACED)
        self.files[scanned.object] = scanned
        self.wide_functions |= dict.fromkeys(scanned.wide_functions)
        # Every stack passes through libc, whose lines take long to read and are not the user's.
        if not runtime_part(file.path) and (debug_info := opened.debug_info()):
            self._debug_info[scanned.object] = debug_info
        outside = [place for place, spot in zip(places, spots, strict=True) if not spot]
        others = iter(spots_without_file(file, outside, "the address is outside the file's code"))
        return [spot or next(others) for spot in spots]

    def _offset(self, place: MappedAddress) -> FileOffset | None:
        if place.may_be_offset and self._chains_hold_offsets:
            return FileOffset(place.printed.address)
        return place.offset
