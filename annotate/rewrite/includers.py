"""Who includes a marked file, and who includes a copy of avxsched.h."""

import os
import posixpath
import re
import stat
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice, pairwise
from pathlib import Path

from annotate.rewrite.files import first_mention, repository_of
from annotate.rewrite.source import HEADER, INCLUDE, SUFFIXES, Source, suffix_of
from annotate.rewrite.tree import SourceTree

_BRACE = re.compile(rb'extern\s*" *"\s*\{|[{}]')
_MAY_INCLUDE = SUFFIXES | {".s", ".sx", ".in", ".def", ".go"}
# Outside a repository, nothing says where a project ends.
_MOST_ENTRIES_BEYOND = 30_000


def inclusions(tree: SourceTree, paths: Iterable[str]) -> Iterator[tuple[str, int]]:
    """The file and offset of each #include that leads to one of `paths`, directly or not."""
    reached, includes = list(paths), defaultdict(list)
    for path, data in tree.contents.items() if reached else ():
        for include in INCLUDE.finditer(data):
            name = re.sub(r"^(\.\.?/)+", "", os.fsdecode(include[2]))
            includes[posixpath.basename(name)].append((name, path, include.start()))
    for included in reached:
        for name, path, offset in includes[posixpath.basename(included)]:
            if f"/{included}".endswith(f"/{name}") and not tree.obstacle(path):
                yield path, offset
                if path not in reached:
                    reached.append(path)


def hosts_of(tree: SourceTree, paths: Iterable[str]) -> dict[str, int]:
    """The files that include one of `paths` inside a function, class or namespace, and where.

    avxsched.h cannot be opened there, so such a host includes it first.
    """
    found = sorted(inclusions(tree, paths), reverse=True)
    return {path: offset for path, offset in found if _is_inside_braces(tree.source(path), offset)}


def _is_inside_braces(source: Source, offset: int) -> bool:
    """Those of `extern "C"` do not count."""
    opened: list[bytes] = []
    for brace in _BRACE.findall(source.code, 0, offset):
        if brace != b"}":
            opened.append(brace)
        elif opened:
            opened.pop()
    return b"{" in opened and source.directive_at(offset) is not None


def header_users(
    root: Path, headers: Collection[Path], changed: Mapping[Path, bytes]
) -> dict[Path, Path]:
    """A file that includes each header, if any does once the `changed` files are written."""
    project = repository_of(root) or root
    found: dict[Path, Path] = {}
    for file in chain(_entries(project), islice(_entries_around(project), _MOST_ENTRIES_BEYOND)):
        with suppress(OSError):
            if (
                suffix_of(file.name) in _MAY_INCLUDE
                and file.is_file()
                and first_mention(file, HEADER)
            ):
                source = Source(file.name, changed.get(file.resolve()) or file.read_bytes())
                for name in (os.fsdecode(include[2]) for include in source.header_includes()):
                    if os.path.exists(beside := file.parent / name):
                        found.setdefault(beside.resolve(), file)
                    elif file.is_relative_to(project) or "/" in name:
                        # An -I flag may lead to it.
                        found = {h: file for h in headers if str(h).endswith(f"/{name}")} | found
        if all(header in found for header in headers):
            break
    return found


def _entries(top: Path, skipped: Path | None = None) -> Iterator[Path]:
    folders = [top]
    for folder in folders:
        with suppress(OSError), os.scandir(folder) as listing:
            for entry in listing:
                yield (path := Path(entry))
                if entry.is_dir(follow_symlinks=False) and entry.name != ".git" and path != skipped:
                    folders.append(path)


def _entries_around(project: Path) -> Iterator[Path]:
    """Nearest first. It stops short of a home, and of a folder that all share, such as /tmp."""
    home = Path(os.path.expanduser("~"))
    for inner, parent in pairwise((project, *project.parents)):
        if parent.stat().st_mode & stat.S_ISVTX or home.is_relative_to(parent):
            break
        yield from _entries(parent, skipped=inner)
