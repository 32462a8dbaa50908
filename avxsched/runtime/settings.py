"""The runtime's built files, what it is told, and what marks cost under it."""

import os
import platform
import re
import signal
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from avxkit.console.errors import AvxkitError
from avxkit.host.cpus import format_cpus


class Settings(NamedTuple):
    backend: str
    """auto, scx or affinity. In `bench`, none stands for no runtime."""
    avx_cpus: frozenset[int] = frozenset()
    """Only affinity takes them from here. Empty if the scheduler has none, or cannot be asked."""
    max_rate: int = 0
    """The pairs a second above which a thread stops migrating, or 0."""
    wrap: tuple[str, ...] = ()

    def __str__(self) -> str:
        cpus = f" (AVX CPUs {format_cpus(self.avx_cpus)})" if self.avx_cpus else ""
        return f"{self.backend} backend{cpus}"

    def environment(self, base: Mapping[str, str]) -> dict[str, str]:
        """`base`, with the runtime preloaded and these settings in place of any others."""
        variables = {
            "AVXSCHED_BACKEND": self.backend,
            "AVXSCHED_AVX_CPUS": format_cpus(self.avx_cpus),
            "AVXSCHED_MAX_RATE": str(self.max_rate or ""),
            "AVXSCHED_WRAP": ",".join(self.wrap),
            "_AVXSCHED_CHECK_WRAP": "1" if self.wrap else "",
        }
        kept = {name: value for name, value in base.items() if name not in variables}
        given = {name: value for name, value in variables.items() if value}
        return kept | given | _preloading(shared_library(), base)


def _preloading(library: Path, base: Mapping[str, str]) -> dict[str, str]:
    # Ours goes last, because sanitizers insist on coming first.
    preloads = re.findall(r"[^ :]+", base.get("LD_PRELOAD", ""))
    others = [path for path in preloads if os.path.basename(path) != library.name]
    if ":" in str(library):
        raise AvxkitError(f"{library} cannot be preloaded; install avxkit in a path with no colon")
    if " " not in str(library):
        return {"LD_PRELOAD": ":".join([*others, str(library)])}
    # LD_PRELOAD splits at spaces, and LD_LIBRARY_PATH does not.
    folders = filter(None, [base.get("LD_LIBRARY_PATH"), str(library.parent)])
    return {"LD_PRELOAD": ":".join([*others, library.name]), "LD_LIBRARY_PATH": ":".join(folders)}


def shared_library() -> Path:
    return _built("libavxsched.so")


def linkable_object() -> Path:
    """The marks and their backends without `--wrap`, for programs that no preload reaches."""
    library, version = platform.libc_ver()
    is_old = library == "glibc" and list(map(int, version.split(".")[:2])) < [2, 34]
    return _built("avxsched-old-glibc.o" if is_old else "avxsched.o")


def marked_loop() -> Path:
    return _built("marked-loop")


def time_loop(settings: Settings, *arguments: object) -> float:
    """What the program of marked_loop.c prints for these arguments."""
    environment = {} if settings.backend == "none" else settings.environment({})
    command = [str(word) for word in (marked_loop(), *arguments)]
    result = subprocess.run(command, env=environment, capture_output=True, text=True)
    if result.returncode == -signal.SIGSYS:
        raise AvxkitError(
            "a seccomp filter kills programs that mark. In a systemd unit, add the line "
            "SystemCallFilter=sched_getaffinity sched_setaffinity sched_yield"
        )
    if result.returncode:
        raise AvxkitError(f"{command[0]} failed with status {result.returncode}: {result.stderr}")
    return float(result.stdout)


def pair_ns(settings: Settings) -> float:
    """The median time of a lone thread's pair of marks."""
    return time_loop(settings, "pair")


def _built(name: str) -> Path:
    path = Path(__file__).resolve().parent.parent / "_built" / name
    if not path.exists():
        raise AvxkitError(
            f"{path} is missing. The runtime is built on x86-64 Linux only; "
            "reinstall avxkit there, or run `make build` in a checkout"
        )
    return path
