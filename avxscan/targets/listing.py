"""The files that the targets name, with directories walked, and the record of those left out."""

import errno
import os
from collections import Counter, deque
from collections.abc import Iterator

from avxkit.binary.glibc import level_of_folder
from avxkit.binary.kinds import Kind
from avxkit.binary.loader import Binary, identity
from avxkit.binary.native import CodeFile, CodeFileError
from avxkit.console.errors import AvxkitError
from avxkit.console.terminal import warn
from avxkit.host.sysroot import HOST, Sysroot

SYSTEM_SIGNS = ("etc/os-release", "lib64/ld-linux-x86-64.so.2", "lib/ld-musl-x86_64.so.1")
_MOST_THIN_BYTES = 256 << 20


class Omissions:
    """Collects what a scan leaves out. Leaving out a file that the user named is an error."""

    def __init__(self) -> None:
        self.missing: dict[str, str] = {}
        self.unscanned: dict[str, str] = {}
        self.passed_over: Counter[str] = Counter()

    def pass_over(self, binary: Binary, kind: Kind) -> None:
        if binary.named:
            raise AvxkitError(f"{binary.path} is {kind.name}. {kind.remedy}")
        if kind.hides_code:
            self.unscanned[binary.path] = f"it is {kind.name}. {kind.remedy}"
        else:
            self.passed_over[kind.name] += 1

    def fail(self, binary: Binary, error: Exception) -> None:
        cause = str(error)
        if isinstance(error, CodeFileError):
            cause += "." + " Build, copy or install it again." * (error.cause == "Damaged")
        elif isinstance(error, PermissionError):
            cause = "permission denied. Run as a user who may read it."
        elif isinstance(error, OSError):
            cause = f"{error.strerror or error}. Check the path and the disk."
        if binary.named:
            raise AvxkitError(f"{binary.path}: {cause}") from None
        self.unscanned[binary.path] = cause


def list_files(target: str, root: Sysroot, omissions: Omissions) -> Iterator[Binary]:
    """The target itself, or everything under it if it is a directory.

    Links come last, so that a file with several names is known by its own.
    """
    pending, links, seen = [_locate(target, root)], deque[Binary](), set()
    if root.is_host and is_image(pending[0].file):
        from shlex import quote

        warn(
            f"{target} looks like an unpacked image, but its links and libraries will resolve "
            f"on this machine. To keep them inside it, give --sysroot {quote(target)}."
        )
    while pending or links:
        is_link, place = not pending, pending.pop() if pending else links.popleft()
        try:
            if not (found := _follow(place) if is_link else place):
                omissions.pass_over(place, Kind("a broken link, or one into /proc or /sys"))
            elif not os.path.isdir(found.file) or _is_saved_image(found.file):
                yield with_level(found)
            elif (key := identity(found.file)) not in seen:
                seen.add(key)
                files, folders = list[Binary](), list[Binary]()
                for entry in sorted(os.scandir(found.file), key=lambda entry: entry.name):
                    inner_path = f"{found.inner_path}/{entry.name}"
                    group = links if entry.is_symlink() else folders if entry.is_dir() else files
                    group.append(Binary(entry.path, entry.path, found.root, inner_path))
                pending += reversed(files + folders)
        except OSError as error:
            omissions.fail(place, error)


def with_level(binary: Binary, level: int = 1) -> Binary:
    """A library that turns up in a glibc-hwcaps folder is there for newer CPUs."""
    in_folder = 1 if binary.named else level_of_folder(binary.inner_path)
    return binary._replace(lowest_level=max(level, in_folder))


def thin_members(archive: Binary, omissions: Omissions) -> list[Binary]:
    """The files that a thin archive lists."""
    root, folder = archive.root, os.path.dirname(archive.real_path)
    try:
        if os.path.getsize(archive.file) > _MOST_THIN_BYTES:
            raise ValueError(f"over the {_MOST_THIN_BYTES >> 20} MiB limit. Scan its objects")
        with open(archive.file, "rb") as stream:
            names, members = CodeFile.thin_members(stream.read()), []
        for name in names:
            if not (real := root.real_path(os.path.join(folder, name))):
                raise ValueError(f"whose member {name} is missing. Build it again")
            members.append(Binary(root.host_path(real), root.host_path(real), root, real))
        return members
    except CodeFileError:
        problem = "that is damaged, or lists part of another archive. Scan its objects"
    except ValueError as error:
        problem = str(error)
    omissions.fail(archive, AvxkitError(f"a thin archive {problem}."))
    return []


def is_image(folder: str) -> bool:
    has_sign = any(os.path.lexists(f"{folder}/{sign}") for sign in SYSTEM_SIGNS)
    return has_sign and os.path.isdir(f"{folder}/usr") and not os.path.samefile(folder, "/")


def _is_saved_image(folder: str) -> bool:
    """In OCI layout, or unpacked from `docker save`."""
    layouts = (("oci-layout", "index.json"), ("repositories", "manifest.json"))
    return any(all(os.path.isfile(f"{folder}/{name}") for name in names) for names in layouts)


def _locate(target: str, root: Sysroot) -> Binary:
    """With a sysroot, a target is spelled as inside it or as outside; the inside comes first."""
    if not root.is_host and target:
        spelled_outside = root.inner_path(target)
        if spelled_outside or os.path.isabs(target) or not os.path.exists(target):
            inner_path = spelled_outside or os.path.join("/", target)
            if real := root.real_path(inner_path):
                return Binary(root.host_path(real), root.host_path(real), root, inner_path, True)
            if spelled_outside or not os.path.exists(target):
                raise AvxkitError(
                    f"{inner_path}: no such file or directory in {root.host_path('/')}. "
                    "Check the path, and that any link on it leads to a file of the image."
                )
            warn(f"{target} is not in the sysroot, so it is this machine's file that is scanned.")
    if not os.path.lexists(target):
        archive = target
        while (archive := os.path.dirname(archive)) and not os.path.lexists(archive):
            pass
        if os.path.isfile(archive) or (archive and _is_saved_image(archive)):
            return _locate(archive, HOST)._replace(member=os.path.relpath(target, archive))
        raise AvxkitError(f"{target}: no such file or directory. {_remedy_for_absent(target)}")
    return Binary(target, target, HOST, os.path.join(os.getcwd(), target), named=True)


def _remedy_for_absent(target: str) -> str:
    import shutil
    from shlex import quote

    if program := shutil.which(target):
        return f"For the program of that name, give {quote(program)}."
    return f"For a process, give --pid {target}." if target.isdigit() else "Check the path."


def _follow(link: Binary) -> Binary | None:
    """None if it leads nowhere, or into /proc or /sys, which link to every process's files."""
    root = link.root
    if not (real := link.inner_path if root.is_host else root.real_path(link.inner_path)):
        return None
    file = root.host_path(real)
    devices = {os.stat(folder).st_dev for folder in ("/proc", "/sys") if os.path.ismount(folder)}
    try:
        if os.lstat(link.file).st_dev in devices or os.stat(file).st_dev in devices:
            return None
    except OSError as error:
        if error.errno in (errno.ENOENT, errno.ENOTDIR, errno.ELOOP):
            return None
        raise
    # In an image, the link's own path could lead a reader to this machine's file.
    return link if root.is_host else link._replace(file=file, path=file)
