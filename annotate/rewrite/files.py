"""The C and C++ files of a tree, less those that git ignores."""

import mmap
import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from annotate.rewrite.source import HEADER, SUFFIXES, suffix_of
from annotate.rewrite.transaction import SPARE_NAME, SPARE_PREFIX
from avxkit.console.errors import AvxkitError

# A hook has these set for its own repository.
_GIT_LOCATIONS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")


def list_tree(root: Path) -> list[Path]:
    """Its sources and spare files, and the sources that it has only through a link to a folder."""
    files: list[Path] = []
    folders, seen = [root], set[Path]()
    for folder in folders:
        listed = sorted(_files_under(folder), key=str)
        for link in filter(Path.is_dir, listed):
            if (real := link.resolve()) not in seen and not root.is_relative_to(real):
                seen.add(real)
                folders.append(link)
        for file in filter(Path.is_file, listed):
            is_ours = file.name == HEADER or SPARE_NAME.fullmatch(file.name)
            if folder == root or not (is_ours or file.resolve() in seen):
                files.append(file)
                seen.add(file.resolve())
    return files


def _files_under(top: Path) -> Iterator[Path]:
    """What has a source's or a spare file's name, and the links to folders."""
    folders = [top]
    for folder in folders:
        asks_git = repository_of(top) if folder == top else os.path.exists(folder / ".git")
        names = _listed_by_git(folder) if asks_git else None
        for name in os.listdir(folder) if names is None else names:
            path = os.path.join(folder, name)
            is_link = os.path.islink(path)
            if not is_link and os.path.isdir(path):
                folders += [Path(path)] if name != ".git" else []
            elif suffix_of(name) in SUFFIXES or SPARE_NAME.search(name) or os.path.isdir(path):
                yield Path(path)


def _listed_by_git(folder: Path) -> set[str] | None:
    """The files that git does not ignore, and inner repositories. None if it has no say here."""
    env = {name: value for name, value in os.environ.items() if name not in _GIT_LOCATIONS}

    def git(*arguments: str) -> subprocess.CompletedProcess[bytes]:
        # A repository's own fsmonitor setting names a program to run.
        command = ["git", "-c", "core.fsmonitor=", *arguments]
        return subprocess.run(command, cwd=folder, env=env | {"LC_ALL": "C"}, capture_output=True)

    problem = f"cannot tell which files git ignores in {folder}"
    if not shutil.which("git"):
        raise AvxkitError(f"{problem}. Install git.")
    ours = f"--exclude=!{HEADER}", f"--exclude=!{SPARE_PREFIX}*"
    listing = git("ls-files", "-z", "--cached", "--others", "--exclude-standard", *ours)
    if b"not a git repository" in listing.stderr:
        return None
    if listing.returncode:
        raise AvxkitError(f"{problem}. git says: {os.fsdecode(listing.stderr).strip()}")
    # A tree that is ignored as a whole, such as an unpacked download, is read whole.
    if not listing.stdout and git("check-ignore", "-q", str(folder)).returncode == 0:
        return None
    return set(os.fsdecode(listing.stdout).split("\0")) - {"", "./"}


def repository_of(folder: Path) -> Path | None:
    return next((top for top in (folder, *folder.parents) if os.path.exists(top / ".git")), None)


def first_mention(path: Path, word: str) -> tuple[int, int] | None:
    """Line and column, found without holding the whole file in memory."""
    # mmap refuses an empty file.
    with path.open("rb") as file, suppress(ValueError):
        data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        if (found := data.find(word.encode())) >= 0:
            newlines = sum(1 for _ in re.compile(rb"\n").finditer(data, 0, found))
            return newlines + 1, found - data.rfind(b"\n", 0, found)
    return None
