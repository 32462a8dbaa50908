"""Plans the patch that takes marks out again."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass

from annotate.rewrite.call import Call, Span, Target
from annotate.rewrite.diff import Edit, edited
from annotate.rewrite.files import HEADER
from annotate.rewrite.hosts import hosts_of, inclusions
from annotate.rewrite.include import (
    KEEP_NOTE,
    header_copies,
    header_includes,
    is_our_header,
    is_unedited_header,
    written_includes,
)
from annotate.rewrite.includers import includers
from annotate.rewrite.patch import Change, Patch
from annotate.rewrite.source import ANY_MARK, Source, is_one_call, past_parentheses
from annotate.rewrite.tree import SourceTree

_EXPRESSION_MARK = re.compile(rb"\bAVXSCHED_CALL\(")
_STATEMENT_MARKS = re.compile(
    rb"^(?P<opening>(?P<indentation>[ \t]*)with_avx\(\);\r?\n)"
    rb"(?P<statement>(?P=indentation)(?![ \t])(?:(?!with(?:out)?_avx\(\);).)*?)"
    rb"^(?P<closing>(?P=indentation)without_avx\(\);\r?\n)",
    re.MULTILINE | re.DOTALL,
)


@dataclass(frozen=True, slots=True)
class _Mark:
    removals: tuple[Edit, Edit]

    @property
    def inside(self) -> Span:
        return self.removals[0].end, self.removals[1].start


def plan_revert(
    tree: SourceTree, targets: Collection[Target] | None = None, skipped: Collection[str] = ()
) -> Patch:
    """Remove the marks that `plan_marks` could have written, then whatever only they needed.

    With `targets`, only those around their calls.
    """
    words = (b"AVXSCHED_CALL", b"with_avx", HEADER.encode())
    paths = [path for path, data in tree.contents.items() if any(word in data for word in words)]
    edits: dict[str, list[Edit]] = defaultdict(list)
    kept: list[tuple[str, int]] = []
    still_marked, matched = set(), set()
    for path in paths:
        source = tree.source(path)
        marks = {} if tree.obstacle(path) else _our_marks(tree, source)
        for mark, calls in marks.items():
            naming = {target for target in targets or () if any(map(target.matches, calls))}
            matched |= naming
            if (naming or targets is None) and not any(call.callee in skipped for call in calls):
                edits[path] += mark.removals
            else:
                still_marked.add(path)
        others = ANY_MARK.finditer(_without(source.code, marks))
        kept += [(path, source.position(other.start())[0]) for other in others]
    still_marked |= {path for path, _ in kept}
    unmarked, released = set(edits), set()
    for path in _freed(tree, unmarked, still_marked):
        edits[path] += _note_removals(tree.source(path))
        for line, header in written_includes(tree, path):
            edits[path].append(Edit(line.start(), tree.source(path).line_end(line.end()), b""))
            released |= set(header_copies(tree, path, header))
    # Hosts are found by the marks that they include, so they go before those.
    changes = [
        Change(path, tree.contents[path], tuple(sorted(edits[path], key=lambda edit: edit.start)))
        for path in sorted(edits, key=lambda path: (path in unmarked, path))
        if edits[path]
    ]
    # A run that was killed may have left a header with nothing to show whose it is.
    headers = [header for header in tree.headers if header in released or tree.leftovers]
    removals, kept_headers = _header_removals(tree, headers, changes)
    return Patch(
        tree.root,
        (*changes, *removals),
        tree.leftovers,
        unmatched=tuple(target for target in targets or () if target not in matched),
        kept=tuple(kept),
        kept_headers=tuple(kept_headers),
    )


def _our_marks(tree: SourceTree, source: Source) -> dict[_Mark, list[Call]]:
    """The marks that stand just where the file without them would get some, with their calls."""
    lines, macros = list(_statement_marks(source)), list(_expression_marks(source))
    bare = Source(source.path, _without(source.data, [*lines, *macros]))
    by_statement, by_span = defaultdict(list), defaultdict(list)
    for call in tree.calls_within(bare, [mark.inside for mark in (*lines, *macros)]):
        by_statement[call.statement].append(call)
        by_span[call.span].append(call)
    marks = {mark: by_statement[mark.inside] for mark in lines}
    for mark in macros:
        start, end = mark.inside
        code = bare.code[start:end]
        # Around anything else, the macro's parentheses may matter.
        if is_one_call(code):
            marks[mark] = by_span[end - len(code.lstrip()), start + len(code.rstrip())]
    return {mark: calls for mark, calls in marks.items() if calls}


def _without(data: bytes, marks: Iterable[_Mark]) -> bytes:
    """No byte moves, and no line."""
    removals = sorted((edit for mark in marks for edit in mark.removals), key=lambda e: e.start)
    blanks = (Edit(e.start, e.end, re.sub(rb".", b" ", data[e.start : e.end])) for e in removals)
    return edited(data, blanks)


def _statement_marks(source: Source) -> Iterator[_Mark]:
    for marks in _STATEMENT_MARKS.finditer(source.code):
        if all(source.data[slice(*marks.span(n))] == marks[n] for n in ("opening", "closing")):
            yield _Mark((Edit(*marks.span("opening"), b""), Edit(*marks.span("closing"), b"")))


def _expression_marks(source: Source) -> Iterator[_Mark]:
    for opening in _EXPRESSION_MARK.finditer(source.code):
        start, end = opening.start(), past_parentheses(source.code, opening.start())
        if end and not source.directive_at(start):
            if re.fullmatch(rb"\w/\*\*/", source.data[max(start - 5, 0) : start]):
                start -= 4
            yield _Mark((Edit(start, opening.end(), b""), Edit(end - 1, end, b"")))


def _freed(tree: SourceTree, unmarked: set[str], still_marked: set[str]) -> Iterator[str]:
    """The files that need the header no longer."""
    needy = {*still_marked, *hosts_of(tree, still_marked)}
    borrowers = {path for path in still_marked if not header_includes(tree.source(path))}
    for path in {*unmarked, *hosts_of(tree, unmarked)} - needy:
        # Marks that were written by hand may get the header through this file.
        may_lend = borrowers and not tree.source(path).is_only_c
        if not (may_lend and any(user in borrowers for user, _ in inclusions(tree, [path]))):
            yield path


def _note_removals(source: Source) -> Iterator[Edit]:
    for include in header_includes(source):
        if (start := source.data.find(KEEP_NOTE, include.start, include.end)) >= 0:
            yield Edit(start, start + len(KEEP_NOTE), b"")


def _header_removals(
    tree: SourceTree, headers: list[str], changes: list[Change]
) -> tuple[list[Change], list[tuple[str, str]]]:
    """Those that can go, and the reason why each of the others stays."""
    files = {tree.root / path: path for path in headers if not (tree.root / path).is_symlink()}
    changed = {tree.root / change.path: change.new or b"" for change in changes}
    users = includers(tree.root, files, changed) if files else {}
    removals, kept = [], []
    for file, path in files.items():
        data = file.read_bytes()
        if file in users:
            kept.append((path, f"{os.path.relpath(users[file], tree.root)} includes it"))
        elif is_unedited_header(data):
            removals.append(Change(path, data, (Edit(0, len(data), b""),)))
        elif is_our_header(data):
            kept.append((path, "it has been edited"))
    return removals, kept
