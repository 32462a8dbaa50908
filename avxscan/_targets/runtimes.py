"""Tells the system's own C and C++ runtime libraries from files that only have their names."""

import os
import re

from avxscan._sysroot import Sysroot
from avxscan._targets.binary import Binary, identity
from avxscan._targets.hwcaps import SUBFOLDER_ROOTS
from avxscan._targets.ld_cache import read_ld_cache
from avxscan._targets.loader import GLIBC_FOLDERS, MUSL_LOADER

# By soname. They choose their code at run time, and nobody who links them can change it.
_RUNTIMES = re.compile(
    r"""(
        ld-linux-x86-64 | lib(c|m|mvec|dl|rt|pthread|resolv|util|anl)  # glibc
        | libc\.musl-x86_64 | ld-musl-x86_64                           # musl
        | lib(stdc\+\+|gcc_s|atomic)                                   # GCC
        | lib(c\+\+|c\+\+abi|unwind)                                   # LLVM
    )\.so\.\d+ | libc\.so                                              # musl's own name
    """,
    re.VERBOSE,
)


def is_system_runtime(binary: Binary, soname: str | None) -> bool:
    """The system's copy lies in a default folder of its root, or is linked from one."""
    name, root = soname or os.path.basename(binary.path), binary.root
    if not _RUNTIMES.fullmatch(name):
        return False
    # By its folder first: a process may still run a copy that an upgrade has replaced.
    folder = os.path.dirname(root.real_path(binary.inner_path) or binary.inner_path)
    if folder in map(root.real_path, GLIBC_FOLDERS):
        return True
    copies = filter(None, map(root.locate, _system_paths(name, root)))
    return identity(binary.file) in map(identity, copies)


def _system_paths(name: str, root: Sysroot) -> list[str]:
    """The cache adds hwcaps folders and Gentoo's /usr/lib/gcc, but lists applications' too."""
    cache = root.locate("/etc/ld.so.cache")
    entries = read_ld_cache(cache).get(os.fsencode(name), []) if cache else []
    folders, subfolders = "|".join(GLIBC_FOLDERS), "|".join(SUBFOLDER_ROOTS)
    own = rf"({folders})/({subfolders}|gcc|llvm[-\d]*)/"
    cached = [os.fsdecode(entry.path) for entry in entries]
    return [
        MUSL_LOADER,
        *(f"{folder}/{name}" for folder in GLIBC_FOLDERS),
        *(path for path in cached if re.match(own, path)),
    ]
