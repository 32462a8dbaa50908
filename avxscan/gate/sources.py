"""The source line of a finding, and how its compile unit was compiled."""

from collections.abc import Iterable
from pathlib import Path

from avxkit.binary.debug_files import find_debug_file
from avxkit.binary.loader import Binary
from avxkit.binary.native import CodeFile
from avxkit.binary.source_lines import DebugInfo


class Sources:
    """Of one file. Debug information that cannot be read gives no sources, and no error."""

    def __init__(self, binary: Binary, code_file: CodeFile) -> None:
        path = find_debug_file(code_file, binary.inner_path, binary.root) or binary.file
        self.at = DebugInfo(Path(path), binary.root, warns=False).source

    def has_any(self, addresses: Iterable[int]) -> bool:
        return any(map(self.at, addresses))

    def keep(self, addresses: Iterable[int]) -> None:
        """Look these up now, and let go of the file."""
        kept = {address: self.at(address) for address in addresses}
        self.at = lambda address: kept.get(address)
