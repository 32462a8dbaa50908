"""Plans the patch that puts marks around the wanted calls."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from itertools import groupby

from annotate.rewrite import include
from annotate.rewrite.call import Call, Target
from annotate.rewrite.includers import hosts_of
from annotate.rewrite.patch import Change, Edit, Patch
from annotate.rewrite.source import ANY_MARK, Source
from annotate.rewrite.tree import SourceTree

_INDENTATION = re.compile(rb"[ \t]*")


def plan_marks(
    tree: SourceTree, targets: Iterable[Target], dropped: Mapping[Call, str] | None = None
) -> Patch:
    """`dropped` gives further calls to refuse, each with the reason."""
    calls, unmatched = _match(tree, list(targets))
    calls = [replace(c, refusal=dropped[c]) if dropped and c in dropped else c for c in calls]
    wrapped = [call for call in calls if not call.marked and not call.refusal]
    edits = {
        path: list(_mark_edits(tree.source(path), in_file))
        for path, in_file in groupby(wrapped, key=lambda call: call.path)
    }
    changes = _with_header(tree, edits, {call.path for call in calls if call.marked})
    return Patch(tree.root, tuple(changes), tree.leftovers, calls, tuple(unmatched))


def _match(tree: SourceTree, targets: list[Target]) -> tuple[list[Call], list[Target]]:
    candidates = tree.calls_to({target.name for target in targets})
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


def _with_header(
    tree: SourceTree, edits: dict[str, list[Edit]], marked: set[str]
) -> Iterator[Change]:
    """The header comes first and the hosts last, as `plan_revert` finds hosts by the marks."""
    first_uses = {path: in_file[0].start for path, in_file in edits.items()}
    # A run that was killed may have marked a file, but not reached its host.
    for path, offset in hosts_of(tree, {*edits, *(marked if tree.leftovers else ())}).items():
        first_uses[path] = min(offset, first_uses.get(path, offset))
    order = sorted(first_uses, key=lambda path: (path not in edits, path))
    lacking = [
        path for path, use in first_uses.items() if not include.has_include(tree.source(path), use)
    ]
    if len(lacking) < len(first_uses):
        include.check_included_header(tree)
    yield from include.header_upgrades(tree) if edits else ()
    if lacking:
        header, copies = include.header_changes(tree, lacking)
        yield from copies
        for path in lacking:
            edits.setdefault(path, []).insert(0, include.include_edit(tree.source(path), header))
    for path, note in _notes_on_own_includes(tree, order):
        edits.setdefault(path, []).append(note)
    for path in filter(edits.__contains__, order):
        yield Change(path, tree.contents[path], edits[path])


def _notes_on_own_includes(tree: SourceTree, paths: list[str]) -> Iterator[tuple[str, Edit]]:
    """An #include that no mark needs yet is the user's, but --revert could not tell so later."""
    lines = [(path, line) for path in paths for line, _ in include.written_includes(tree, path)]
    if lines:
        likely = tree.paths_with("AVXSCHED_CALL", "_avx")
        marked = {path for path in likely if ANY_MARK.search(tree.source(path).code)}
        needy = {*marked, *hosts_of(tree, marked)}
        for path, line in lines:
            if path not in needy:
                yield path, Edit(line.end(), line.end(), include.KEEP_NOTE)
