"""Files that appear whole or not at all."""

import errno
import os
import shutil
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from avxkit.console.errors import AvxkitError

# Not hidden: a draft may hold secrets, and one that SIGKILL leaves behind must be seen.
DRAFT_PREFIX = "avxkit-draft-"

_DESCRIPTOR_PATHS = ("/dev/stdout", "/dev/stderr", "/dev/fd/", "/proc/")
_OUT_OF_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


@contextmanager
def replacing(path: Path, mode: int = 0o666) -> Iterator[Path]:
    """Yield an empty draft, which takes the place of `path` if the block succeeds.

    The draft has no name until then, where the file system allows that, so no kill leaves it
    behind. A file that exists keeps its mode and owner, and `mode` is for a new one. A link is
    followed, and a device or a pipe is written to.
    """
    in_use = None
    try:
        with _stream_draft(path) if is_stream(path) else _file_draft(path, mode) as in_use:
            yield in_use
            in_use = None
    except OSError as error:
        # The draft's name would mean nothing to the user, but the block may fail on other files.
        is_unnamed = error.filename is None and error.errno in _OUT_OF_ROOM
        if in_use is None or is_unnamed or str(error.filename) == str(in_use):
            error.filename = str(path)
        raise


def is_stream(path: Path) -> bool:
    """Whether this is a device, a pipe or an open descriptor, which cannot be replaced."""
    is_descriptor = os.path.abspath(path).startswith(_DESCRIPTOR_PATHS)
    return is_descriptor or (path.exists() and not path.is_file())


def refuse_other_kind(path: Path, kind: str, magic: bytes | tuple[bytes, ...]) -> None:
    """Keep a mistyped output name from destroying a file. `kind` is such as "an ELF file"."""
    if path.is_file() and not is_stream(path):
        with path.open("rb") as file:
            start = file.read(4096)
        if start and not start.startswith(magic):
            raise AvxkitError(
                f"{path} exists and is not {kind}, so it is left as it is. "
                "Name another file, or remove this one."
            )


def copy_attributes(source: Path, draft: Path) -> None:
    """Copy the owner, the mode and extended attributes, such as an ACL."""
    old, new = source.stat(), draft.stat()
    if (old.st_uid, old.st_gid) != (new.st_uid, new.st_gid):
        os.chown(draft, old.st_uid, old.st_gid)
    # Some file systems have none, and some attributes are only for root to set.
    with suppress(OSError):
        for name in os.listxattr(source):
            with suppress(OSError):
                os.setxattr(draft, name, os.getxattr(source, name))
    draft.chmod(stat.S_IMODE(old.st_mode))


@contextmanager
def _file_draft(path: Path, mode: int) -> Iterator[Path]:
    target = Path(os.path.realpath(path))
    named = target.with_name(DRAFT_PREFIX + os.urandom(6).hex())
    # Until it gets the mode of the file that it replaces, nobody else may open the draft.
    mode = 0o600 if target.exists() else mode
    with ExitStack() as cleanup:
        cleanup.callback(named.unlink, missing_ok=True)
        try:
            descriptor = os.open(target.parent, os.O_TMPFILE | os.O_RDWR, mode)
        except OSError:
            descriptor = os.open(named, os.O_CREAT | os.O_EXCL | os.O_RDWR, mode)
        cleanup.callback(os.close, descriptor)
        draft = path_of_descriptor(descriptor)
        yield draft
        os.fsync(descriptor)
        if target.exists():
            try:
                copy_attributes(target, draft)
            except PermissionError:
                # Only root could give another user a new file, so overwrite theirs in place.
                with draft.open("rb") as content, target.open("r+b") as file:
                    os.posix_fallocate(file.fileno(), 0, max(draft.stat().st_size, 1))
                    shutil.copyfileobj(content, file)
                    file.truncate()
                return
        if not named.exists():
            # Only with a folder's descriptor does os.link follow the link in /proc.
            os.link(draft, named, src_dir_fd=descriptor, follow_symlinks=True)
        named.replace(target)


@contextmanager
def _stream_draft(path: Path) -> Iterator[Path]:
    import tempfile  # Slow to import, and seldom needed.

    with path.open("ab") as stream, tempfile.TemporaryFile() as content:
        yield path_of_descriptor(content.fileno())
        shutil.copyfileobj(content, stream)


def path_of_descriptor(descriptor: int) -> Path:
    """A path by which this process and its children can open a nameless file."""
    return Path(f"/proc/{os.readlink('/proc/self')}/fd/{descriptor}")
