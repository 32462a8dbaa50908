"""From an address to file, line and column."""

import posixpath
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from avxkit.binary.native import CodeFileError, SourceLines, source_name, supplementary_file
from avxkit.console.terminal import warn
from avxkit.host.sysroot import Sysroot


@dataclass(frozen=True)
class Position:
    function: str | None
    path: str
    """As the compiler saw it."""
    line: int
    """0 where the compiler merged code from several lines."""
    column: int


class DebugInfo:
    def __init__(self, path: Path, sysroot: Sysroot) -> None:
        self._path = path
        self._sysroot = sysroot
        self._damaged = False

    def positions(self, address: int) -> tuple[Position, ...]:
        """Where the address is, then each call by which it was inlined. Empty if unknown."""
        try:
            chain = () if self._damaged else self._lines.at(address)
        except (CodeFileError, OSError) as error:
            self._damaged = True
            warn(f"cannot read the DWARF of {self._path} ({error}), so it has no source lines")
            return ()
        return tuple(
            Position(
                at.function and source_name(at.function),
                posixpath.normpath(at.path),
                at.line,
                at.column,
            )
            for at in chain
        )

    def producer(self, address: int) -> str | None:
        """The compiler of the code at an address and, if it recorded them, its flags."""
        return self._lines.unit_at(address)[1] if self.positions(address) else None

    @cached_property
    def _lines(self) -> SourceLines:
        return open_source_lines(self._path, self._sysroot)


def open_source_lines(path: Path, sysroot: Sysroot) -> SourceLines:
    name = supplementary_file(path)
    in_sysroot = sysroot.locate(str(name)) if name and name.is_absolute() else None
    return SourceLines(path, in_sysroot or (name and path.resolve().parent / name))
