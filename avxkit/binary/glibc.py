"""How glibc's ld.so picks a library's copy for each kind of CPU: by subfolder, or by its cache."""

import itertools
import os
import re
import struct
from typing import NamedTuple

SUBFOLDER_ROOTS = ("glibc-hwcaps", "tls", "haswell", "xeon_phi", "avx512_1", "x86_64")

# (level, $PLATFORM, legacy capabilities), from glibc's sysdeps/x86/cpu-features.c.
# Only Intel's CPUs get a platform name of their own, or avx512_1.
_MODELS = (
    (1, "x86_64", ()),
    (2, "x86_64", ()),
    (3, "x86_64", ()),
    (3, "haswell", ()),
    (3, "xeon_phi", ()),
    (4, "x86_64", ()),
    (4, "haswell", ("avx512_1",)),
)
_LAST_WITH_LEGACY_FOLDERS = 36

# The layout of /etc/ld.so.cache, which ldconfig writes, from glibc's dl-cache.h.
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


class Cpu(NamedTuple):
    """One kind of CPU, as one release of ld.so sees it."""

    level: int
    platform: str
    hwcaps: tuple[str, ...]
    """Its folders under glibc-hwcaps, best first."""
    legacy: tuple[str, ...]
    """The names from which glibc up to 2.36 builds subfolders, outermost first."""

    def subfolders(self) -> list[str]:
        """In the order of search. Each ends in a slash, but the last, which is empty."""
        nested = itertools.product(*((f"{name}/", "") for name in self.legacy))
        return [*(f"glibc-hwcaps/{name}/" for name in self.hwcaps), *map("".join, nested)]


def cpus_of(ld_so: bytes) -> list[Cpu]:
    """By rising level, for the ld.so with this content."""
    # Whether it searches glibc-hwcaps, and whether the legacy folders. If unknown, any may hold.
    schemes = [(True, True), (True, False), (False, True)]
    if release := re.search(rb"release version 2\.(\d{1,3})", ld_so):
        schemes = [(True, int(release[1]) <= _LAST_WITH_LEGACY_FOLDERS)]
    # Before 2.33 it does not state its release, and only some distributions added glibc-hwcaps.
    elif b"GLIBC_PRIVATE" in ld_so:
        schemes = [(b"glibc-hwcaps" in ld_so, True)]
    return [
        Cpu(
            level,
            platform,
            tuple(f"x86-64-v{number}" for number in range(level, 1, -1) if has_hwcaps),
            ("tls", platform, *capabilities, "x86_64") if has_legacy else (),
        )
        for level, platform, capabilities in _MODELS
        for has_hwcaps, has_legacy in schemes
    ]


def level_of_folder(path: str) -> int:
    """The lowest level on which ld.so looks in the folder that holds this file."""
    _, hwcaps, level = path.rpartition("/")[0].rpartition("/glibc-hwcaps/x86-64-v")
    return int(level) if hwcaps and level in ("2", "3", "4") else 1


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
