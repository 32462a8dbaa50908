"""Opens compressed files and zip archives, in bounded memory."""

import bz2
import gzip
import io
import lzma
import os
import shutil
import signal
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from subprocess import DEVNULL, PIPE, Popen
from typing import IO, Any

from avxkit.console.errors import AvxkitError

MIB = 1 << 20
MAX_ZIP_LIST_BYTES = 16 * MIB

# zipfile raises RuntimeError for encryption. An xz header can ask for 4 GiB of memory.
DAMAGE = (
    zipfile.BadZipFile,
    gzip.BadGzipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    MemoryError,
    RuntimeError,
    ValueError,
)


def is_zstd(head: bytes) -> bool:
    return head[1:4] in (b"\xb5\x2f\xfd", b"\x2a\x4d\x18")


def decompressed(head: bytes, stream: IO[bytes]) -> AbstractContextManager[Any]:
    """`stream` starts with `head`. For Zstandard it must be a real file."""
    if is_zstd(head):
        return _unzstd(stream)
    if head.startswith(b"\x1f\x8b"):
        return gzip.GzipFile(fileobj=stream, mode="rb")
    return bz2.BZ2File(stream) if head.startswith(b"BZh") else lzma.LZMAFile(stream)


@contextmanager
def _unzstd(file: IO[bytes]) -> Iterator[IO[bytes]]:
    """Python has no Zstandard before 3.14, and a system with such files has the program."""
    if not shutil.which("zstd"):
        raise AvxkitError("compressed with Zstandard. Install zstd.")
    os.lseek(file.fileno(), 0, os.SEEK_SET)
    with Popen(["zstd", "-dc"], stdin=file, stdout=PIPE, stderr=DEVNULL) as zstd:
        assert zstd.stdout
        yield zstd.stdout
    if zstd.returncode not in (0, -signal.SIGPIPE):
        raise ValueError("zstd finds it damaged")


class _ZipSource(io.BufferedReader):
    """zipfile reads the list of members in one piece, of whatever size the file claims."""

    def read(self, size: int | None = -1) -> bytes:
        if size and size > MAX_ZIP_LIST_BYTES:
            raise AvxkitError(
                f"its list of members is over the {MAX_ZIP_LIST_BYTES // MIB} MiB limit. "
                "Unpack it and scan the directory."
            )
        return super().read(size)


@contextmanager
def open_zip(file: IO[bytes]) -> Iterator[zipfile.ZipFile]:
    with (
        _ZipSource(io.FileIO(file.fileno(), closefd=False)) as source,
        zipfile.ZipFile(source) as archive,
    ):
        # zipfile reads no more of a member than it is asked for, with these two methods.
        if {m.compress_type for m in archive.infolist()} - {
            zipfile.ZIP_STORED,
            zipfile.ZIP_DEFLATED,
        }:
            raise AvxkitError("not compressed with Deflate. Unpack it and scan the directory.")
        yield archive
