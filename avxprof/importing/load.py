"""Reads any mix of profiles, perf.data files and `perf script` text."""

from collections.abc import Iterable
from dataclasses import replace
from os import PathLike
from pathlib import Path

from avxkit.console.errors import AvxkitError
from avxkit.console.terminal import warn
from avxkit.host.slowdown import kept_slowdown
from avxkit.host.sysroot import Sysroot
from avxprof.importing.records import Wanted
from avxprof.profile.columns import merge
from avxprof.profile.file import DEFAULT_PATH, ZIP_MAGIC, read_profile
from avxprof.profile.model import Profile

AnyPath = str | PathLike[str]


def load(
    paths: AnyPath | Iterable[AnyPath] = (), sysroot: AnyPath | None = None, wanted: Wanted = "all"
) -> Profile:
    """Read and merge profiles, perf.data files and `perf script` text.

    With no paths it reads avxprof.profile. `sysroot` is the folder that holds the recorded
    binaries under their recorded paths; a profile needs none. A file that is named twice is read
    once. Less than all can be `wanted` of perf's files. All bad input raises AvxkitError.
    """
    files = [Path(paths)] if isinstance(paths, str | PathLike) else list(map(Path, paths))
    root = None if sysroot is None else Sysroot(sysroot)
    profiles: dict[tuple[int, int], Profile] = {}
    for named in files or [DEFAULT_PATH]:
        path = Path("/dev/stdin") if named == Path("-") else named
        try:
            if not path.exists():
                raise AvxkitError(
                    f"{path} does not exist. Record a profile with `avxprof record -- COMMAND`, "
                    "or name one with -i."
                )
            status = path.stat()
            if (identity := (status.st_dev, status.st_ino)) in profiles:
                warn(f"{named} is given more than once, and counts once")
            else:
                profiles[identity] = _read(path, root, wanted)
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


def _read(path: Path, sysroot: Sysroot | None, wanted: Wanted) -> Profile:
    if path.is_file():
        with path.open("rb") as file:
            if file.read(len(ZIP_MAGIC)) == ZIP_MAGIC:
                return read_profile(path)
    # Imported late, so that reading a saved profile pays for none of it.
    from avxprof.importing.perf_files import read_perf_file

    return read_perf_file(path, sysroot, wanted)
