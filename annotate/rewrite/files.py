"""The C and C++ files of a tree, less those that git ignores."""

import os
import re
import subprocess
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path

from pathspec import GitIgnoreSpec

from annotate.rewrite.source import C_SUFFIXES, CPP_SUFFIXES, DIALECT_SUFFIXES, EITHER_SUFFIXES
from annotate.rewrite.transaction import SPARE_NAME
from avxkit.console.errors import AvxkitError

HEADER = "avxsched.h"
SUFFIXES = C_SUFFIXES | CPP_SUFFIXES | EITHER_SUFFIXES | DIALECT_SUFFIXES

_PIECE_BYTES = 1 << 20
# A hook has these set for its own repository.
_GIT_LOCATIONS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")

# Each .gitignore with the folder that holds it, outermost first.
_Rules = list[tuple[Path, GitIgnoreSpec]]


@dataclass
class TreeFiles:
    """Paths relative to the tree's root."""

    sources: list[str] = field(default_factory=list)
    linked_folders: list[str] = field(default_factory=list)
    leftovers: list[str] = field(default_factory=list)


def list_tree(root: Path) -> TreeFiles:
    listing, prefix = TreeFiles(), os.path.join(root, "")
    for entry in _walk(root):
        path = entry.path.removeprefix(prefix)
        if os.path.isdir(entry):
            listing.linked_folders.append(path)
        elif SPARE_NAME.fullmatch(entry.name):
            listing.leftovers.append(path)
        elif os.path.isfile(entry):
            listing.sources.append(path)
    listing.sources.sort()
    listing.linked_folders.sort()
    return listing


def repository_of(folder: Path) -> Path | None:
    return next((top for top in (folder, *folder.parents) if os.path.exists(top / ".git")), None)


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def first_mention(path: Path, word: bytes) -> tuple[int, int] | None:
    """Line and column, found without holding the whole file in memory."""
    line, column, rest = 1, 1, b""
    with path.open("rb") as file:
        while more := file.read(_PIECE_BYTES):
            piece = rest + more
            found = piece.find(word)
            end = found if found >= 0 else max(len(piece) - len(word), 0)
            newlines = piece.count(b"\n", 0, end)
            line += newlines
            column = end - piece.rfind(b"\n", 0, end) if newlines else column + end
            if found >= 0:
                return line, column
            rest = piece[end:]
    return None


class _Index:
    """What git tracks below a folder of a repository. git is asked only if that matters."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def __contains__(self, path: str) -> bool:
        return path in self._paths

    @cached_property
    def _paths(self) -> set[str]:
        """The files, and the folders that lead to them."""
        top = repository_of(self._folder)
        if not top or not ((top / ".git").is_file() or (top / ".git/index").exists()):
            return set()
        paths = set()
        for name in os.fsdecode(self._ask_git()).split("\0"):
            while name and (path := os.path.join(self._folder, name)) not in paths:
                paths.add(path)
                name = os.path.dirname(name)
        return paths

    def _ask_git(self) -> bytes:
        # A repository's own fsmonitor setting names a program to run.
        command = ["git", "-c", "core.fsmonitor=", "ls-files", "-z"]
        env = {name: value for name, value in os.environ.items() if name not in _GIT_LOCATIONS}
        problem = f"cannot tell which ignored files git tracks in {self._folder}"
        try:
            git = subprocess.run(command, cwd=self._folder, env=env, capture_output=True)
        except FileNotFoundError:
            raise AvxkitError(f"{problem}. Install git.") from None
        if git.returncode:
            raise AvxkitError(f"{problem}. git says: {os.fsdecode(git.stderr).strip()}")
        return git.stdout


def _walk(root: Path) -> Iterator[os.DirEntry[str]]:
    """What has a source's or a spare file's name, and the links to folders."""
    pending = [(root, _inherited_rules(root), _Index(root), False)]
    while pending:
        folder, rules, index, all_ignored = pending.pop()
        with os.scandir(folder) as listing:
            entries = [*listing]
        if folder != root and any(entry.name == ".git" for entry in entries):
            rules, index, all_ignored = [], _Index(folder), False
        rules = rules + _rules_in(folder)
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                ignored = all_ignored or _is_ignored(entry.path + "/", rules)
                if entry.name != ".git" and (not ignored or entry.path in index):
                    pending.append((folder / entry.name, rules, index, ignored))
            elif entry.name == HEADER or SPARE_NAME.fullmatch(entry.name):
                yield entry
            elif suffix_of(entry.name) in SUFFIXES or (entry.is_symlink() and os.path.isdir(entry)):
                ignored = all_ignored or _is_ignored(entry.path, rules)
                if not ignored or entry.path in index:
                    yield entry


def _inherited_rules(root: Path) -> _Rules:
    """The rules from above `root` in its repository, unless they ignore `root` as a whole."""
    top = repository_of(root)
    above = [folder for folder in reversed(root.parents) if top and folder.is_relative_to(top)]
    rules = [rule for folder in above for rule in _rules_in(folder)]
    return [] if _is_ignored(f"{root}/", rules) else rules


def _rules_in(folder: Path) -> _Rules:
    path = folder / ".gitignore"
    if not path.is_file():
        return []
    lines = path.read_text(encoding="utf-8-sig", errors="surrogateescape").splitlines()
    return [(folder, GitIgnoreSpec.from_lines(filter(_is_pattern, lines)))]


def _is_pattern(line: str) -> bool:
    """git passes over a line that is not."""
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True


def _is_ignored(path: str, rules: _Rules) -> bool:
    for folder, spec in reversed(rules):
        verdict = spec.check_file(path.removeprefix(os.path.join(folder, ""))).include
        if verdict is not None:
            return verdict
    return False
