"""Looks through archives that avxscan does not scan, to tell whether they may hold code."""

import io
import shutil
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

from avxkit.binary import kinds
from avxkit.binary.kinds import HEAD_BYTES, Kind
from avxkit.console.errors import AvxkitError
from avxscan.targets.decompress import DAMAGE, MIB, decompressed, is_zstd, open_zip

MAX_READ_BYTES = 128 * MIB
MAX_NESTING = 6


def look_inside(kind: Kind, stream: IO[bytes]) -> Kind:
    """`kind` itself if the file surely holds no x86-64 code, or else one that says why it may."""
    try:
        found = _Search().code_in(stream, "", 0)
    except (*DAMAGE, tarfile.TarError, OSError, AvxkitError) as error:
        cause = str(error).partition(". ")[0] or "out of memory"
        return Kind(f"{kind.name} that may hold code ({cause})", kinds.UNPACK, hides_code=True)
    return Kind(f"{kind.name} that holds {found}", kinds.UNPACK, hides_code=True) if found else kind


class _Search:
    def __init__(self) -> None:
        self._bytes_left = MAX_READ_BYTES

    def spend(self, count: int) -> None:
        self._bytes_left -= count
        if self._bytes_left < 0:
            raise AvxkitError(f"over the {MAX_READ_BYTES // MIB} MiB that avxscan looks through")

    def code_in(self, stream: IO[bytes], name: str, depth: int) -> str | None:
        """Describes the first thing in `stream` that is code, or may hide some."""
        head = stream.read(HEAD_BYTES)
        self.spend(max(len(head), tarfile.BLOCKSIZE))  # Empty members take time too.
        kind = kinds.kind_of(head, name)
        if kind in (kinds.WHEEL, kinds.PACKED_MODULE):
            kind = kinds.kind_of(head, "")
        if kind in (kinds.NATIVE, kinds.THIN_ARCHIVE) or kind.hides_code:
            return f"{name}, {kind.name}" if name else kind.name
        if kind not in kinds.CONTAINERS:
            return None
        if depth == MAX_NESTING:
            raise AvxkitError(f"nested more than {MAX_NESTING} deep")
        whole = io.BufferedReader(_Rewound(head, stream, self))
        if kind == kinds.SCRIPT:
            # Self-extracting installers follow their text with an archive.
            is_text = all(b"\0" not in chunk for chunk in iter(whole.read1, b""))
            return None if is_text else f"binary data after the text{name and ' of '}{name}"
        if kind == kinds.TAR:
            return self._code_in_tar(whole, depth + 1)
        if kind == kinds.COMPRESSED and not is_zstd(head):
            with decompressed(head, whole) as content:
                return self.code_in(content, name, depth + 1)
        with _real_file(stream, whole) as file:
            if kind == kinds.ZIP:
                return self._code_in_zip(file, depth + 1)
            with decompressed(head, file) as content:
                return self.code_in(content, name, depth + 1)

    def _code_in_tar(self, stream: IO[bytes], depth: int) -> str | None:
        # Archives may be joined end to end, as in Alpine's packages.
        with tarfile.open(fileobj=stream, mode="r|", ignore_zeros=True) as archive:
            for member in archive:
                content = archive.extractfile(member) if member.isfile() else None
                if content and (found := self.code_in(content, member.name, depth)):
                    return found
        return None

    def _code_in_zip(self, file: IO[bytes], depth: int) -> str | None:
        with open_zip(file) as archive:
            for member in archive.infolist():
                with archive.open(member) as content:
                    if found := self.code_in(content, member.filename, depth):
                        return found
        return None


class _Rewound(io.RawIOBase):
    """A stream with its head put back, whose reads count against the search's limit."""

    def __init__(self, head: bytes, rest: IO[bytes], search: _Search) -> None:
        self._head, self._rest, self._search = io.BytesIO(head), rest, search

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        size = min(len(buffer), MIB)
        chunk = self._head.read(size) or self._rest.read(size)
        self._search.spend(len(chunk))
        buffer[: len(chunk)] = chunk
        return len(chunk)


@contextmanager
def _real_file(stream: IO[bytes], whole: IO[bytes]) -> Iterator[IO[bytes]]:
    """`stream` if it is a file on disk, or else a nameless copy of its `whole` content."""
    if isinstance(stream, io.FileIO):
        yield stream
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(whole, copy)
        copy.flush()
        yield copy
