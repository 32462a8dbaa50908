"""Names for code that is in no file: the kernel's, and that of JIT compilers."""

import os
import re
import struct
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import NamedTuple

_KERNEL_NOTES, _KERNEL_SYMBOLS = Path("/sys/kernel/notes"), Path("/proc/kallsyms")
_MAP_LINE = re.compile(rb"^(?:0x)?([0-9a-fA-F]+) +(?:0x)?([0-9a-fA-F]+) +(.*\S)", re.M)
# From perf's jitdump-specification.txt.
_DUMP_MAGIC, _CODE_LOAD, _CODE_MOVE = b"DTiJ", 0, 1
_DUMP_HEADER_SIZE, _RECORD = struct.Struct("<8xI"), struct.Struct("<IIQ")
_LOAD, _MOVE = struct.Struct("<32xQQQ"), struct.Struct("<40xQQQ")


def is_running_kernel(build_id: str) -> bool:
    return _KERNEL_NOTES.exists() and build_id in _KERNEL_NOTES.read_bytes().hex()


def kernel_names(anchor: tuple[bytes, int] | None) -> Callable[[int], str | None]:
    """`anchor` is a symbol and its address in the recording: a kernel moves at each boot."""
    text = b""
    with suppress(OSError):
        text = _KERNEL_SYMBOLS.read_bytes()
    symbol, recorded = anchor or (b"", 0)
    end = text.find(b" %s\n" % symbol) if symbol and recorded else -1
    moved = int(text[end - 18 : end - 2], 16) - recorded if end > 0 else 0
    # Lines start with 16 hex digits, so they sort by address with no parsing.
    lines = sorted(text.splitlines())

    def name_at(address: int) -> str | None:
        index = bisect_left(lines, b"%016x~" % (address + moved))
        fields = lines[index - 1].split() if index else []
        # Without the privilege, every address reads 0. Modules move on their own.
        if len(fields) < 3 or not int(fields[0], 16) or (moved and fields[3:]):
            return None
        return fields[2].decode(errors="replace") if fields[1] in b"tTwW" else None

    return name_at


class _Compiled(NamedTuple):
    start: int
    time: int
    """When it was put there. A map file does not say."""
    end: int
    name: bytes


class JitNames:
    """From each process's jitdump, of which `dumps` has the path, or else its perf-PID.map."""

    def __init__(self, dumps: Mapping[int, str]) -> None:
        self._dumps = dumps
        self._table = cache(self._new_table)

    def at(self, pid: int, address: int, time: int) -> str | None:
        table, longest = self._table(pid)
        near = table[bisect_left(table, (address - longest,)) : bisect_right(table, (address + 1,))]
        covering = [code for code in near if address < code.end]
        if loaded := [code for code in covering if 0 < code.time <= time]:
            covering = [max(loaded, key=lambda code: code.time)]
        # An address that was used again could be either function's.
        names = dict.fromkeys(os.fsdecode(code.name) for code in covering)
        return " or ".join(names) if 0 < len(names) <= 2 else None

    def _new_table(self, pid: int) -> tuple[list[_Compiled], int]:
        table: list[_Compiled] = []
        with suppress(struct.error):
            table.extend(_dumped(_content(self._dumps.get(pid, ""))))
        table = table or [
            _Compiled(int(start, 16), 0, int(start, 16) + int(size, 16), name)
            for start, size, name in _MAP_LINE.findall(_map_of(pid))
        ]
        return sorted(table), max((code.end - code.start for code in table), default=0)


def _map_of(pid: int) -> bytes:
    """A process in a container writes it in its own /tmp, under the id that it has there."""
    own = b""
    with suppress(OSError):
        if ids := re.search(rb"^NSpid:.*\t(\d+)$", Path(f"/proc/{pid}/status").read_bytes(), re.M):
            own = _content(f"/proc/{pid}/root/tmp/perf-{int(ids[1])}.map")
    # A process that has exited keeps its status until it is reaped, but not its root.
    return own or _content(f"/tmp/perf-{pid}.map")


def _content(path: str) -> bytes:
    """Anyone can put a file in /tmp, and a link there could show root's secrets as names."""
    with suppress(OSError):
        if os.path.isfile(path):
            with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW), "rb") as file:
                if os.geteuid() in (0, owner := os.fstat(file.fileno()).st_uid) or owner == 0:
                    return file.read()
    return b""


def _dumped(dump: bytes) -> Iterator[_Compiled]:
    names: dict[int, bytes] = {}
    (at,) = _DUMP_HEADER_SIZE.unpack_from(dump) if dump.startswith(_DUMP_MAGIC) else (len(dump),)
    while at < len(dump):
        kind, length, time = _RECORD.unpack_from(dump, at)
        if kind == _CODE_LOAD:
            start, size, index = _LOAD.unpack_from(dump, at)
            names[index] = dump[at + _LOAD.size : dump.find(b"\0", at + _LOAD.size)]
            yield _Compiled(start, time, start + size, names[index])
        elif kind == _CODE_MOVE:
            start, size, index = _MOVE.unpack_from(dump, at)
            if index in names:
                yield _Compiled(start, time, start + size, names[index])
        at += max(length, _RECORD.size)
