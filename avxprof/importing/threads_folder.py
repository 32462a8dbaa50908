"""The folder that `perf record --threads` writes: a header, and each CPU's records in a file."""

import struct
from collections.abc import Iterator
from contextlib import ExitStack
from io import BufferedReader
from pathlib import Path

from avxprof.profile.file import PERF_DATA_MAGIC

HEADER_FILE = "data"
# From perf.data-file-format.txt.
_FILE_HEADER, _SECTION = struct.Struct("<16x5Q16x32s"), struct.Struct("<QQ")
_RECORD_HEADER = struct.Struct("<IHH")
_ATTRIBUTE, _FINISHED_ROUND, _FEATURE = 64, 68, 80
_LARGEST_BODY = 0xFFFF - _RECORD_HEADER.size
_RECORDS_IN_A_ROUND = 64


class PipeOfRecords:
    """Records that are in time order, read as the pipe that perf would have made of them."""

    def __init__(self, preamble: bytes, file: BufferedReader, size: int) -> None:
        self._chunks = self._rounds(preamble, file, file.tell() + size)

    def read(self, _size: int) -> bytes:
        return next(self._chunks, b"")

    @staticmethod
    def _rounds(preamble: bytes, file: BufferedReader, end: int) -> Iterator[bytes]:
        """The reader holds records back, to sort them, until a round ends."""
        # It would not unpack a compressed record that came straight after the header.
        yield preamble + _record(_FINISHED_ROUND, b"")
        while file.tell() < end:
            records: list[bytes] = []
            while len(records) < _RECORDS_IN_A_ROUND and file.tell() < end:
                header = file.read(_RECORD_HEADER.size)
                if (
                    len(header) < _RECORD_HEADER.size
                    or (size := _RECORD_HEADER.unpack(header)[2]) < 8
                ):
                    raise ValueError("a record is incomplete")
                records.append(header + file.read(size - len(header)))
            yield b"".join(records) + _record(_FINISHED_ROUND, b"")


def open_threads_folder(folder: Path, cleanup: ExitStack) -> list[PipeOfRecords]:
    """Raises struct.error or ValueError if it is damaged."""
    header = (folder / HEADER_FILE).read_bytes()
    stride, first, length, start, size, features = _FILE_HEADER.unpack_from(header)

    def section(described_at: int) -> bytes:
        offset, size = _SECTION.unpack_from(header, described_at)
        return header[offset : offset + size]

    preamble = PERF_DATA_MAGIC + struct.pack("<Q", 16)
    for at in range(first, first + length, stride):
        ids_at = at + stride - _SECTION.size
        preamble += _record(_ATTRIBUTE, header[at:ids_at] + section(ids_at))
    present = [bit for bit in range(256) if int.from_bytes(features, "little") >> bit & 1]
    for index, feature in enumerate(present):
        body = struct.pack("<Q", feature) + section(start + size + index * _SECTION.size)
        if len(body) <= _LARGEST_BODY:
            preamble += _record(_FEATURE, body)
    own = cleanup.enter_context((folder / HEADER_FILE).open("rb"))
    own.seek(start)
    return [
        PipeOfRecords(preamble, own, size),
        *(
            PipeOfRecords(preamble, cleanup.enter_context(path.open("rb")), path.stat().st_size)
            for path in sorted(folder.glob(f"{HEADER_FILE}.*"))
        ),
    ]


def _record(kind: int, body: bytes) -> bytes:
    return _RECORD_HEADER.pack(kind, 0, _RECORD_HEADER.size + len(body)) + body
