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

Entry = tuple[str, str | None, int]
"""A library's path, the folder under glibc-hwcaps that holds it, and the legacy bits it needs."""


def cache_entries(content: bytes, name: str) -> list[Entry]:
    """Those for one library. A damaged cache has none, as to ld.so."""
    try:
        # Before glibc 2.32, a table in an older layout comes first. Strings count from the newer.
        cache, wanted, entries = content[content.index(_MAGIC) :], os.fsencode(name + "\0"), []
        count, extensions = _HEADER.unpack_from(cache)
        table = cache[_HEADER.size : _HEADER.size + count * _ENTRY.size]
        for flags, at, path, hwcap in _ENTRY.iter_unpack(table):
            if cache.startswith(wanted, at) and flags == _X86_64_LIBRARY:
                folder = None
                if hwcap & _IN_HWCAPS_FOLDER:
                    folder = _string(cache, _hwcaps_name(content, extensions, hwcap & 0xFFFFFFFF))
                entries.append((_string(cache, path), folder, 0 if folder else hwcap))
        return entries
    except (ValueError, LookupError, struct.error):
        return []


def cached_path(entries: list[Entry], cpu: Cpu) -> str | None:
    """The entry that ld.so takes. ldconfig puts those that ask for the most first."""
    usable = sum(1 << _LEGACY_BITS[name] for name in set(cpu.legacy))
    paths = {folder: path for path, folder, bits in reversed(entries) if not bits & ~usable}
    return next((paths[folder] for folder in (*cpu.hwcaps, None) if folder in paths), None)


def _hwcaps_name(content: bytes, extensions: int, index: int) -> int:
    """The offset of the name of a folder under glibc-hwcaps."""
    (count,) = struct.unpack_from("<4xI", content, extensions)
    table = _EXTENSION.iter_unpack(content[extensions + 8 :][: count * _EXTENSION.size])
    names = {tag: offset for tag, offset, _ in table}[_HWCAPS_TAG]
    return int(struct.unpack_from("<I", content, names + 4 * index)[0])


def _string(cache: bytes, offset: int) -> str:
    return os.fsdecode(cache[offset : cache.index(0, offset)])
