"""Replaces several files as one step, and never over a change that someone else made meanwhile.

All new contents are written to spare files first, so a full disk changes nothing. Each spare is
then swapped with its file, and so holds exactly what was displaced. That shows whether the file
had changed, and swapping again undoes the step with no need for disk space.
"""

import ctypes
import errno
import fcntl
import os
import re
import shutil
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from avxkit.console.errors import AvxkitError
from avxkit.console.files import DRAFT_PREFIX, copy_attributes
from avxkit.console.signals import uninterrupted
from avxkit.console.terminal import tell

SPARE_PREFIX = f"{DRAFT_PREFIX}annotate-"
SPARE_NAME = re.compile(re.escape(SPARE_PREFIX) + "[0-9a-f]{12}")

_LIBC = ctypes.CDLL(None, use_errno=True)
# glibc has a wrapper only since 2.28.
_SYS_RENAMEAT2, _AT_FDCWD, _RENAME_NOREPLACE, _RENAME_EXCHANGE = 316, -100, 1, 2
_MOST_LOCKED_PARENTS = 64


@contextmanager
def exclusive(root: Path) -> Iterator[None]:
    """Wait for other runs that change this folder, one inside it or one above it."""
    root = root.resolve()
    parents = [(folder, fcntl.LOCK_SH) for folder in root.parents[:_MOST_LOCKED_PARENTS]]
    with ExitStack() as held:
        for folder, kind in [*reversed(parents), (root, fcntl.LOCK_EX)]:
            # Where a folder cannot be locked, as on NFS, the later run fails at its first swap.
            with suppress(OSError):
                descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                held.callback(os.close, descriptor)
                try:
                    fcntl.flock(descriptor, kind | fcntl.LOCK_NB)
                except BlockingIOError:
                    tell(f"Waiting for another run, which has locked {folder}.")
                    fcntl.flock(descriptor, kind)
        yield


class Replacement:
    """One file's step from `old` to `new`, where None stands for no file."""

    def __init__(self, path: Path, old: bytes | None, new: bytes | None) -> None:
        self.path, self.old, self.new = path, old, new
        self._spare = _new_spare(path)
        self.is_committed = self._is_local = False

    def prepare(self) -> None:
        if self.path.resolve() != self.path:
            raise AvxkitError(f"{self.path} is reached through a link.")
        if _read(self.path) != self.old:
            raise self._conflict()
        if self.new is None:
            return
        mode = 0o666 if self.old is None else 0o600
        with open(os.open(self._spare, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
            file.write(self.new)
            file.flush()
            os.fsync(file.fileno())
        if self.old is not None:
            try:
                copy_attributes(self.path, self._spare)
            except PermissionError:
                raise AvxkitError(
                    f"{self.path} has an owner or group that you cannot give to a new file. "
                    "Run as its owner, or apply the patch with `patch -p1`."
                ) from None

    def commit(self) -> None:
        self.is_committed = self._swap(self.old, self.new)
        if not self.is_committed:
            raise self._conflict()

    def undo(self) -> bool:
        with suppress(OSError):
            return self._swap(self.new, self.old)
        return False

    def check_displaced(self) -> None:
        """A program that opened the file before the swap writes to what is now the spare."""
        # A network file system refuses leases for reasons of its own.
        if (self._is_local and _is_being_written(self._spare)) or _read(self._spare) != self.old:
            raise self._conflict()

    def discard_spare(self) -> None:
        with suppress(OSError):
            self._spare.unlink()

    def _swap(self, present: bytes | None, wanted: bytes | None) -> bool:
        """Trade places with the spare, unless the file holds something other than `present`."""
        if _read(self.path) != present:
            return False
        if present is None:
            return _move(self._spare, self.path)
        if wanted is None:
            self.path.rename(self._spare)
        else:
            self._is_local = _exchange(self._spare, self.path)
        if _read(self._spare) == present:
            return True
        put_back = _move if wanted is None else _exchange
        put_back(self._spare, self.path)
        return False

    def _conflict(self) -> AvxkitError:
        return AvxkitError(f"{self.path} changed while annotate ran, or is being saved. Try again.")


def replace_all(files: Sequence[Replacement]) -> None:
    """In order, so that SIGKILL leaves some first part of them done."""
    try:
        _do_or_undo(Replacement.prepare, files)
        with uninterrupted():
            _do_or_undo(Replacement.commit, files)
            _do_or_undo(Replacement.check_displaced, files)
            _do_or_undo(Replacement.discard_spare, files)
    except BaseException:
        with uninterrupted():
            for file in files:
                file.discard_spare()
        raise


def _do_or_undo(step: Callable[[Replacement], None], files: Sequence[Replacement]) -> None:
    try:
        for file in files:
            step(file)
    except (OSError, AvxkitError) as error:
        cause = (
            f"cannot write {file.path}: {error.strerror}." if isinstance(error, OSError) else error
        )
        left: list[str] = []
        for each in reversed(files):
            # A file that stays as it is may include a header that is new.
            if each.is_committed and ((left and each.old is None) or not each.undo()):
                left.append(str(each.path))
        outcome = f"All files are as before, except {', '.join(left)}."
        raise AvxkitError(f"{cause} {outcome if left else 'No file was changed.'}") from None


def _read(path: Path) -> bytes | None:
    try:
        return path.read_bytes()
    except FileNotFoundError:
        return None


def _is_being_written(path: Path) -> bool:
    """The kernel refuses a read lease on a file that is open for writing."""
    with path.open("rb") as file:
        try:
            # A broken lease sends SIGIO by default, which would end this process.
            fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)
            fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except OSError as error:
            return error.errno == errno.EAGAIN
    return False


def _move(source: Path, target: Path) -> bool:
    """False if `target` exists."""
    try:
        if not _rename(source, target, _RENAME_NOREPLACE):
            source.rename(target)
    except FileExistsError:
        return False
    return True


def _exchange(spare: Path, path: Path) -> bool:
    """False if it took several steps. `path` exists at every moment either way."""
    if _rename(spare, path, _RENAME_EXCHANGE):
        return True
    third = _new_spare(path)
    try:
        try:
            os.link(path, third)
        except OSError:
            shutil.copy2(path, third)
        spare.replace(path)
        third.replace(spare)
    finally:
        third.unlink(missing_ok=True)
    return False


def _rename(source: Path, target: Path, flag: int) -> bool:
    """False if the file system does not know the flag, as NFS does not."""
    names = _AT_FDCWD, bytes(source), _AT_FDCWD, bytes(target)
    if _LIBC.syscall(_SYS_RENAMEAT2, *names, flag) == 0:
        return True
    if (number := ctypes.get_errno()) in (errno.EINVAL, errno.ENOSYS):
        return False
    raise OSError(number, os.strerror(number))


def _new_spare(path: Path) -> Path:
    return path.with_name(SPARE_PREFIX + os.urandom(6).hex())
