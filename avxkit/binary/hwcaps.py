"""The kinds of CPU that glibc's ld.so tells apart, and the subfolders it searches on each."""

import itertools
import re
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
