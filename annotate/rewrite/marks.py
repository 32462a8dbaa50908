"""Plans the patch that puts marks around the wanted calls, and the one that takes them out."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby

from annotate.rewrite import header
from annotate.rewrite.finder import Call, Finder, Target
from annotate.rewrite.header import KEEP_NOTE, hosts_of, inclusions, written_includes
from annotate.rewrite.patch import Change, Edit, Patch, edited
from annotate.rewrite.source import ANY_MARK, Source, is_one_call, past_parentheses
from annotate.rewrite.tree import SourceTree

_INDENTATION = re.compile(rb"[ \t]*")
_EXPRESSION_MARK = re.compile(rb"\bAVXSCHED_CALL\(")
_STATEMENT_MARKS = re.compile(
    rb"^(?P<opening>(?P<indentation>[ \t]*)with_avx\(\);\r?\n)"
    rb"(?P<statement>(?P=indentation)(?![ \t])(?:(?!with(?:out)?_avx\(\);).)*?)"
    rb"^(?P<closing>(?P=indentation)without_avx\(\);\r?\n)",
    re.MULTILINE | re.DOTALL,
)

_Mark = tuple[Edit, Edit]
"""The edits that remove its opening and its closing."""


def plan_marks(
    tree: SourceTree, targets: Iterable[Target], dropped: Mapping[Call, str] | None = None
) -> Patch:
    """`dropped` gives further calls to refuse, each with the reason."""
    calls, unmatched = _match(tree, list(targets))
    calls = [replace(c, refusal=dropped[c]) if dropped and c in dropped else c for c in calls]
    wrapped = (call for call in calls if not call.marked and not call.refusal)
    edits = defaultdict[str, list[Edit]](list)
    for path, in_file in groupby(wrapped, key=lambda call: call.path):
        edits[path] += _mark_edits(tree.source(path), in_file)
    changes = list(header.header_upgrades(tree)) if edits else []
    first_uses = {path: in_file[0].start for path, in_file in edits.items()}
    # A run that was killed may have marked a file, but not reached its host.
    half_done = (call.path for call in calls if call.marked and tree.leftovers)
    for path, offset in hosts_of(tree, {*edits, *half_done}).items():
        first_uses[path] = min(offset, first_uses.get(path, offset))
    # The header comes first and the hosts last, as `plan_revert` finds hosts by the marks.
    order = sorted(first_uses, key=lambda path: (path not in edits, path))
    changes += header.include_header(tree, first_uses, edits)
    for path, note in _notes_on_own_includes(tree, order):
        edits[path].append(note)
    changes += [Change(path, tree.contents[path], edits[path]) for path in order if edits[path]]
    return Patch(tree.root, changes, tree.leftovers, calls, unmatched)


def _match(tree: SourceTree, targets: list[Target]) -> tuple[list[Call], list[Target]]:
    candidates = list(tree.calls_to({target.name for target in targets}))
    by_name, refusals, unmatched = defaultdict(list), dict[Call, str | None](), []
    for call in candidates:
        by_name[call.callee].append(call)
    for target in targets:
        if not (matches := list(filter(target.matches, by_name[target.name]))):
            unmatched.append(target)
        # In C, `ops->read()` is no call to read(), unless the name can mean nothing else.
        names_function = any(call.span[1] and not call.through_c_member for call in matches)
        for call in matches:
            if call.through_c_member and names_function:
                refusals.setdefault(call, "it calls a struct member that has the function's name")
            else:
                refusals[call] = None
    chosen = (call for call in candidates if call in refusals)
    return [replace(c, refusal=c.refusal or refusals[c]) for c in chosen], unmatched


def _mark_edits(source: Source, calls: Iterable[Call]) -> Iterator[Edit]:
    open_marks: list[tuple[int, int]] = []
    for call in sorted(calls, key=lambda call: (call.extent[0], -call.extent[1])):
        start, end = call.extent
        open_marks = [mark for mark in open_marks if mark[1] > start]
        # Arguments run inside the mark already. A lambda among them may run later.
        if any(mark_start >= call.deferred_from for mark_start, _ in open_marks):
            continue
        open_marks.append((start, end))
        if call.gets_lines:
            indentation = b"".join(_INDENTATION.findall(source.data, start, end)[:1])
            newline = source.newline_at(end - 1)
            yield Edit(start, start, indentation + b"with_avx();" + newline)
            yield Edit(end, end, indentation + b"without_avx();" + newline)
        else:
            # As in `return::f()`. A comment, unlike a space, lets --revert take the gap out again.
            gap = b"/**/" if source.code[start - 1 : start].isalnum() else b""
            yield Edit(start, start, gap + b"AVXSCHED_CALL(")
            yield Edit(end, end, b")")


def _notes_on_own_includes(tree: SourceTree, paths: list[str]) -> list[tuple[str, Edit]]:
    """An #include that no mark needs yet is the user's, but --revert could not tell so later."""
    ends = [(path, line.end()) for path in paths for line, _ in written_includes(tree, path)]
    marked = _marked_paths(tree) if ends else []
    needy = {*marked, *hosts_of(tree, marked)}
    return [(path, Edit(end, end, KEEP_NOTE)) for path, end in ends if path not in needy]


