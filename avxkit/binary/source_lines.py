"""From an address to file, line and column."""

from functools import cached_property
from pathlib import Path
from posixpath import normpath
from typing import NamedTuple

from avxkit.binary.native import CodeFileError, SourceLines, source_name, supplementary_file
from avxkit.console.terminal import warn
from avxkit.host.sysroot import Sysroot


class Position(NamedTuple):
    function: str | None
    path: str
    """As the compiler saw it."""
    line: int
    """0 where the compiler merged code from several lines."""
    column: int


class Source(NamedTuple):
    """Where an instruction comes from in the user's own code."""

    path: str
    line: int
    unit: str | None
    producer: str | None
    """The compiler of that compile unit. gcc adds its flags."""


class DebugInfo:
    """The DWARF of one file. If that cannot be read, it knows nothing."""

    def __init__(self, path: Path, sysroot: Sysroot, *, warns: bool = True) -> None:
        self._path, self._sysroot, self._warns = path, sysroot, warns
        self._damaged = False

    def positions(self, address: int) -> tuple[Position, ...]:
        """Where the address is, then each call by which it was inlined. Empty if unknown."""
        try:
            chain = () if self._damaged else self._lines.at(address)
        except (CodeFileError, OSError) as error:
            self._damaged = True
            if self._warns:
                warn(f"cannot read the DWARF of {self._path} ({error}), so it has no source lines")
            return ()
        return tuple(
            Position(p.function and source_name(p.function), normpath(p.path), p.line, p.column)
            for p in chain
        )

    def source(self, address: int) -> Source | None:
        # An intrinsic's innermost line is in the compiler's header. The outermost is the user's.
        if not (chain := self.positions(address)):
            return None
        return Source(chain[-1].path, chain[-1].line, *self._lines.unit_at(address))

    def producer(self, address: int) -> str | None:
        return source.producer if (source := self.source(address)) else None

    @cached_property
    def _lines(self) -> SourceLines:
        name = supplementary_file(self._path)
        in_sysroot = self._sysroot.locate(str(name)) if name and name.is_absolute() else None
        return SourceLines(self._path, in_sysroot or (name and self._path.resolve().parent / name))
