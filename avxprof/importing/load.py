"""Reads any mix of profiles, perf.data files and `perf script` text."""

import os
from collections.abc import Iterable
from dataclasses import replace
from os import PathLike
from pathlib import Path

from avxkit.console.errors import AvxkitError
from avxkit.console.terminal import warn
from avxkit.host.slowdown import kept_slowdown
from avxkit.host.sysroot import Sysroot
from avxprof.profile.columns import merge
from avxprof.profile.file import DEFAULT_PATH, ZIP_MAGIC, read_profile
from avxprof.profile.model import Profile

AnyPath = str | PathLike[str]


def load(
    paths: AnyPath | Iterable[AnyPath] = (),
    sysroot: AnyPath | None = None,
    *,
    inspected: bool = True,
) -> Profile:
    """Read and merge profiles, perf.data files and `perf script` text.

    With no paths it reads avxprof.profile. `sysroot` is the folder that holds the recorded
    binaries under their recorded paths; a profile needs none. A file that is named twice is read
    once. `inspected=False` saves the search for missed SIMD paths in perf's files, which no picture
    shows. All bad input raises AvxkitError.
    """
    files = [Path(paths)] if isinstance(paths, str | PathLike) else list(map(Path, paths))
    root = None if sysroot is None else Sysroot(sysroot)
    profiles: dict[tuple[int, int], Profile] = {}
    for named in files or [DEFAULT_PATH]:
        path = Path("/dev/stdin") if named == Path("-") else named
        try:
            if (identity := _identity(path)) in profiles:
                warn(f"{named} is given more than once, and counts once")
            else:
                profiles[identity] = _read(path, root, inspected)
        except OSError as error:
            raise AvxkitError(f"cannot read {path}: {error.strerror or error}") from None
        except MemoryError:
            raise AvxkitError(f"{path} does not fit in memory. Record for less time.") from None
    return merge(list(profiles.values()))


def with_kept_clocks(profile: Profile) -> Profile:
    """What `avxprof clock` has kept here for the profile's hosts replaces what the profile says."""
    hosts = {process.host for process in profile.processes}
    kept = {host.name: slowdown for host in hosts if (slowdown := kept_slowdown(host))}
    return replace(profile, slowdowns={**profile.slowdowns, **kept})


def _identity(path: Path) -> tuple[int, int]:
    try:
        status = os.stat(path)
    except (FileNotFoundError, ValueError):
        raise AvxkitError(
            f"{path} does not exist. Record a profile with `avxprof record -- COMMAND`, "
            "or name one with -i."
        ) from None
    return status.st_dev, status.st_ino


def _read(path: Path, sysroot: Sysroot | None, inspected: bool) -> Profile:
    if path.is_file() and _starts_with(path, ZIP_MAGIC):
        return read_profile(path)
    # Imported late, so that reading a saved profile pays for none of it.
    from avxprof.importing.perf_files import read_perf_file

    return read_perf_file(path, sysroot, inspected)


def _starts_with(path: Path, magic: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(magic)) == magic