def _marked_paths(tree: SourceTree) -> list[str]:
    likely = tree.paths_with("AVXSCHED_CALL", "_avx")
    return [path for path in likely if ANY_MARK.search(tree.source(path).code)]


def plan_revert(
    tree: SourceTree, targets: Collection[Target] | None = None, skipped: Collection[str] = ()
) -> Patch:
    """Remove the marks that `plan_marks` could have written, then whatever only they needed.

    With `targets`, only those around their calls.
    """
    edits: dict[str, list[Edit]] = defaultdict(list)
    kept: list[tuple[str, str]] = []
    still_marked, matched = set(), set()
    for path in _marked_paths(tree):
        source = tree.source(path)
        marks = {} if tree.obstacle(path) else _our_marks(tree, source)
        for mark, calls in marks.items():
            naming = {target for target in targets or () if any(map(target.matches, calls))}
            matched |= naming
            if (naming or targets is None) and not any(call.callee in skipped for call in calls):
                edits[path] += mark
            else:
                still_marked.add(path)
        for other in ANY_MARK.finditer(blanked(source.code, marks)):
            number, _ = source.position(other.start())
            kept.append((f"{path}:{number}", "this mark was written or changed by hand"))
            still_marked.add(path)
    unmarked, released = set(edits), set[str]()
    for path in _freed(tree, unmarked, still_marked):
        source = tree.source(path)
        for end in (line.end() for line in source.header_includes()):
            if source.data.startswith(KEEP_NOTE, end):
                edits[path].append(Edit(end, end + len(KEEP_NOTE)))
        for line, included in written_includes(tree, path):
            edits[path].append(Edit(line.start(), source.line_end(line.end())))
            released.update(header.header_copies(tree, path, included))
    # Hosts are found by the marks that they include, so they go before those.
    order = sorted(edits, key=lambda path: (path in unmarked, path))
    changes = [Change(path, tree.contents[path], edits[path]) for path in order]
    # A run that was killed may have left a header with nothing to show whose it is.
    headers = [path for path in tree.headers if path in released or tree.leftovers]
    removals, kept_headers = header.header_removals(tree, headers, changes)
    unmatched = [target for target in targets or () if target not in matched]
    return Patch(tree.root, changes + removals, tree.leftovers, (), unmatched, kept + kept_headers)


def _our_marks(tree: SourceTree, source: Source) -> dict[_Mark, list[Call]]:
    """The marks that stand just where the file without them would get some, with their calls."""
    lines, macros = list(_statement_marks(source)), list(expression_marks(source))
    bare = Source(source.path, blanked(source.data, [*lines, *macros]))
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


def blanked(data: bytes, marks: Iterable[_Mark]) -> bytes:
    """No byte moves, and no line."""
    spans = ((edit.start, edit.end) for mark in marks for edit in mark)
    return edited(data, (Edit(a, b, re.sub(rb".", b" ", data[a:b])) for a, b in spans))


def _statement_marks(source: Source) -> Iterator[_Mark]:
    for marks in _STATEMENT_MARKS.finditer(source.code):
        if all(source.data[slice(*marks.span(n))] == marks[n] for n in ("opening", "closing")):
            yield Edit(*marks.span("opening")), Edit(*marks.span("closing"))


def expression_marks(source: Source) -> Iterator[_Mark]:
    for opening in _EXPRESSION_MARK.finditer(source.code):
        start, end = opening.start(), past_parentheses(source.code, opening.start())
        if end and not source.is_in_directive(start):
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
