"""Joins each distinct place in a recording to the scan of its file."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from posixpath import basename
from typing import TYPE_CHECKING, NamedTuple

from avxkit.binary.runtimes import runtime_part
from avxkit.console.errors import AvxkitError
from avxkit.console.terminal import warn
from avxkit.console.units import examples
from avxprof.importing.binaries import VDSO, Binaries, NotScannable, OpenFile, is_file
from avxprof.importing.records import MappedFile, Place, readable
from avxprof.profile import model
from avxprof.profile.columns import grouped
from avxprof.profile.model import Block, CodeClass, Frame, Function, Object, SourceLine

if TYPE_CHECKING:
    from avxprof.native import BlockRow, CallRow, FunctionRow, LocationRow

_UNREAD = {
    "kernel": "the kernel's code is read only while recording as root, if there is a /proc/kcore",
    "jit": "JIT code is read while recording, from a process that you may attach a debugger to",
    "missing": "nothing is known to have been mapped there",
}


class Spot(NamedTuple):
    """The code at one address. Whether it was sampled or is a caller is up to its stack."""

    frame: Frame
    has_unwind_data: bool
    block_class: CodeClass = "unscanned"
    block: Block | None = None
    is_packed: bool = False


class CallSite(NamedTuple):
    spot: Spot
    call: "CallRow | None" = None
    """None if the file is unscanned, or no call ends here."""
    from_unwinder: bool = False
    """DWARF unwinding found it, and not a walk along frame pointers."""


class ScannedFile:
    def __init__(self, path: str, opened: OpenFile, places: Mapping[int, Place]) -> None:
        self.object = Object(readable(path), opened.code_map.build_id, scanned=True)
        self.module, self.path = opened.module, opened.code_map.path
        # Every stack passes through libc, whose lines take long to read and are not the user's.
        self.debug_info = None if runtime_part(path) else opened.debug_info()
        self._places = places
        self._functions: dict[int, Function] = {}
        located = self._locate(0)
        # Only nameless wide functions get hints, since those take a pass over the file's code.
        sampled = (self.function(at[1]) for at in located.values() if at[1])
        wanted = {f.address or 0: f for f in sampled if not f.symbol and f.code_class != "scalar"}
        hints = self.module.hints(list(wanted)) if wanted else []
        for address, hint in zip(wanted, hints, strict=True):
            self._functions[address] = replace(wanted[address], hint=hint)
        self.spots = {index: self._spot(at) for index, at in located.items()}
        """By the index of each place that is in the code."""

    @cached_property
    def wide_functions(self) -> list[Function]:
        return list(map(self.function, self.module.wide_functions()))

    def function(self, row: "FunctionRow") -> Function:
        address, name, symbol, width, license, _ = row
        if address not in self._functions:
            self._functions[address] = Function(self.object, name, symbol, address, width, license)
        return self._functions[address]

    def with_lines(self, frame: Frame) -> Frame:
        chain = self.debug_info.positions(frame.address) if self.debug_info else ()
        lines = tuple(SourceLine(at.function, readable(at.path), at.line) for at in chain)
        return replace(frame, lines=lines) if lines else frame

    def call_site(self, index: int) -> CallSite:
        # perf prints the return address from frame pointers, and one less from DWARF. Looking
        # for the call tells them apart, whatever perf's version.
        spot = self.spots[index]
        if call := self.module.call_ending_at(spot.frame.address + 1):
            return CallSite(spot, call, from_unwinder=True)
        if (call := self.module.call_ending_at(spot.frame.address)) and index in self._before:
            return CallSite(self._spot(self._before[index]), call)
        return CallSite(spot)

    @cached_property
    def _before(self) -> "dict[int, LocationRow]":
        return self._locate(1)

    def _locate(self, bytes_back: int) -> "dict[int, LocationRow]":
        # An offset that is not known becomes that of the ELF header, where there is no code.
        offsets = [max((place.offset or 0) - bytes_back, 0) for place in self._places.values()]
        found = self.module.locate(offsets) if offsets else []
        return {index: at for index, at in zip(self._places, found, strict=True) if at}

    def _spot(self, location: "LocationRow") -> Spot:
        address, function, block, spin = location
        if function is None:
            between = Function(self.object, _stand_in(self.object.path), None, None, "unscanned")
            return Spot(Frame(between, address), has_unwind_data=False)
        return _spot(Frame(self.function(function), address, spin), function[5], block)


class Join:
    """The spot of each place, and the wide functions of all files. It warns of unscanned files."""

    def __init__(
        self, places: Sequence[Place], loaded: Iterable[MappedFile], binaries: Binaries
    ) -> None:
        self.places = places
        self.spots: dict[int, Spot] = {}
        self.wide_functions: dict[Function, None] = {}
        self.files: dict[Object, ScannedFile] = {}
        self._holders: dict[int, ScannedFile] = {}
        by_file: dict[MappedFile, dict[int, Place]] = {file: {} for file in loaded}
        for index, place in enumerate(places):
            by_file.setdefault(place.file, {})[index] = place
        unscanned = defaultdict(list)
        for file, own in by_file.items():
            reason = _UNREAD[model.unscanned_cause(Object(file.path, None, False))]
            try:
                if is_file(file.path) or (file.path == VDSO and binaries.is_local):
                    scanned = ScannedFile(file.path, binaries.open(file), own)
                    if binaries.wanted == "all":
                        self.wide_functions |= dict.fromkeys(scanned.wide_functions)
                    self.files[scanned.object] = scanned
                    self.spots |= scanned.spots
                    self._holders |= dict.fromkeys(scanned.spots, scanned)
                    reason = "the address is outside the file's code"
            except (NotScannable, AvxkitError, OSError) as error:
                reason = str(error)
                if own and file.path != VDSO:
                    unscanned[reason].append(readable(file.path))
            recorded = Object(readable(file.path), file.build_id, scanned=False, reason=reason)
            self._add_unscanned(recorded, [index for index in own if index not in self.spots])
        for reason, paths in unscanned.items():
            warn(f"the code in {examples(paths)} is unscanned: {reason}")

    def call_site(self, index: int) -> CallSite:
        file = self._holders.get(index)
        return file.call_site(index) if file else CallSite(self.spots[index])

    def _add_unscanned(self, recorded: Object, indexes: Iterable[int]) -> None:
        """A function in memory is as wide as the widest of its blocks that were sampled."""
        by_symbol = grouped((self.places[i].symbol, (i, self.places[i])) for i in indexes)
        for printed, places in by_symbol.items():
            blocks = [place.block for _, place in places if place.block]
            widths: list[CodeClass] = [block[0] for block in blocks] or ["unscanned"]
            width, license = min(widths, key=model.CODE_CLASSES.index), [b[1] for b in blocks]
            symbol = printed and readable(printed)
            name = symbol or _stand_in(recorded.path)
            function = Function(recorded, name, symbol, None, width, max(license, default=0))
            for index, place in places:
                self.spots[index] = _spot(Frame(function, place.address), True, place.block)


def _spot(frame: Frame, has_unwind_data: bool, row: "BlockRow | None") -> Spot:
    if not row:
        return Spot(frame, has_unwind_data)
    return Spot(frame, has_unwind_data, row[0], Block(*row[1:4]) if row[2] else None, row[4])


def _stand_in(path: str) -> str:
    return path if path.startswith("[") else f"[{basename(path)}]"
