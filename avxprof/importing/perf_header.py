"""Reads the header of perf.data. See perf.data-file-format.txt."""

import os
import struct
from io import BytesIO
from itertools import zip_longest
from typing import TYPE_CHECKING, BinaryIO

from avxprof.importing.header import Header

if TYPE_CHECKING:
    from avxprof.native import Readable

PIPE_HEADER_SIZE, FILE_HEADER_SIZE = 16, 104
# A record's kind, and its size with these eight bytes.
RECORD_HEAD = struct.Struct("<I2xH")
_ATTRIBUTE, _FEATURE = 64, 80
_BUILD_IDS, _EVENT_NAMES = 2, 12
# The features that are one string, under the names that `perf script --header` gives them.
_FIELDS = {3: "hostname", 4: "os release", 8: "cpudesc", 9: "cpuid"}
_EXCLUDE_KERNEL, _BUILD_ID_HAS_SIZE = 1 << 5, 1 << 15
# A damaged header may state any size.
_LARGEST_SECTION = 64 << 20
# By type and config, for a recording that does not name its events.
_HARDWARE = "cycles instructions cache-references cache-misses branch-instructions branch-misses"
_SOFTWARE = "cpu-clock task-clock page-faults context-switches cpu-migrations"
_GENERIC_NAMES = {0: dict(enumerate(_HARDWARE.split())), 1: dict(enumerate(_SOFTWARE.split()))}


class PerfHeader(Header):
    """Damage raises ValueError or struct.error."""

    def __init__(self) -> None:
        super().__init__()
        self.attributes: list[tuple[bytes, bytes]] = []
        """Each event's perf_event_attr, and the ids of its counters."""
        self.build_ids: dict[str, str] = {}
        """By path."""
        self._names: list[str] = []
        self.is_pipe = True

    def read_file(self, file: BinaryIO) -> tuple[int, int]:
        """In either format. Returns where the records start and end."""
        file_size = os.fstat(file.fileno()).st_size
        self.is_pipe = os.pread(file.fileno(), 8, 8) != FILE_HEADER_SIZE.to_bytes(8, "little")
        if self.is_pipe:
            read_ahead = self.read_pipe(file)
            return file.tell() - len(read_ahead), file_size

        def section(start: int, size: int) -> bytes:
            if size > _LARGEST_SECTION or start + size > file_size:
                raise ValueError("a section is missing")
            return os.pread(file.fileno(), size, start)

        head = section(0, FILE_HEADER_SIZE)
        stride, *events, start, size, flags = struct.unpack("<16x5Q16x32s", head)
        if not size:
            raise ValueError("perf did not finish it")
        for attribute, *ids in struct.iter_unpack(f"<{stride - 16}sQQ", section(*events)):
            self.attributes.append((attribute, section(*ids)))
        features = [bit for bit in range(256) if int.from_bytes(flags, "little") >> bit & 1]
        places = struct.iter_unpack("<QQ", section(start + size, 16 * len(features)))
        for feature, place in zip(features, places, strict=True):
            self._add_feature(feature, section(*place))
        self._declare_events()
        return start, start + size

    def read_pipe(self, stream: "Readable") -> bytes:
        """The header is the first records here. Returns what was read of the next one."""
        if _take(stream, PIPE_HEADER_SIZE)[8:] != PIPE_HEADER_SIZE.to_bytes(8, "little"):
            raise ValueError("no header")
        while len(head := _take(stream, RECORD_HEAD.size)) == RECORD_HEAD.size:
            kind, size = RECORD_HEAD.unpack(head)
            if kind not in (_ATTRIBUTE, _FEATURE):
                break
            body = _take(stream, size - len(head))
            feature, attribute_size = struct.unpack_from("<II", body)
            if kind == _FEATURE:
                self._add_feature(feature, body[8:])
            elif attribute_size > len(body):
                raise ValueError("a wrong event")
            else:
                self.attributes.append((body[:attribute_size], body[attribute_size:]))
        self._declare_events()
        return head

    def _add_feature(self, feature: int, content: bytes) -> None:
        rest = BytesIO(content)
        # perf writes an empty section for what it could not find out.
        if feature in _FIELDS and content:
            self.fields[_FIELDS[feature]] = _string(rest)
        elif feature == _EVENT_NAMES and content:
            count, attribute_size = struct.unpack("<II", rest.read(8))
            for _ in range(min(count, len(self.attributes))):
                (ids,) = struct.unpack(f"<{attribute_size}xI", rest.read(attribute_size + 4))
                self._names.append(_string(rest))
                _exactly(rest, 8 * ids)
        while feature == _BUILD_IDS and (entry := rest.read(36)):
            flags, size, build_id, length = struct.unpack("<4xHH4x20sB3x", entry)
            path = os.fsdecode(_exactly(rest, size - len(entry)).partition(b"\0")[0])
            self.build_ids[path] = build_id[: length if flags & _BUILD_ID_HAS_SIZE else 20].hex()

    def _declare_events(self) -> None:
        if not self.attributes:
            raise ValueError("it names no event")
        for (attribute, _), name in zip_longest(self.attributes, self._names):
            kind, config, flags = struct.unpack_from("<I4xQ24xQ", attribute)
            name = name or _GENERIC_NAMES.get(kind, {}).get(config & 0xFF, f"r{config:x}")
            self.declare(name, kind, config, bool(flags & _EXCLUDE_KERNEL))


def _take(stream: "Readable", size: int) -> bytes:
    taken = b""
    while len(taken) < size and (more := stream.read(size - len(taken))):
        taken += more
    return taken


def _string(rest: BytesIO) -> str:
    (size,) = struct.unpack("<I", rest.read(4))
    return _exactly(rest, size).partition(b"\0")[0].decode(errors="replace")


def _exactly(rest: BytesIO, size: int) -> bytes:
    if len(content := rest.read(size)) != size:
        raise ValueError("a wrong header")
    return content
