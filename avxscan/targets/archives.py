"""Reads each kind of archive from start to end, in bounded memory, and passes on each member."""

import bz2
import gzip
import io
import lzma
import os
import stat
import struct
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from typing import IO, Any, Protocol, TypeAlias, cast

from avxkit.binary.kinds import UNPACK
from avxscan.targets.tree import Folder, Link, Unread

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

MIB = 1 << 20
_MOST_ZIP_LIST_BYTES = 128 * MIB
_MOST_HEADER_BYTES = MIB
_MOST_LINK_BYTES = 4096
_ZIP_END_BYTES = 22 + 0xFFFF  # The end record, and its comment.

# What the readers raise for a damaged file. An xz header can ask for 4 GiB of memory.
_FORMAT_ERRORS = (zipfile.BadZipFile, tarfile.TarError, zlib.error, lzma.LZMAError, zstd.ZstdError)
_BAD_NUMBERS = (struct.error, LookupError, OverflowError, MemoryError)
DAMAGE = (*_FORMAT_ERRORS, *_BAD_NUMBERS, EOFError, RuntimeError, ValueError)


class Readable(Protocol):
    def read(self, size: int, /) -> bytes: ...


Member: TypeAlias = Readable | str | Link | Folder | None
"""A file's contents, a symlink's target, a hard link, a folder, or None for any other kind."""
Add: TypeAlias = Callable[[str, int, Member], None]
"""Takes a member's name, its size, and the member, which can be read only during the call."""


class Source:
    """A stream that can be peeked at, and can seek forwards."""

    def __init__(self, stream: Readable, on_read: Callable[[bytes], object] = len) -> None:
        self._stream, self._on_read = stream, on_read
        self._ahead, self._position = b"", 0
        self.header_end = sys.maxsize
        """tarfile keeps a member's extended headers in memory, whatever their size."""

    def peek(self, size: int) -> bytes:
        if len(self._ahead) < size:
            self._on_read(chunk := self._stream.read(size - len(self._ahead)))
            self._ahead += chunk
        return self._ahead[:size]

    def read(self, size: int, /) -> bytes:
        if not 0 <= size <= self.header_end - self._position:
            raise ValueError(f"a header is over the {_MOST_HEADER_BYTES // MIB} MiB limit")
        chunk = self.peek(size)
        self._ahead = self._ahead[size:]
        self._position += len(chunk)
        return chunk

    def tell(self) -> int:
        return self._position

    def seekable(self) -> bool:
        return True

    def seek(self, position: int) -> None:
        if position < self._position:
            raise ValueError("its members overlap")
        while self._position < position and self.read(min(position - self._position, MIB)):
            pass

    def ends_at(self, position: int) -> bool:
        self.seek(position)
        return self._position == position and not self.peek(1)


def decompressed(source: Source) -> Readable:
    head, stream = source.peek(4), cast(IO[bytes], source)
    if head[1:] in (b"\xb5\x2f\xfd", b"\x2a\x4d\x18"):
        # zstd's own default refuses what `--long` writes. Memory is touched only as data comes.
        largest_window: dict[int, int] = {zstd.DecompressionParameter.window_log_max: 31}
        return zstd.ZstdFile(stream, options=largest_window)
    if head.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=stream, mode="rb")
    return bz2.BZ2File(stream) if head.startswith(b"BZh") else lzma.LZMAFile(stream)


def read_tar(source: Source, add: Add) -> bool:
    """Returns whether it has an end mark. Archives may be joined, as in Alpine's packages."""
    has_end_mark = False

    class StrictHeader(tarfile.TarInfo):
        """tarfile takes a damaged header for the end, or skips it, and so loses members."""

        @classmethod
        def fromtarfile(cls, archive: tarfile.TarFile) -> Any:
            nonlocal has_end_mark
            while (block := source.peek(tarfile.BLOCKSIZE)) == bytes(tarfile.BLOCKSIZE):
                has_end_mark = True
                zeros = len(ahead := source.peek(MIB // 16)) - len(ahead.lstrip(b"\0"))
                archive.offset += len(source.read(zeros - zeros % tarfile.BLOCKSIZE))
            if not block:  # tarfile ends here, unless an extended header promised a member.
                return super().fromtarfile(archive)
            has_end_mark, outer_end = False, source.header_end
            source.header_end = min(outer_end, source.tell() + _MOST_HEADER_BYTES)
            try:
                return super().fromtarfile(archive)
            except tarfile.HeaderError as error:
                raise ValueError(f"{error} in a member's header") from None
            finally:
                source.header_end = outer_end

    with tarfile.TarFile(fileobj=cast(IO[bytes], source), tarinfo=StrictHeader) as archive:
        while member := archive.next():
            cast(Any, archive).members.clear()
            if member.issym():
                add(member.name, 0, member.linkname)
            elif member.islnk():
                add(member.name, 0, Link(f"/{member.linkname}", is_hard=True))
            elif contents := archive.extractfile(member):
                add(member.name, 0 if member.issparse() else member.size, contents)
                if not member.issparse() and source.ends_at(member.offset_data + member.size):
                    break  # umoci leaves out the last file's padding, which tarfile insists on.
            else:
                add(member.name, 0, Folder() if member.isdir() else None)
    return has_end_mark


class _ZipSource(io.BufferedReader):
    """zipfile reads the list of members in one piece, of whatever size the file claims."""

    def read(self, size: int | None = -1) -> bytes:
        if size and size > _MOST_ZIP_LIST_BYTES:
            limit = f"{_MOST_ZIP_LIST_BYTES // MIB} MiB limit"
            raise Unread(f"its list of members is over the {limit}. {UNPACK}")
        return super().read(size)


def read_zip(file: str, add: Add) -> None:
    with _ZipSource(io.FileIO(file)) as source, zipfile.ZipFile(source) as archive:
        first = min((member.header_offset for member in archive.infolist()), default=0)
        before = min(max(first, 0), _ZIP_END_BYTES)
        if b"PK\x05\x06" in os.pread(source.fileno(), before, max(first - before, 0)):
            raise Unread("it is two zip archives joined. Scan each on its own.")
        for member in archive.infolist():
            # With any other method, zipfile expands more of a member than it is asked for.
            if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise Unread(f"not compressed with Deflate. {UNPACK}")
            if member.flag_bits & 1:
                raise Unread(f"it is encrypted. {UNPACK}")
            if member.filename.endswith("/") and not member.file_size:
                add(member.filename, 0, Folder())
                continue
            name = member.filename.replace("\\", "/")  # As some Windows tools write it.
            with archive.open(member) as contents:
                size = member.file_size
                is_link = stat.S_ISLNK(member.external_attr >> 16) and size <= _MOST_LINK_BYTES
                is_link = is_link and b"\0" not in cast(Any, contents).peek(1)
                add(name, size, os.fsdecode(contents.read()) if is_link else contents)


def read_folder(top: str, add: Add) -> None:
    """Links are not followed, as in an archive."""
    folders = [top]
    for entry in (entry for folder in folders for entry in list(os.scandir(folder))):
        name = os.path.relpath(entry.path, top)
        if entry.is_symlink():
            add(name, 0, os.readlink(entry))
        elif entry.is_dir():
            folders.append(entry.path)
        elif entry.is_file():
            with open(entry, "rb") as contents:
                add(name, entry.stat().st_size, contents)
