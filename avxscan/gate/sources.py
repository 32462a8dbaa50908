"""The source line of a finding, and how its compile unit was compiled."""

import posixpath
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from avxkit.binary.debug_files import find_debug_file
from avxkit.binary.loader import Binary
from avxkit.binary.native import CodeFile, CodeFileError, SourceLines
from avxkit.binary.source_lines import open_source_lines
from avxscan.model import Source

if TYPE_CHECKING:
    from elftools.dwarf.dwarfinfo import DWARFInfo


class Sources:
    """Of one file. Debug information that cannot be read gives no sources, and no error."""

    def __init__(self, binary: Binary, code_file: CodeFile) -> None:
        self._root = binary.root
        self._path = find_debug_file(code_file, binary.inner_path, binary.root) or binary.file
        self._units: dict[int | None, tuple[str | None, str | None]] = {None: (None, None)}
        self._kept: dict[int, Source | None] | None = None

    def has_any(self, addresses: Iterable[int]) -> bool:
        return any(map(self.at, addresses))

    def keep(self, addresses: Iterable[int]) -> None:
        """Look these up now, and let go of the file."""
        self._kept = {address: self.at(address) for address in addresses}
        for opened in ("_lines", "_dwarf"):
            vars(self).pop(opened, None)

    def at(self, address: int) -> Source | None:
        if self._kept is not None:
            return self._kept.get(address)
        try:
            if not (self._lines and (chain := self._lines.at(address))):
                return None
        except CodeFileError:
            return None
        if (unit := self._lines.unit_at(address)) not in self._units:
            self._units[unit] = self._read_unit(unit)
        # An intrinsic's innermost line is in the compiler's header. The outermost is the user's.
        return Source(posixpath.normpath(chain[-1].path), chain[-1].line, *self._units[unit])

    @cached_property
    def _lines(self) -> SourceLines | None:
        try:
            return open_source_lines(Path(self._path), self._root)
        except (CodeFileError, OSError):
            return None

    @cached_property
    def _dwarf(self) -> "DWARFInfo | None":
        from elftools.elf.elffile import ELFFile

        with open(self._path, "rb") as stream:
            vars(self)["_dwarf"] = None  # After a failure, do not try again for each unit.
            return ELFFile(stream).get_dwarf_info(relocate_dwarf_sections=False, follow_links=False)

    def _read_unit(self, offset: int | None) -> tuple[str | None, str | None]:
        try:
            if offset is None or self._dwarf is None:
                return None, None
            attributes = self._dwarf.get_CU_at(offset).get_top_DIE().attributes
        except Exception:  # pyelftools raises all kinds on a damaged file.
            return None, None
        values = (
            getattr(attributes.get(k), "value", None) for k in ("DW_AT_name", "DW_AT_producer")
        )
        name, producer = (
            v.decode(errors="replace") if isinstance(v, bytes) else None for v in values
        )
        return name, producer
