"""Temporary folders, which the next command removes if SIGKILL has left them behind.

They lie in TMPDIR/avxkit-UID, which only their user can write to, so that looking for them costs
the same however full TMPDIR is. Each has a file NAME.lock beside it, which is locked for as long
as the folder is in use. The kernel drops that lock when its holder dies, however it dies.
"""

import fcntl
import os
import stat
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pathlib import Path

_LOCK = ".lock"


@contextmanager
def temporary_folder() -> "Iterator[Path]":
    # Every command imports this module, and these two are slow to import and seldom needed.
    import tempfile
    from pathlib import Path

    home = _home_in(tempfile.gettempdir())
    while not (claim := _claim_in(home)):
        if os.path.lexists(home) and not _is_ours(home):
            # Another user has taken the name. Work on, under one that they cannot guess.
            home = tempfile.mkdtemp(prefix="avxkit-")
    folder, lock = claim
    try:
        os.mkdir(folder, 0o700)
        yield Path(folder)
    finally:
        try:
            _remove(folder)
        finally:  # A signal may have cut the first attempt short.
            _remove(folder)
            os.close(lock)


def clear_leftovers() -> None:
    """Remove the folders of this user's dead runs, in each place that `tempfile` would try."""
    places = {*map(os.environ.get, ("TMPDIR", "TEMP", "TMP")), "/tmp", "/var/tmp"}
    for home in filter(_is_ours, map(_home_in, filter(None, places))):
        with suppress(OSError):
            for path in (f"{home}/{name}" for name in os.listdir(home) if name.endswith(_LOCK)):
                # This fails for a folder that is in use.
                with suppress(OSError), open(path, "r+b") as lock:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    _remove(path.removesuffix(_LOCK))


def _home_in(place: str) -> str:
    return os.path.join(place, f"avxkit-{os.geteuid()}")


def _is_ours(home: str) -> bool:
    with suppress(OSError):
        status = os.lstat(home)
        is_private = not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        return stat.S_ISDIR(status.st_mode) and status.st_uid == os.geteuid() and is_private
    return False


def _claim_in(home: str) -> tuple[str, int] | None:
    """A new folder's name and its lock. None if `home` is not ours, or another run got between."""
    with suppress(FileExistsError):
        os.mkdir(home, 0o700)
    folder = os.path.join(home, os.urandom(8).hex())
    with suppress(FileNotFoundError):
        if _is_ours(home):
            lock = os.open(folder + _LOCK, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
            fcntl.flock(lock, fcntl.LOCK_EX)
            # Until it was locked, it looked like a leftover, and may have been removed.
            if os.path.exists(folder + _LOCK):
                return folder, lock
            os.close(lock)
    return None


def _remove(folder: str) -> None:
    """With its lock file and, if that was the last one, the folder that held them."""
    import shutil

    # A build may have made some of its folders read-only.
    for parent, names, _ in os.walk(folder):
        for path in (os.path.join(parent, name) for name in names):
            with suppress(OSError):
                if not os.path.islink(path):
                    os.chmod(path, 0o700)
    shutil.rmtree(folder, ignore_errors=True)
    with suppress(OSError):
        if not os.path.lexists(folder):
            os.unlink(folder + _LOCK)
            os.rmdir(os.path.dirname(folder))
