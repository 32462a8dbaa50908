"""The source line of a finding, and how its compile unit was compiled."""

import posixpath
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from avxkit.binary.debug_files import find_debug_file
from avxkit.binary.loader import Binary
from avxkit.binary.native import CodeFile, CodeFileError, SourceLines
from avxkit.binary.source_lines import open_source_lines
from avxscan.model import Source


class Sources:
    """Of one file. Debug information that cannot be read gives no sources, and no error."""

    def __init__(self, binary: Binary, code_file: CodeFile) -> None:
        self._root = binary.root
        self._path = find_debug_file(code_file, binary.inner_path, binary.root) or binary.file
        self._kept: dict[int, Source | None] | None = None

    def has_any(self, addresses: Iterable[int]) -> bool:
        return any(map(self.at, addresses))

    def keep(self, addresses: Iterable[int]) -> None:
        """Look these up now, and let go of the file."""
        self._kept = {address: self.at(address) for address in addresses}
        vars(self).pop("_lines", None)

    def at(self, address: int) -> Source | None:
        if self._kept is not None:
            return self._kept.get(address)
        try:
            if not (self._lines and (chain := self._lines.at(address))):
                return None
        except CodeFileError:
            return None
        unit = self._lines.unit_at(address)
        # An intrinsic's innermost line is in the compiler's header. The outermost is the user's.
        return Source(posixpath.normpath(chain[-1].path), chain[-1].line, *unit)

    @cached_property
    def _lines(self) -> SourceLines | None:
        try:
            return open_source_lines(Path(self._path), self._root)
        except (CodeFileError, OSError):
            return None
