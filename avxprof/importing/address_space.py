"""Turns a process's addresses into places in files."""

from typing import TYPE_CHECKING, NamedTuple

from avxprof.importing.records import FileOffset, Mapped, MappedFile, PrintedFrame, RuntimeAddress
from avxprof.profile.model import UNKNOWN

if TYPE_CHECKING:
    from avxprof.native import BlockRow

_KERNEL_HALF = 1 << 63


class MappedAddress(NamedTuple):
    """A printed frame, with all that its process knew about it."""

    file: MappedFile
    printed: PrintedFrame
    offset: FileOffset | None = None
    """Where it is in the file, if what perf printed is a runtime address."""
    may_be_offset: bool = False
    """What perf printed could itself be an offset into the file's code."""
    mapped: bool = True
    """False if the recording does not say where the file was loaded."""
    block: "BlockRow | None" = None
    """For code that was read from memory while it ran."""

    @property
    def in_kernel(self) -> bool:
        return self.printed.address >= _KERNEL_HALF


class AddressSpace:
    """The code that one process has mapped since its last exec."""

    def __init__(self, inherited: "AddressSpace | None" = None) -> None:
        self._newest_first: list[Mapped] = list(inherited._newest_first) if inherited else []

    @property
    def files(self) -> list[MappedFile]:
        return [mapping.file for mapping in reversed(self._newest_first)]

    def add(self, mapping: Mapped) -> None:
        # Without this a JIT compiler's endless remapping would grow the list without bound.
        self._newest_first = [
            mapping,
            *(old for old in self._newest_first if old.start != mapping.start),
        ]

    def place_of_frame(self, frame: PrintedFrame, *, in_chain: bool) -> MappedAddress:
        mappings = [m for m in self._newest_first if m.file.path == frame.path]
        file = mappings[0].file if mappings else MappedFile(frame.path)
        if frame.file_offset is not None:
            return MappedAddress(file, frame, frame.file_offset)
        # perf names no file for a frame that it calls inlined.
        if frame.inlined and (found := self.place_of_address(RuntimeAddress(frame.address))).offset:
            return found._replace(printed=frame)
        if not mappings:
            return MappedAddress(file, frame, may_be_offset=in_chain, mapped=False)
        may_be_offset = in_chain and any(0 <= frame.address - m.offset < m.size for m in mappings)
        for mapping in mappings:
            if (offset := _offset_in(mapping, frame.address)) is not None:
                return MappedAddress(mapping.file, frame, offset, may_be_offset)
        return MappedAddress(file, frame, None, may_be_offset)

    def place_of_address(self, address: RuntimeAddress) -> MappedAddress:
        for mapping in self._newest_first:
            if (offset := _offset_in(mapping, address)) is not None:
                frame = PrintedFrame(address, None, None, mapping.file.path)
                return MappedAddress(mapping.file, frame, offset)
        return MappedAddress(MappedFile(UNKNOWN), PrintedFrame(address, None, None, UNKNOWN))


def _offset_in(mapping: Mapped, address: int) -> FileOffset | None:
    inside = address - mapping.start
    return FileOffset(mapping.offset + inside) if 0 <= inside < mapping.size else None
