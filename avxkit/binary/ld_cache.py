"""/etc/ld.so.cache, the index of libraries that ldconfig writes (layout: glibc's dl-cache.h)."""

import os
import struct

from avxkit.binary.hwcaps import Cpu

_MAGIC = b"glibc-ld.so.cache1.1"
_HEADER = struct.Struct("<20xI8xI12x")  # entry count, offset of the extensions
_ENTRY = struct.Struct("<iII4xQ")  # flags, name, path, hwcap
_EXTENSION = struct.Struct("<I4xII")  # tag, offset, size
_X86_64_LIBRARY = 0x0303
_HWCAPS_TAG = 1
_IN_HWCAPS_FOLDER = 1 << 62
_LEGACY_BITS = {"x86_64": 1, "avx512_1": 2, "haswell": 50, "xeon_phi": 51, "tls": 63}
_MOST_BYTES = 64 << 20

Entry = tuple[bytes, str | None, int]
"""A library's path, the folder under glibc-hwcaps that holds it, and the legacy bits it needs."""


def read_ld_cache(file: str) -> dict[bytes, list[Entry]]:
    """The entries for each library name. A cache that cannot be read is empty, as to ld.so.

    Few entries are ever used, so none is decoded.
    """
    try:
        with open(file, "rb") as stream:
            return _entries(stream.read(min(os.path.getsize(file), _MOST_BYTES)))
    except (OSError, ValueError, IndexError, struct.error):
        return {}


def cached_path(entries: list[Entry], cpu: Cpu) -> str | None:
    """The entry that ld.so takes. ldconfig puts those that ask for the most first."""
    usable = sum(1 << _LEGACY_BITS[name] for name in set(cpu.legacy))
    paths = (
        path
        for wanted in (*cpu.hwcaps, None)
        for path, folder, legacy_bits in entries
        if folder == wanted and not legacy_bits & ~usable
    )
    return next(map(os.fsdecode, paths), None)


def _entries(content: bytes) -> dict[bytes, list[Entry]]:
    # Before glibc 2.32, a table in an older layout comes first. Strings count from the newer one.
    cache = content[content.index(_MAGIC) :]
    count, extensions = _HEADER.unpack_from(cache)
    folders = [os.fsdecode(_string(cache, name)) for name in _hwcaps_names(content, extensions)]
    entries: dict[bytes, list[Entry]] = {}
    table = cache[_HEADER.size : _HEADER.size + count * _ENTRY.size]
    for flags, name, path, hwcap in _ENTRY.iter_unpack(table):
        if flags == _X86_64_LIBRARY:
            folder = folders[hwcap & 0xFFFFFFFF] if hwcap & _IN_HWCAPS_FOLDER else None
            entry = (_string(cache, path), folder, 0 if folder else hwcap)
            entries.setdefault(_string(cache, name), []).append(entry)
    return entries


def _hwcaps_names(content: bytes, extensions: int) -> list[int]:
    if not extensions:
        return []
    (count,) = struct.unpack_from("<4xI", content, extensions)
    table = content[extensions + 8 :][: count * _EXTENSION.size]
    for tag, offset, size in _EXTENSION.iter_unpack(table):
        if tag == _HWCAPS_TAG:
            return [name for (name,) in struct.iter_unpack("<I", content[offset : offset + size])]
    return []


def _string(cache: bytes, offset: int) -> bytes:
    return cache[offset : cache.index(0, offset)]
