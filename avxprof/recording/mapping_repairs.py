"""Corrects two faults in the mappings of a file that `record` has just had perf write.

The layouts are those of perf_event_open(2).
"""

import mmap
import os
import struct
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from avxprof.importing.records import MappedFile

_DATA_SECTION = struct.Struct("40xQQ")
_RECORD_HEADER = struct.Struct("IHHI")  # Type, flags, size, and in these two types the pid.
_COMM, _MMAP2 = 3, 10
_COMM_IS_EXEC, _MMAP2_HAS_BUILD_ID = 1 << 13, 1 << 14
_FLAGS_AT, _ADDRESS_AND_LENGTH_AT, _IDENTITY_AT = 4, 16, 40
_NAME_AT = {_COMM: 16, _MMAP2: 72}
_TIME_AFTER_NAME = struct.Struct("8xQ")
_BY_BUILD_ID, _BY_INODE = struct.Struct("B3x20s"), struct.Struct("8xQ8x")
_ALL_OF_USER_SPACE = struct.pack("QQ", 0, 1 << 56)


class _Record(NamedTuple):
    pid: int
    time: int
    position: int
    kind: int
    flags: int
    name: str


def repair_mappings(perf_data: Path, shadowed: Mapping[tuple[int, str], MappedFile]) -> None:
    """`shadowed` has, by pid and path, the files whose path leads elsewhere from here."""
    with perf_data.open("r+b") as file, mmap.mmap(file.fileno(), 0) as data:
        # The file is in order for each CPU only.
        records = sorted(_execs_and_mappings(data))
        _forget_at_exec(data, records)
        for record in records:
            if record.kind == _MMAP2 and (truth := shadowed.get((record.pid, record.name))):
                _identify(data, record, truth)


def _forget_at_exec(data: mmap.mmap, records: Sequence[_Record]) -> None:
    """perf keeps a process's mappings across exec, and unwinds a library from the lowest address
    at which it ever saw it. Half of the time that is the old libc, and every stack breaks there.

    The first thing an exec maps is the new stack. Widening that one record to all of user space
    has perf drop whatever it overlaps.
    """
    for before, after in pairwise(records):
        maps_stack = after.kind == _MMAP2 and after.name == "[stack]"
        if before.kind == _COMM and before.pid == after.pid and maps_stack:
            data.seek(after.position + _ADDRESS_AND_LENGTH_AT)
            data.write(_ALL_OF_USER_SPACE)


def _identify(data: mmap.mmap, record: _Record, truth: MappedFile) -> None:
    """For what was mapped before it attached, which it dates 0, perf looks the build id up by
    path. Without the privilege to enter a container, it finds that of the host's file."""
    if record.time:
        return
    if build_id := bytes.fromhex(truth.build_id or "")[:20]:
        flags = record.flags | _MMAP2_HAS_BUILD_ID
        _BY_BUILD_ID.pack_into(data, record.position + _IDENTITY_AT, len(build_id), build_id)
    else:
        flags = record.flags & ~_MMAP2_HAS_BUILD_ID
        _BY_INODE.pack_into(data, record.position + _IDENTITY_AT, truth.inode)
    struct.pack_into("H", data, record.position + _FLAGS_AT, flags)


def _execs_and_mappings(data: mmap.mmap) -> Iterator[_Record]:
    position, length = _DATA_SECTION.unpack_from(data)
    end = min(position + length, len(data))
    while position + _RECORD_HEADER.size <= end:
        kind, flags, size, pid = _RECORD_HEADER.unpack_from(data, position)
        if size == 0 or position + size > end:
            return
        if kind == _MMAP2 or (kind == _COMM and flags & _COMM_IS_EXEC):
            name_at = position + _NAME_AT[kind]
            name = data[name_at : data.find(b"\0", name_at)]
            (time,) = _TIME_AFTER_NAME.unpack_from(data, name_at + (len(name) // 8 + 1) * 8)
            yield _Record(pid, time, position, kind, flags, os.fsdecode(name))
        position += size
