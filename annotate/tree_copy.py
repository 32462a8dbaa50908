"""A copy of the source tree in which a patch can be built, with the user's files left alone."""

import os
import re
import shutil
import stat
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from annotate.rewrite import Patch, SourceTree

_LARGEST_BUILD_FILE = 64 << 20


class TreeCopy:
    """To build in, so that the user's files and build products stay as they are."""

    def __init__(self, tree: SourceTree, whole: Patch, scratch: Path) -> None:
        """`whole` is the largest patch that will be tried."""
        self.tree = tree
        self.whole = whole
        self.scratch = scratch
        self.root = scratch / "copy" / tree.root.relative_to("/")
        # Absolute paths. Only the tree's own, and the shell's `PWD`, can hold spaces.
        tops = (f"/{name}" for name in os.listdir("/") if name not in ("dev", "proc"))
        starts = map(re.escape, (str(tree.root), os.environ.get("PWD") or str(tree.root), *tops))
        self._paths = re.compile(rf"(?:{'|'.join(starts)})(?![\w.+-])(?:/[\w.+@~-]+)*")
        self._in_copy = cache(self._path_in_copy)
        shutil.copytree(tree.root, self.root, symlinks=True, ignore=self._not_copied)
        self._link_surroundings()
        self._repoint_build_files()

    def moved(self, text: str) -> str:
        """With the paths that lead into the tree, by links too, leading into the copy."""
        return self._paths.sub(lambda path: self._in_copy(path[0]) or path[0], text)

    def _path_in_copy(self, path: str) -> str | None:
        parent, _, name = path.rpartition("/")
        if parent and (moved := self._in_copy(parent)):
            return f"{moved}/{name}"
        if os.path.isdir(path) and (real := Path(path).resolve()).is_relative_to(self.tree.root):
            return str(self.root / real.relative_to(self.tree.root))
        return None

    def show(self, patch: Patch | None) -> None:
        """Write this patch's files, or the originals. To a build, all of them are then new."""
        wanted = {change.path: change.new for change in patch.changes} if patch else {}
        originals = {change.path: change.old for change in self.whole.changes}
        for path, data in (originals | wanted).items():
            if data is not None:
                file = self.root / path
                file.unlink(missing_ok=True)
                file.write_bytes(data)
                # The file system's own clock may not have ticked since the last build.
                os.utime(file, ns=(0, time.time_ns()))

    def was_read(self, path: str) -> bool:
        """Since `show`. True also where the file system keeps no access times."""
        probe = self.scratch / "probe"
        probe.write_bytes(b"x")
        os.utime(probe, ns=(0, time.time_ns()))
        probe.read_bytes()
        return bool((self.root / path).stat().st_atime_ns or not probe.stat().st_atime_ns)

    def _not_copied(self, folder: str, names: list[str]) -> list[str]:
        """Pipes, sockets and devices, and the copy itself."""
        kinds = {name: stat.S_IFMT(Path(folder, name).lstat().st_mode) for name in names}
        copied = (stat.S_IFREG, stat.S_IFDIR, stat.S_IFLNK)
        return [n for n in names if kinds[n] not in copied or Path(folder, n) == self.scratch]

    def _link_surroundings(self) -> None:
        """So that `-I../common` leads where it did."""
        for original, copy in zip(self.tree.root.parents, self.root.parents, strict=False):
            with suppress(PermissionError):
                for neighbor in original.iterdir():
                    if not os.path.lexists(copy / neighbor.name):
                        (copy / neighbor.name).symlink_to(self.moved(str(neighbor)))

    def _repoint_build_files(self) -> None:
        """CMake and configure write the tree's absolute path into what they generate."""
        for folder, folders, files in os.walk(self.root):
            for path in (Path(folder, name) for name in folders + files):
                if path.is_symlink():
                    target = self.moved(os.readlink(path))
                    path.unlink()
                    path.symlink_to(target)
                elif path.is_file() and (status := path.stat()).st_size < _LARGEST_BUILD_FILE:
                    is_source = path.relative_to(self.root).as_posix() in self.tree.contents
                    if is_source or b"\0" in (data := path.read_bytes()):
                        continue
                    if (moved := os.fsencode(self.moved(os.fsdecode(data)))) != data:
                        path.chmod(status.st_mode | stat.S_IWUSR)
                        path.write_bytes(moved)
                        os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
