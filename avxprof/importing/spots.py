"""The code at a place in a file, scanned or not."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import cached_property
from posixpath import basename
from typing import TYPE_CHECKING, NamedTuple

from avxprof.importing.binaries import OpenFile
from avxprof.importing.records import FileOffset, MappedFile, Place, readable
from avxprof.native import Call
from avxprof.profile.model import CODE_CLASSES, Block, CodeClass, Frame, Function, Object

if TYPE_CHECKING:
    from avxprof.native import BlockRow, FunctionRow, LocationRow


class CodeAtAddress(NamedTuple):
    """The code at one address. Whether it was sampled or is a caller is up to its stack."""

    frame: Frame
    block_class: CodeClass = "unscanned"
    block: Block | None = None
    is_packed: bool = False
    has_unwind_data: bool = True


class CallSite(NamedTuple):
    code: CodeAtAddress
    call: Call | None = None
    """None if the file is unscanned, or no call ends here."""
    from_unwinder: bool = False
    """DWARF unwinding found it, and not a walk along frame pointers."""


class ResolvedAddress:
    """A place after the join."""

    def __init__(self, code: CodeAtAddress, place: Place) -> None:
        self.code, self.place = code, place

    @cached_property
    def as_caller(self) -> CallSite:
        return CallSite(self.code)


class _ScannedSpot(ResolvedAddress):
    def __init__(
        self, code: CodeAtAddress, place: Place, file: "ScannedFile", offset: FileOffset
    ) -> None:
        self.code, self.place, self._file, self._offset = code, place, file, offset

    @cached_property
    def as_caller(self) -> CallSite:
        # perf prints the return address from frame pointers, and one less from DWARF. Looking
        # for the call tells them apart, whatever perf's version.
        address, module = self.code.frame.address, self._file.module
        if call := module.call_ending_at(address + 1):
            return CallSite(self.code, call, from_unwinder=True)
        if (call := module.call_ending_at(address)) and (before := self._file.before[self._offset]):
            return CallSite(self._file.code(before), call)
        return CallSite(self.code)


class ScannedFile:
    def __init__(self, path: str, opened: OpenFile) -> None:
        self.object = Object(readable(path), opened.code_map.build_id, scanned=True)
        self.module, self.path = opened.module, opened.code_map.path
        self._offsets: Sequence[FileOffset] = ()
        self._functions: dict[int, Function] = {}

    @cached_property
    def wide_functions(self) -> list[Function]:
        return list(map(self.function, self.module.wide_functions()))

    def spots(self, places: Sequence[Place]) -> list[ResolvedAddress | None]:
        """None for a place outside the code."""
        # An offset that is not known becomes that of the ELF header, where there is no code.
        offsets = self._offsets = [place.offset or FileOffset(0) for place in places]
        locations = self.module.locate(offsets)
        self._add_hints(self.function(at[1]) for at in locations if at and at[1])
        return [
            location and _ScannedSpot(self.code(location), place, self, offset)
            for place, offset, location in zip(places, offsets, locations, strict=True)
        ]

    def _add_hints(self, sampled: Iterable[Function]) -> None:
        """Only for nameless wide functions, since hints take a pass over the file's code."""
        wanted = {f.address or 0: f for f in sampled if not f.symbol and f.code_class != "scalar"}
        hints = self.module.hints(list(wanted)) if wanted else []
        for (address, function), hint in zip(wanted.items(), hints, strict=True):
            self._functions[address] = replace(function, hint=hint)

    @cached_property
    def before(self) -> "dict[FileOffset, LocationRow | None]":
        """What is at the byte before each spot."""
        found = self.module.locate([max(offset - 1, 0) for offset in self._offsets])
        return dict(zip(self._offsets, found, strict=True))

    def code(self, location: "LocationRow") -> CodeAtAddress:
        address, function, block, spin = location
        if function is None:
            between = Function(self.object, _stand_in(self.object.path), None, None, "unscanned")
            return CodeAtAddress(Frame(between, address), has_unwind_data=False)
        frame = Frame(self.function(function), address, spin)
        return CodeAtAddress(frame, block[0], _block(block), block[4], has_unwind_data=function[5])

    def function(self, row: "FunctionRow") -> Function:
        address, name, symbol, width, license, _ = row
        if address not in self._functions:
            self._functions[address] = Function(self.object, name, symbol, address, width, license)
        return self._functions[address]


def spots_without_file(
    file: MappedFile, places: Sequence[Place], reason: str
) -> list[ResolvedAddress]:
    """A function in memory is as wide as the widest of its blocks that were sampled."""
    recorded = Object(readable(file.path), file.build_id, scanned=False, reason=reason)
    blocks: dict[str | None, list[BlockRow]] = defaultdict(list)
    for place in places:
        blocks[place.symbol] += [place.block] if place.block else []
    functions = {}
    for printed, sampled in blocks.items():
        symbol = printed and readable(printed)
        widths: list[CodeClass] = [block[0] for block in sampled] or ["unscanned"]
        functions[printed] = Function(
            recorded,
            symbol or _stand_in(recorded.path),
            symbol,
            None,
            min(widths, key=CODE_CLASSES.index),
            max((block[1] for block in sampled), default=0),
        )
    spots = []
    for place in places:
        frame, block = Frame(functions[place.symbol], place.address), place.block
        code = (
            CodeAtAddress(frame, block[0], _block(block), block[4])
            if block
            else CodeAtAddress(frame)
        )
        spots.append(ResolvedAddress(code, place))
    return spots


def _block(row: "BlockRow") -> Block | None:
    return Block(*row[1:4]) if row[2] else None


def _stand_in(path: str) -> str:
    return path if path.startswith("[") else f"[{basename(path)}]"
