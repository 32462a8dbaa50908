"""Where a recording goes: perf's raw file, the profile, and the one before it."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from avxkit.console.errors import AvxkitError
from avxkit.console.files import copy_attributes, is_stream, refuse_other_kind, replacing
from avxprof.profile.file import PERF_DATA_MAGIC, save_profile, starts_like_profile
from avxprof.profile.model import Profile
from avxprof.recording.plan import RecordRequest

_LEAST_FREE_MEGABYTES = 32


def check_destinations(request: RecordRequest) -> None:
    """Fail now, and not after the workload has run."""
    output, kept = request.output, request.keep_perf_data
    profiles = map(os.path.realpath, (output, _previous(output)))
    if kept and os.path.realpath(kept) in profiles and not kept.is_char_device():
        raise AvxkitError(f"{kept} cannot hold both a profile and perf's data. Name another file.")
    for path in _destinations(request):
        if path.is_dir() or path.is_socket():
            raise AvxkitError(f"{path} is not a regular file. Name a file to write.")
        if is_stream(path) and not os.access(path, os.W_OK):
            raise AvxkitError(f"cannot write {path}. Name a file that you can write to.")
        try:
            tempfile.TemporaryFile(dir=_folder_for(path)).close()
        except OSError as error:
            raise AvxkitError(
                f"cannot write {path}: {error.strerror}. Name a file in a folder you can write to."
            ) from None
    _refuse_other_kinds(request)


def _refuse_other_kinds(request: RecordRequest) -> None:
    for path in _destinations(request):
        if path == request.keep_perf_data:
            refuse_other_kind(path, "a perf.data file", PERF_DATA_MAGIC)
        # A jar or a wheel starts as a profile does, so no magic number tells them apart.
        elif _has_content(path) and not starts_like_profile(path):
            refuse_other_kind(path, "an avxprof profile", magic=())


def size_limit(request: RecordRequest) -> int:
    """The most of perf's stream to keep: half of the free space, or less if asked."""
    if not request.keep_perf_data:
        return 0
    folder = _folder_for(request.keep_perf_data)
    free = shutil.disk_usage(folder).free
    if free >> 20 < _LEAST_FREE_MEGABYTES:
        raise AvxkitError(
            f"only {free >> 20} MB is free in {folder}, and perf writes about 16 MB a second "
            "for each busy CPU. Make room, or name a file on another disk."
        )
    return min(free // 2, (request.max_megabytes or free) << 20)


@contextmanager
def raw_file(request: RecordRequest) -> Iterator[Path | None]:
    """perf's file holds stack memory, and with it keys and passwords.

    It has no name until the block has succeeded, so not even SIGKILL can leave it behind.
    """
    if kept := request.keep_perf_data:
        with replacing(kept, mode=0o600) as draft:
            yield draft
            # A replaced file keeps its mode, unless that shows the secrets to everyone.
            if kept.is_file() and kept.stat().st_mode & stat.S_IROTH:
                kept.chmod(0o600)
    else:
        yield None


def save(profile: Profile, request: RecordRequest) -> None:
    # The workload may have made a file of one of these names.
    _refuse_other_kinds(request)
    with replacing(request.output) as draft:
        save_profile(profile, draft)
        if _has_content(request.output):
            _copy_as_previous(request.output)


def _copy_as_previous(path: Path) -> None:
    """A copy and no rename, so that `path` is never missing and keeps its mode and owner."""
    previous, status = _previous(path), path.stat()
    with replacing(previous, mode=0o600) as copy:
        shutil.copyfile(path, copy)
        os.utime(copy, ns=(status.st_atime_ns, status.st_mtime_ns))
        with suppress(PermissionError):
            copy_attributes(path, copy)
        # Whoever could not read the profile must not get to read its copy.
        with suppress(PermissionError):
            if previous.is_file():
                previous.chmod(previous.stat().st_mode & (status.st_mode | stat.S_IRWXU))


def _destinations(request: RecordRequest) -> Iterator[Path]:
    previous = _previous(request.output) if _has_content(request.output) else None
    return filter(None, (request.output, previous, request.keep_perf_data))


def _has_content(path: Path) -> bool:
    return path.is_file() and not is_stream(path) and path.stat().st_size > 0


def _folder_for(path: Path) -> Path:
    """The folder that holds the draft of `path` while it is being written."""
    return Path(tempfile.gettempdir()) if is_stream(path) else Path(os.path.realpath(path)).parent


def _previous(path: Path) -> Path:
    return Path(f"{path}.old")
