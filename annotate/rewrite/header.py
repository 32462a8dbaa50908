"""Where avxsched.h goes in a tree, which files include it, and on which line."""

import hashlib
import os
import posixpath
import re
import stat
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import suppress
from importlib.resources import files
from itertools import chain, islice, pairwise
from pathlib import Path

from annotate.rewrite.patch import Change, Edit
from annotate.rewrite.source import HEADER, INCLUDE, Source, suffix_of
from annotate.rewrite.tree import SUFFIXES, SourceTree, first_mention, repository_of
from avxkit.console.errors import AvxkitError

KEEP_NOTE = b" /* annotate --revert keeps this line */"

_WRITTEN_INCLUDE = re.compile(rb'#include "((?:[^"\n]*/)?avxsched\.h)"(?=\r?\n|\Z)')
# The SHA-256 of each avxsched.h that has been released.
_RELEASED_HEADERS = {
    "f91ad6566d68bdb2fa3a1fbc2208e9fc5010974a13aff213150c3dcfee431fb5",
    "6c7dbe2f94dea856eace03b8a373319b7181dad3a6be86b53eb7d15923dcebdc",
}
_PREAMBLE = re.compile(rb"(?:\s*#.*)*\s*")
_GLOBAL_MODULE_FRAGMENT = re.compile(rb"\s*module\s*;")
_BRACE = re.compile(rb'extern\s*" *"\s*\{|[{}]')
_MAY_INCLUDE = SUFFIXES | {".s", ".sx", ".in", ".def", ".go"}
# Outside a repository, nothing says where a project ends.
_MOST_ENTRIES_BEYOND = 30_000


def header_text() -> bytes:
    return files("avxsched").joinpath(HEADER).read_bytes()


def _is_ours(file: Path) -> bool:
    data = file.read_bytes() if file.is_file() else b""
    return b"avxsched_enter_v1" in data and b"AVXSCHED_CALL" in data


def _is_unedited(data: bytes) -> bool:
    data = data.replace(b"\r\n", b"\n")
    return data == header_text() or hashlib.sha256(data).hexdigest() in _RELEASED_HEADERS


def include_header(
    tree: SourceTree, first_uses: Mapping[str, int], edits: defaultdict[str, list[Edit]]
) -> list[Change]:
    """Add an #include to the edits of each file that has none before its first use of a mark.

    Returns the copies of the header to write: none if the tree has one, or else one above them all.
    """
    lacking = [
        path
        for path, use in first_uses.items()
        if not any(offset < use for offset in _unconditional_includes(tree.source(path)))
    ]
    ours = [path for path in tree.headers if _is_ours(tree.root / path)]
    # An #include that is there already is no use if it finds another file of that name.
    if len(lacking) < len(first_uses) and tree.headers and not ours:
        raise _foreign(tree.headers[0])
    if not lacking:
        return []
    above = posixpath.join(posixpath.commonpath(list(map(posixpath.dirname, lacking))), HEADER)
    header = ours[0] if ours and not _is_ours(tree.root / above) else above
    for source in map(tree.source, lacking):
        # The path is relative to the file, so that the build needs no new flag.
        line = b'#include "%b"' % os.fsencode(_relative(header, source.path))
        at = _include_offset(source)
        edits[source.path].insert(0, Edit(at, at, line + source.newline_at(max(at - 1, 0))))
    copies = {copy for path in lacking for copy in header_copies(tree, path, header)}
    missing = [copy for copy in sorted(copies) if not _is_ours(tree.root / copy)]
    for copy in missing:
        if os.path.lexists(tree.root / copy):
            raise _foreign(copy)
    return [Change(copy, None, [Edit(0, 0, header_text())]) for copy in missing]


def _foreign(header: str) -> AvxkitError:
    return AvxkitError(f"{header} exists and is not avxkit's header. Rename it and try again.")


def _relative(header: str, path: str) -> str:
    return posixpath.relpath(f"/{header}", f"/{posixpath.dirname(path)}")


