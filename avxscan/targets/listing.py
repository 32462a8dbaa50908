"""The files that the targets name, with directories walked, and the record of those left out."""

import errno
import os
from collections import Counter, deque
from collections.abc import Iterator

from avxkit.binary.kinds import Kind
from avxkit.binary.loader import Binary, identity
from avxkit.binary.native import CodeFile, CodeFileError
from avxkit.console.errors import AvxkitError
from avxkit.console.terminal import warn
from avxkit.host.sysroot import HOST, Sysroot

SYSTEM_SIGNS = ("etc/os-release", "lib64/ld-linux-x86-64.so.2", "lib/ld-musl-x86_64.so.1")
_MAX_THIN_ARCHIVE_BYTES = 256 << 20
_LEADS_NOWHERE = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP)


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
            self.leave_unread(binary, kind)
        else:
            self.passed_over[kind.name] += 1

    def leave_unread(self, binary: Binary, kind: Kind) -> None:
        self.unscanned[binary.path] = f"it is {kind.name}. {kind.remedy}"

    def fail(self, binary: Binary, error: Exception) -> None:
        cause = _explain(error)
        if binary.named:
            raise AvxkitError(f"{binary.path}: {cause}") from None
        self.unscanned[binary.path] = cause


def _explain(error: Exception) -> str:
    if isinstance(error, CodeFileError):
        return f"{error}." + " Build, copy or install it again." * (error.cause == "Damaged")
    if isinstance(error, PermissionError):
        return "permission denied. Run as a user who may read it."
    if isinstance(error, OSError):
        return f"{error.strerror or error}. Check the path and the disk."
    return str(error)


def list_files(target: str, root: Sysroot, omissions: Omissions) -> Iterator[Binary]:
    """The target itself, or everything under it if it is a directory."""
    binary = _locate(target, root)
    if os.path.isdir(binary.file) and not _is_saved_image(binary.file):
        if root.is_host and is_image(binary.file):
            from shlex import quote

            warn(
                f"{target} looks like an unpacked image, but its links and libraries will resolve "
                f"on this machine. To keep them inside it, give --sysroot {quote(target)}."
            )
        yield from _walk(binary, omissions)
    else:
        yield binary


def thin_members(archive: Binary) -> list[Binary]:
    """The files that a thin archive lists."""
    if os.path.getsize(archive.file) > _MAX_THIN_ARCHIVE_BYTES:
        raise AvxkitError(
            f"a thin archive over the {_MAX_THIN_ARCHIVE_BYTES >> 20} MiB limit. Scan its objects."
        )
    try:
        with open(archive.file, "rb") as stream:
            names = CodeFile.thin_members(stream.read())
    except CodeFileError:
        raise AvxkitError(
            "a thin archive that is damaged, or lists part of another archive. Scan its objects."
        ) from None
    root, members = archive.root, []
    folder = os.path.dirname(root.real_path(archive.inner_path) or archive.inner_path)
    for name in names:
        inner_path = os.path.join(folder, name)
        if not (real := root.real_path(inner_path)):
            raise AvxkitError(f"a thin archive whose member {name} is missing. Build it again.")
        members.append(Binary(root.host_path(real), root.host_path(real), root, real))
    return members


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


def _walk(top: Binary, omissions: Omissions) -> Iterator[Binary]:
    """Links come last, so that a file with several names is known by its own."""
    folders, seen = [top._replace(named=False)], set()
    links: deque[Binary] = deque()
    while folders or links:
        if not folders:
            link = links.popleft()
            if (target := _follow(link, omissions)) and os.path.isdir(target.file):
                folders.append(target)
            elif target:
                yield target
            continue
        folder = folders.pop()
        try:
            if (key := identity(folder.file)) in seen:
                continue
            seen.add(key)
            if _is_saved_image(folder.file):
                yield folder
                continue
            entries = sorted(os.scandir(folder.file), key=lambda entry: entry.name)
        except OSError as error:
            omissions.fail(top if folder.file == top.file else folder, error)
            continue
        subfolders = []
        for entry in entries:
            child = Binary(entry.path, entry.path, top.root, f"{folder.inner_path}/{entry.name}")
            if entry.is_symlink():
                links.append(child)
            elif entry.is_dir():
                subfolders.append(child)
            else:
                yield child
        folders += reversed(subfolders)


def _follow(link: Binary, omissions: Omissions) -> Binary | None:
    root = link.root
    try:
        real = link.inner_path if root.is_host else root.real_path(link.inner_path)
        if real and not _is_kernel_view(link.file, root.host_path(real)):
            # In an image, the link's own path could lead a reader to this machine's file.
            file = root.host_path(real)
            return link if root.is_host else link._replace(file=file, path=file)
    except OSError as error:
        if error.errno not in _LEADS_NOWHERE:
            omissions.fail(link, error)
            return None
    omissions.pass_over(link, Kind("a broken link, or one into /proc or /sys"))
    return None


def _is_kernel_view(link: str, target: str) -> bool:
    """/proc and /sys hold no code, but links to every process's root and open files."""
    devices = {os.stat(folder).st_dev for folder in ("/proc", "/sys") if os.path.ismount(folder)}
    return os.lstat(link).st_dev in devices or os.stat(target).st_dev in devices
