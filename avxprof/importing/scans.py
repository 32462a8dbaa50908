"""Scans the recorded files on another thread, while perf is still unwinding."""

from collections.abc import Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from avxprof.importing.binaries import Binaries, is_file
from avxprof.importing.records import MappedFile
from avxprof.importing.spots import ScannedFile


class Scans:
    """A context manager, which drops the scans that have not begun when it ends."""

    def __init__(self, binaries: Binaries) -> None:
        self.binaries = binaries
        self._thread = ThreadPoolExecutor(1)
        self._begun: dict[MappedFile, Future[ScannedFile]] = {}

    def __enter__(self) -> "Scans":
        return self

    def __exit__(self, *_error: object) -> None:
        self._thread.shutdown(cancel_futures=True)

    def begin(self, files: Iterable[MappedFile]) -> None:
        for file in map(self.binaries.identify, files):
            if file not in self._begun and is_file(file.path):
                self._begun[file] = self._thread.submit(self._scan, file)

    def take(self, file: MappedFile) -> ScannedFile:
        """Raises NotScannable or AvxkitError."""
        begun = self._begun.pop(file, None)
        return begun.result() if begun else self._scan(file)

    def _scan(self, file: MappedFile) -> ScannedFile:
        return ScannedFile(file.path, self.binaries.open(file))