def header_copies(tree: SourceTree, path: str, header: str) -> Iterator[str]:
    """Where a compiler seeks the header, under each of a file's names."""
    yield header
    for link in tree.links.get(tree.root / path, ()):
        copy = posixpath.normpath(posixpath.join(posixpath.dirname(link), _relative(header, path)))
        if copy.startswith("../"):
            raise AvxkitError(
                f"{link} is a link to {path}, and would seek {HEADER} outside the tree. "
                f"Annotate the folder of {path} by itself."
            )
        yield copy


def _include_offset(source: Source) -> int:
    """After the file's opening includes, outside any #if."""
    module = _GLOBAL_MODULE_FRAGMENT.match(source.code)
    preamble = _PREAMBLE.match(source.code, module.end() if module else 0)
    first_code = preamble.end() if preamble else 0
    after_includes = after_directives = None
    include_seen = False
    for directive in (each for each in source.directives if each.start <= first_code):
        include_seen |= directive.keyword == b"include"
        # A #pragma may govern the line after it.
        governs = directive.keyword == b"pragma" and directive.argument != b"once"
        if not governs and source.is_unconditional(directive.start):
            after_directives = directive.end
            if include_seen:
                after_includes, include_seen = directive.end, False
    if module:
        return after_includes or source.line_end(module.end())
    opening = min([first_code, *(directive.start for directive in source.directives[:1])])
    return after_includes or after_directives or _above_comment(source, opening)


def _above_comment(source: Source, offset: int) -> int:
    """The start of the line at `offset`, or of the comment that is attached above it."""
    start = line = source.line_start(offset)
    while line > source.line_start(0):
        above = source.line_start(line - 1)
        if not source.data[above:line].strip():
            return line
        line = above
    # A comment that opens the file is its heading, and stays first.
    return start


def _unconditional_includes(source: Source) -> Iterator[int]:
    return filter(source.is_unconditional, (line.start() for line in source.header_includes()))


def written_includes(tree: SourceTree, path: str) -> Iterator[tuple[re.Match[bytes], str]]:
    """Each #include that is just as `include_header` writes it, and the header that it names."""
    source = tree.source(path)
    for offset in _unconditional_includes(source):
        if line := _WRITTEN_INCLUDE.match(source.data, source.line_start(offset)):
            name = os.fsdecode(line[1])
            header = posixpath.normpath(posixpath.join(posixpath.dirname(path), name))
            # With no header there, an -I flag finds another. With none at all, it was deleted.
            if _is_ours(tree.root / header) or not tree.headers:
                yield line, header


def header_upgrades(tree: SourceTree) -> Iterator[Change]:
    """An earlier release's header lets a compiler move a call out from between its marks."""
    for path in tree.headers:
        data = b"" if (tree.root / path).is_symlink() else (tree.root / path).read_bytes()
        if _is_unedited(data) and data.replace(b"\r\n", b"\n") != header_text():
            yield Change(path, data, [Edit(0, len(data), header_text())])


def header_removals(
    tree: SourceTree, headers: list[str], changes: list[Change]
) -> tuple[list[Change], list[tuple[str, str]]]:
    """Those that can go once the changes are made, and the reason why each of the others stays."""
    paths = {tree.root / path: path for path in headers if not (tree.root / path).is_symlink()}
    changed = {tree.root / change.path: change.new or b"" for change in changes}
    users = _header_users(tree.root, paths, changed) if paths else {}
    removals, kept = [], []
    for file, path in paths.items():
        if file in users:
            kept.append((path, f"{os.path.relpath(users[file], tree.root)} includes it"))
        elif _is_unedited(data := file.read_bytes()):
            removals.append(Change(path, data, [Edit(0, len(data))]))
        elif _is_ours(file):
            kept.append((path, "it has been edited"))
    return removals, kept


def _header_users(
    root: Path, headers: Collection[Path], changed: Mapping[Path, bytes]
) -> dict[Path, Path]:
    """A file that includes each header, if any does once the `changed` files are written."""
    project = repository_of(root) or root
    found: dict[Path, Path] = {}
    for file in chain(_entries(project), islice(_entries_around(project), _MOST_ENTRIES_BEYOND)):
        with suppress(OSError):
            may_include = suffix_of(file.name) in _MAY_INCLUDE and file.is_file()
            if may_include and first_mention(file, HEADER):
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
    return b"{" in opened and source.is_in_directive(offset)
