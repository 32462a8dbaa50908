"""Who still includes a copy of avxsched.h, in the tree or near it."""

import os
import stat
from collections import deque
from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from itertools import islice
from pathlib import Path

from annotate.rewrite.files import HEADER, SUFFIXES, first_mention, repository_of, suffix_of
from annotate.rewrite.include import INCLUDES_HEADER
from annotate.rewrite.source import mask

_SUFFIXES = SUFFIXES | {".s", ".sx", ".in", ".def", ".go"}
# Outside a repository, nothing says where a project ends.
_MOST_ENTRIES_BEYOND = 30_000


def includers(
    root: Path, headers: Collection[Path], changed: Mapping[Path, bytes]
) -> dict[Path, Path]:
    """A file that includes each header, if any does once the `changed` files are written."""
    project = repository_of(root) or root
    found: dict[Path, Path] = {}
    for file in _sources_around(project):
        for name in _included_names(file, changed):
            beside = file.parent / name
            if os.path.exists(beside):
                meant = {beside.resolve()}.intersection(headers)
            elif file.is_relative_to(project) or "/" in name:
                # An -I flag may lead to it.
                meant = {header for header in headers if str(header).endswith(f"/{name}")}
            else:
                continue
            found = dict.fromkeys(meant, file) | found
        if len(found) == len(headers):
            break
    return found


def _included_names(file: Path, changed: Mapping[Path, bytes]) -> list[str]:
    data = b""
    with suppress(OSError):
        if first_mention(file, HEADER.encode()):
            real = file.resolve()
            data = changed[real] if real in changed else file.read_bytes()
    code = mask(data)
    outside_comments = (i for i in INCLUDES_HEADER.finditer(data) if code[i.start()] == ord("#"))
    return [os.fsdecode(include[1]) for include in outside_comments]


def _sources_around(project: Path) -> Iterator[Path]:
    beyond = islice(_entries(project, outward=True), _MOST_ENTRIES_BEYOND)
    for entries in (_entries(project, outward=False), beyond):
        for entry in entries:
            if suffix_of(entry.name) in _SUFFIXES and os.path.isfile(entry):
                yield Path(entry.path)


def _entries(start: Path, *, outward: bool) -> Iterator[os.DirEntry[str]]:
    """All that is in `start`, or else all that is around it, nearest first."""
    pending, seen = deque([start]), {start}
    while pending:
        folder = pending.popleft()
        neighbors = [folder.parent] if outward and _may_be_in_a_project(folder.parent) else []
        if not (outward and folder == start):
            with suppress(OSError), os.scandir(folder) as listing:
                for entry in listing:
                    yield entry
                    if entry.is_dir(follow_symlinks=False) and entry.name != ".git":
                        neighbors.append(folder / entry.name)
        pending.extend(neighbor for neighbor in neighbors if neighbor not in seen)
        seen.update(neighbors)


def _may_be_in_a_project(folder: Path) -> bool:
    """Not the root, a home, or a folder that all users share, such as /tmp."""
    try:
        is_shared = folder.stat().st_mode & stat.S_ISVTX
    except FileNotFoundError:  # Someone else has removed it during the search.
        return False
    return not (is_shared or Path(os.path.expanduser("~")).is_relative_to(folder))
