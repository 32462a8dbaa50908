"""Which libraries are the C and C++ runtimes, and which copy of one is the system's own."""

import os
import re
from functools import cache

from avxkit.binary.glibc import SUBFOLDER_ROOTS, cache_entries
from avxkit.binary.loader import GLIBC_FOLDERS, MUSL_LOADER, Binary, Links, identity

_VERSION = ".0123456789"
_PARTS = {
    "libc": "libc ld",
    "threads": "libpthread",
    "rest of libc": "libm libmvec libdl librt libresolv libutil libanl",
    "compiler": "libstdc++ libgcc_s libatomic libc++ libc++abi libunwind",
    "openmp": "libgomp libomp libiomp5",
}
# musl's and Android's, the BSDs' and Solaris's. glibc's are always libc.so.6 and libm.so.6.
_OTHER_LIBC = r"libc\.musl-.*|lib[cm]\.so(?!\.6$)[.\d]*|libdl\.so\.1"
_OTHER_PARTS = r"lib(thr|cxxrt|execinfo|log|android|c\+\+_shared|socket|nsl|Crun|Cstd)\.so[.\d]*"


@cache
def runtime_part(path: str) -> str | None:
    """Which part of a runtime a library's file name or soname belongs to."""
    stem, so, version = os.path.basename(path).partition(".so")
    if not so or version.strip(_VERSION):
        return None
    if stem.startswith(("ld-linux", "ld-musl", "libc.musl-")):
        return "libc"
    # Up to 2.33, glibc's files carry its version: libc-2.31.so. Wheels put a hash there.
    name, _, suffix = stem.partition("-")
    part = next((part for part, names in _PARTS.items() if name in names.split()), None)
    return part if part == "openmp" or not suffix.strip(_VERSION) else None


def is_of_other_system(name: str, user: Links) -> bool:
    """Whether a file is for a system without glibc, and the library comes with that system."""
    is_runtime = runtime_part(name) not in (None, "openmp") or re.fullmatch(_OTHER_PARTS, name)
    return bool(is_runtime) and any(re.fullmatch(_OTHER_LIBC, needed) for needed in user.needed)


def is_system_runtime(binary: Binary, soname: str | None) -> bool:
    """The system's copy lies in a default folder of its root, or is linked from one."""
    name, root = soname or os.path.basename(binary.path), binary.root
    # All but OpenMP's choose their code at run time, and whoever links them cannot change it.
    if runtime_part(name) in (None, "openmp") or not root.is_system:
        return False
    # By its folder first: a process may still run a copy that an upgrade has replaced.
    if os.path.dirname(binary.real_path) in map(root.real_path, GLIBC_FOLDERS):
        return True
    # The cache adds hwcaps folders and Gentoo's /usr/lib/gcc, but lists applications' folders too.
    own = rf"({'|'.join(GLIBC_FOLDERS)})/({'|'.join(SUBFOLDER_ROOTS)}|gcc|llvm[-\d]*)/"
    entries = cache_entries(root.read("/etc/ld.so.cache") or b"", name)
    cached = (path for path, _, _ in entries if re.match(own, path))
    paths = (MUSL_LOADER, *(f"{folder}/{name}" for folder in GLIBC_FOLDERS), *cached)
    return identity(binary.file) in map(identity, filter(None, map(root.locate, paths)))
