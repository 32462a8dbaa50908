"""Paths as a program inside another root folder would see them."""

import os
from contextlib import suppress

from avxkit.console.errors import AvxkitError

SYSTEM_FOLDERS = r"^/(usr/)?(lib|lib64|libexec|bin|sbin)/"
"""A pattern for the paths of files that come from the distribution."""
_MAX_SYMLINKS = 40  # The kernel's own limit.


class Sysroot:
    """A root folder: this machine's, an unpacked container image, or /proc/PID/root.

    An *inner* path is absolute and is what a program inside would open. A *host* path is what
    this process opens. Neither a symlink nor `..` leads out of the root.
    """

    is_system = True
    """It has a C library of its own. An archive that is only installed into a system has not."""

    def __init__(self, folder: str | os.PathLike[str] | None = None) -> None:
        # Not realpath: /proc/PID/root reads as "/" even when it leads to another namespace.
        self._prefix = "" if folder is None else os.path.abspath(folder).rstrip("/")
        if not os.path.isdir(self._prefix + "/"):
            raise AvxkitError(
                f"{folder}: not a directory. Give --sysroot the folder of an unpacked image."
            )
        self.is_host = not self._prefix

    def host_path(self, inner: str) -> str:
        """The spelling of an inner path on this machine. To open it, use `locate`."""
        return self._prefix + inner

    def inner_path(self, host: str) -> str | None:
        """The inner spelling of a host path, or None if that lies outside the root."""
        path = os.path.abspath(host) + "/"
        if not path.startswith(self._prefix + "/"):
            return None
        return path[len(self._prefix) : -1] or "/"

    def locate(self, inner: str) -> str | None:
        """The host path of the regular file at an inner path, or None if there is none."""
        real = inner if self.is_host else self.real_path(inner)
        return self._prefix + real if real and os.path.isfile(self._prefix + real) else None

    def read(self, inner: str) -> bytes | None:
        """The first 64 MiB of a file, such as one of ld.so's. None if it cannot be read."""
        if file := self.locate(inner):
            with suppress(OSError), open(file, "rb") as stream:
                return stream.read(min(os.path.getsize(file), 64 << 20))
        return None

    def exists(self, inner: str) -> bool:
        return self._exists(inner) if self.is_host else self.real_path(inner) is not None

    def names_in(self, inner_folder: str) -> list[str]:
        real = self.real_path(inner_folder)
        return os.listdir(self._prefix + real) if real else []

    def label(self, inner: str) -> str:
        """What reports call a file: its path without `..`, which may follow a symlink."""
        file = self.locate(inner) or self.host_path(inner)
        folder, name = os.path.split(file)
        return os.path.normpath(f"{os.path.realpath(folder)}/{name}" if "/../" in file else file)

    def real_path(self, inner: str) -> str | None:
        """The inner path with its symlinks followed, or None if it leads nowhere."""
        resolved, pending, links = "", inner.split("/")[::-1], 0
        while pending:
            part = pending.pop()
            path = f"{resolved}/{part}"
            if part in ("", "."):
                continue
            if part == "..":
                resolved = resolved.rpartition("/")[0]
            elif (target := self._link_target(path)) is not None:
                if (links := links + 1) > _MAX_SYMLINKS:
                    return None
                resolved = "" if target.startswith("/") else resolved
                pending += target.split("/")[::-1]
            elif self._exists(path):
                resolved = path
            else:
                return None
        return resolved or "/"

    def _exists(self, inner: str) -> bool:
        return os.path.exists(self._prefix + inner)

    def _link_target(self, inner: str) -> str | None:
        path = self._prefix + inner
        return os.readlink(path) if os.path.islink(path) else None


HOST = Sysroot()
