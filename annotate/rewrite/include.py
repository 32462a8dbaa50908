"""Where avxsched.h goes in a tree, and where its #include goes in a file."""

import hashlib
import os
import posixpath
import re
from collections.abc import Collection, Iterator
from importlib.resources import files

from annotate.rewrite.conditionals import Conditionals
from annotate.rewrite.patch import Change, Edit
from annotate.rewrite.source import HEADER, Source
from annotate.rewrite.tree import SourceTree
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


def header_text() -> bytes:
    return files("avxsched").joinpath(HEADER).read_bytes()


def is_our_header(data: bytes) -> bool:
    return b"avxsched_enter_v1" in data and b"AVXSCHED_CALL" in data


def is_unedited_header(data: bytes) -> bool:
    data = data.replace(b"\r\n", b"\n")
    return data == header_text() or hashlib.sha256(data).hexdigest() in _RELEASED_HEADERS


def header_changes(tree: SourceTree, users: Collection[str]) -> tuple[str, list[Change]]:
    """The header for `users` to include, and the copies of it that have to be written.

    That is the tree's own, or else a new one above all of them.
    """
    folder = posixpath.commonpath([posixpath.dirname(path) for path in users])
    wanted = posixpath.join(folder, HEADER)
    header = next((path for path in (wanted, *tree.headers) if _holds_ours(tree, path)), wanted)
    copies = {copy for path in users for copy in header_copies(tree, path, header)}
    missing = [copy for copy in sorted(copies) if not _holds_ours(tree, copy)]
    for copy in missing:
        if os.path.lexists(tree.root / copy):
            raise _foreign(copy)
    return header, [Change(copy, None, [Edit(0, 0, header_text())]) for copy in missing]


def header_upgrades(tree: SourceTree) -> Iterator[Change]:
    """An earlier release's header lets a compiler move a call out from between its marks."""
    for path in tree.headers:
        data = b"" if (tree.root / path).is_symlink() else (tree.root / path).read_bytes()
        if is_unedited_header(data) and data.replace(b"\r\n", b"\n") != header_text():
            yield Change(path, data, [Edit(0, len(data), header_text())])


def written_includes(tree: SourceTree, path: str) -> Iterator[tuple[re.Match[bytes], str]]:
    """Each #include that is just as `include_edit` writes it, and the header that it names."""
    source = tree.source(path)
    for offset in _unconditional_includes(source):
        if line := _WRITTEN_INCLUDE.match(source.data, source.line_start(offset)):
            name = os.fsdecode(line[1])
            header = posixpath.normpath(posixpath.join(posixpath.dirname(path), name))
            # With no header there, an -I flag finds another. With none at all, it was deleted.
            if _holds_ours(tree, header) or not tree.headers:
                yield line, header


def has_include(source: Source, first_mark: int) -> bool:
    """Whether the file already includes the header early enough, whatever the conditions."""
    return any(offset < first_mark for offset in _unconditional_includes(source))


def _unconditional_includes(source: Source) -> Iterator[int]:
    offsets = (include.start() for include in source.header_includes())
    return filter(Conditionals(source).is_unconditional, offsets)


def include_edit(source: Source, header: str) -> Edit:
    """Include the header after the file's opening includes.

    The path is relative to the file, so that the build needs no new flag.
    """
    offset = _include_offset(source)
    line = b'#include "%b"' % os.fsencode(_relative(header, source.path))
    return Edit(offset, offset, line + source.newline_at(max(offset - 1, 0)))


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


def check_included_header(tree: SourceTree) -> None:
    """An #include that is there already is no use if it finds another file of that name."""
    if tree.headers and not any(_holds_ours(tree, header) for header in tree.headers):
        raise _foreign(tree.headers[0])


def _foreign(header: str) -> AvxkitError:
    return AvxkitError(f"{header} exists and is not avxkit's header. Rename it and try again.")


def _holds_ours(tree: SourceTree, path: str) -> bool:
    file = tree.root / path
    return file.is_file() and is_our_header(file.read_bytes())


def _relative(header: str, path: str) -> str:
    return posixpath.relpath(f"/{header}", f"/{posixpath.dirname(path)}")


def _include_offset(source: Source) -> int:
    conditionals, module = Conditionals(source), _GLOBAL_MODULE_FRAGMENT.match(source.code)
    preamble = _PREAMBLE.match(source.code, module.end() if module else 0)
    first_code = preamble.end() if preamble else 0
    after_includes = after_directives = None
    include_seen = False
    for directive in source.directives[: source.directives_before(first_code)]:
        include_seen |= directive.keyword == b"include"
        # A #pragma may govern the line after it.
        governs = directive.keyword == b"pragma" and directive.argument != b"once"
        if not governs and conditionals.is_unconditional(directive.start):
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
