"""The code at a place in a file, scanned or not."""

from collections.abc import Sequence
from functools import cache, cached_property
from posixpath import basename
from typing import NamedTuple

from avxkit.binary.code_map import CallInstruction, CodeMap, Location
from avxkit.binary.code_map import Function as ScannedFunction
from avxprof.importing.address_space import MappedAddress
from avxprof.importing.records import FileOffset, MappedFile, readable
from avxprof.profile.model import CodeClass, Frame, Function, Object


class CodeAtAddress(NamedTuple):
    """The code at one address. Whether it was sampled or is a caller is up to its stack."""

    frame: Frame
    block_class: CodeClass = "unscanned"
    has_unwind_data: bool = True


class CallSite(NamedTuple):
    code: CodeAtAddress
    call: CallInstruction | None = None
    """None if the file is unscanned, or no call ends here."""
    from_unwinder: bool = False
    """DWARF unwinding found it, and not a walk along frame pointers."""


class ResolvedAddress:
    """A place after the join."""

    def __init__(self, code: CodeAtAddress, place: MappedAddress) -> None:
        self.code, self.place = code, place

    @cached_property
    def as_caller(self) -> CallSite:
        return CallSite(self.code)


class _ScannedSpot(ResolvedAddress):
    def __init__(
        self,
        place: MappedAddress,
        file: "ScannedFile",
        location: Location,
        byte_before: Location | None,
    ) -> None:
        super().__init__(file.code(location), place)
        self._file, self._byte_before = file, byte_before

    @cached_property
    def as_caller(self) -> CallSite:
        # perf prints the return address from frame pointers, and one less from DWARF. Looking
        # for the call tells them apart, whatever perf's version.
        address, code_map = self.code.frame.address, self._file.code_map
        if call := code_map.call_ending_at(address + 1):
            return CallSite(self.code, call, from_unwinder=True)
        if self._byte_before and (call := code_map.call_ending_at(address)):
            return CallSite(self._file.code(self._byte_before), call)
        return CallSite(self.code)


class ScannedFile:
    def __init__(self, path: str, code_map: CodeMap) -> None:
        self._object = Object(readable(path), code_map.build_id, scanned=True)
        self.code_map = code_map
        self._functions: dict[int, Function] = {}
        self.wide_functions = [self._function(found) for found in code_map.wide_functions()]

    def spots(
        self, places: Sequence[MappedAddress], offsets: Sequence[FileOffset]
    ) -> list[ResolvedAddress | None]:
        """None for an offset outside the code."""
        found = self.code_map.locate([*offsets, *(max(offset - 1, 0) for offset in offsets)])
        return [
            location and _ScannedSpot(place, self, location, before)
            for place, location, before in zip(places, found, found[len(offsets) :], strict=False)
        ]

    def code(self, location: Location) -> CodeAtAddress:
        if location.function is None:
            between = Function(self._object, _stand_in(self._object.path), None, None, "unscanned")
            return CodeAtAddress(Frame(between, location.address), has_unwind_data=False)
        frame = Frame(self._function(location.function), location.address, location.spin)
        return CodeAtAddress(frame, location.block_width, location.function.has_unwind_data)

    def _function(self, found: ScannedFunction) -> Function:
        if found.address not in self._functions:
            self._functions[found.address] = Function(
                self._object, found.name, found.symbol, found.address, found.width, found.license
            )
        return self._functions[found.address]


class UnscannedFile:
    """`named` keeps the names that perf gave its functions."""

    def __init__(self, file: MappedFile, *, named: bool) -> None:
        self._object = Object(readable(file.path), file.build_id, scanned=False)
        self._named = named
        self._function = cache(self._new_function)

    def spot(self, place: MappedAddress) -> ResolvedAddress:
        function = self._function(place.printed.symbol if self._named else None)
        return ResolvedAddress(CodeAtAddress(Frame(function, place.printed.address)), place)

    def _new_function(self, printed: str | None) -> Function:
        symbol = printed and readable(printed)
        name = symbol or _stand_in(self._object.path)
        return Function(self._object, name, symbol, None, "unscanned")


def _stand_in(path: str) -> str:
    return path if path.startswith("[") else f"[{basename(path)}]"
