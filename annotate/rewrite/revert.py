"""Plans the patch that takes marks out again."""

import os
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from annotate.rewrite import include
from annotate.rewrite.call import Call, Target
from annotate.rewrite.finder import Finder
from annotate.rewrite.includers import header_users, hosts_of, inclusions
from annotate.rewrite.patch import Change, Edit, Patch, edited
from annotate.rewrite.source import ANY_MARK, Source, is_one_call, past_parentheses
from annotate.rewrite.tree import SourceTree

_EXPRESSION_MARK = re.compile(rb"\bAVXSCHED_CALL\(")
_STATEMENT_MARKS = re.compile(
    rb"^(?P<opening>(?P<indentation>[ \t]*)with_avx\(\);\r?\n)"
    rb"(?P<statement>(?P=indentation)(?![ \t])(?:(?!with(?:out)?_avx\(\);).)*?)"
    rb"^(?P<closing>(?P=indentation)without_avx\(\);\r?\n)",
    re.MULTILINE | re.DOTALL,
)

_Mark = tuple[Edit, Edit]
"""The edits that remove its opening and its closing."""


def plan_revert(
    tree: SourceTree, targets: Collection[Target] | None = None, skipped: Collection[str] = ()
) -> Patch:
    """Remove the marks that `plan_marks` could have written, then whatever only they needed.

    With `targets`, only those around their calls.
    """
    edits: dict[str, list[Edit]] = defaultdict(list)
    kept: list[tuple[str, str]] = []
    still_marked, matched = set(), set()
    for path in tree.paths_with("AVXSCHED_CALL", "_avx"):
        source = tree.source(path)
        marks = {} if tree.obstacle(path) else _our_marks(tree, source)
        for mark, calls in marks.items():
            naming = {target for target in targets or () if any(map(target.matches, calls))}
            matched |= naming
            if (naming or targets is None) and not any(call.callee in skipped for call in calls):
                edits[path] += mark
            else:
                still_marked.add(path)
        for other in ANY_MARK.finditer(_without(source.code, marks)):
            number, _ = source.position(other.start())
            kept.append((f"{path}:{number}", "this mark was written or changed by hand"))
            still_marked.add(path)
    unmarked, released = set(edits), set()
    for path in _freed(tree, unmarked, still_marked):
        edits[path] += _note_removals(tree.source(path))
        for line, header in include.written_includes(tree, path):
            edits[path].append(Edit(line.start(), tree.source(path).line_end(line.end())))
            released |= set(include.header_copies(tree, path, header))
    # Hosts are found by the marks that they include, so they go before those.
    changes = [
        Change(path, tree.contents[path], edits[path])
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
        kept=(*kept, *kept_headers),
    )


def _our_marks(tree: SourceTree, source: Source) -> dict[_Mark, list[Call]]:
    """The marks that stand just where the file without them would get some, with their calls."""
    lines, macros = list(_statement_marks(source)), list(_expression_marks(source))
    bare = Source(source.path, _without(source.data, [*lines, *macros]))
    by_statement, by_span = defaultdict(list), defaultdict(list)
    inside = {mark: (mark[0].end, mark[1].start) for mark in (*lines, *macros)}
    for call in Finder(bare, tree.macros).calls_within(inside.values()):
        by_statement[call.statement].append(call)
        by_span[call.span].append(call)
    marks = {mark: by_statement[inside[mark]] for mark in lines}
    for mark in macros:
        start, end = inside[mark]
        code = bare.code[start:end]
        # Around anything else, the macro's parentheses may matter.
        if is_one_call(code):
            marks[mark] = by_span[end - len(code.lstrip()), start + len(code.rstrip())]
    return {mark: calls for mark, calls in marks.items() if calls}


def _without(data: bytes, marks: Iterable[_Mark]) -> bytes:
    """No byte moves, and no line."""
    spans = ((edit.start, edit.end) for mark in marks for edit in mark)
    return edited(data, (Edit(a, b, re.sub(rb".", b" ", data[a:b])) for a, b in spans))


def _statement_marks(source: Source) -> Iterator[_Mark]:
    for marks in _STATEMENT_MARKS.finditer(source.code):
        if all(source.data[slice(*marks.span(n))] == marks[n] for n in ("opening", "closing")):
            yield Edit(*marks.span("opening")), Edit(*marks.span("closing"))


def _expression_marks(source: Source) -> Iterator[_Mark]:
    for opening in _EXPRESSION_MARK.finditer(source.code):
        start, end = opening.start(), past_parentheses(source.code, opening.start())
        if end and not source.directive_at(start):
            if re.fullmatch(rb"\w/\*\*/", source.data[max(start - 5, 0) : start]):
                start -= 4
            yield Edit(start, opening.end()), Edit(end - 1, end)


def _freed(tree: SourceTree, unmarked: set[str], still_marked: set[str]) -> Iterator[str]:
    """The files that need the header no longer."""
    needy = {*still_marked, *hosts_of(tree, still_marked)}
    borrowers = {path for path in still_marked if not tree.source(path).header_includes()}
    for path in {*unmarked, *hosts_of(tree, unmarked)} - needy:
        # Marks that were written by hand may get the header through this file.
        may_lend = borrowers and not tree.source(path).is_only_c
        if not (may_lend and any(user in borrowers for user, _ in inclusions(tree, [path]))):
            yield path


def _note_removals(source: Source) -> Iterator[Edit]:
    for line in source.header_includes():
        if source.data.startswith(include.KEEP_NOTE, line.end()):
            yield Edit(line.end(), line.end() + len(include.KEEP_NOTE))


def _header_removals(
    tree: SourceTree, headers: list[str], changes: list[Change]
) -> tuple[list[Change], list[tuple[str, str]]]:
    """Those that can go, and the reason why each of the others stays."""
    files = {tree.root / path: path for path in headers if not (tree.root / path).is_symlink()}
    changed = {tree.root / change.path: change.new or b"" for change in changes}
    users = header_users(tree.root, files, changed) if files else {}
    removals, kept = [], []
    for file, path in files.items():
        data = file.read_bytes()
        if file in users:
            kept.append((path, f"{os.path.relpath(users[file], tree.root)} includes it"))
        elif include.is_unedited_header(data):
            removals.append(Change(path, data, [Edit(0, len(data))]))
        elif include.is_our_header(data):
            kept.append((path, "it has been edited"))
    return removals, kept
