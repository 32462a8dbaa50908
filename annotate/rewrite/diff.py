"""Unified diffs, written straight from the edits: difflib is quadratic on large files."""

import os
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from io import BytesIO
from itertools import accumulate

_CONTEXT = 3
_NEEDS_ESCAPE = re.compile(rb'[\x00-\x1f"\\\x7f]')


@dataclass(frozen=True, slots=True)
class Edit:
    """Replace the bytes from `start` to `end` with `text`."""

    start: int
    end: int
    text: bytes


@dataclass(frozen=True, slots=True)
class _Block:
    """The old lines from `first` to `last` become `lines`."""

    first: int
    last: int
    lines: list[bytes]


def edited(data: bytes, edits: Iterable[Edit], start: int = 0, end: int | None = None) -> bytes:
    pieces = []
    for edit in edits:
        pieces += [data[start : edit.start], edit.text]
        start = edit.end
    return b"".join([*pieces, data[start:end]])


def unified_diff(path: str, old: bytes | None, edits: Sequence[Edit]) -> bytes:
    """One file's part of a patch.

    It has no `diff --git` line: with one, `git apply` in a subfolder skips the file in silence.
    """
    lines = BytesIO(old or b"").readlines()
    blocks = list(_blocks(old or b"", lines, edits))
    removed = len(lines) + sum(len(b.lines) - (b.last - b.first) for b in blocks) == 0
    output = [
        b"--- %b\n" % (b"/dev/null" if old is None else _label("a", path)),
        b"+++ %b\n" % (b"/dev/null" if removed else _label("b", path)),
    ]
    shift = 0
    for hunk in _hunks(blocks):
        first, last = max(hunk[0].first - _CONTEXT, 0), min(hunk[-1].last + _CONTEXT, len(lines))
        growth = sum(len(block.lines) - (block.last - block.first) for block in hunk)
        ranges = _range(first, last - first), _range(first + shift, last - first + growth)
        output.append(b"@@ -%b +%b @@\n" % ranges)
        for block in hunk:
            output += _prefixed(b" ", lines[first : block.first])
            output += _prefixed(b"-", lines[block.first : block.last])
            output += _prefixed(b"+", block.lines)
            first = block.last
        output += _prefixed(b" ", lines[first:last])
        shift += growth
    return b"".join(output)


def _blocks(data: bytes, lines: list[bytes], edits: Sequence[Edit]) -> Iterator[_Block]:
    starts = [0, *accumulate(map(len, lines))]
    groups: list[tuple[int, int, list[Edit]]] = []
    for edit in edits:
        first, last = (bisect_right(starts, offset) - 1 for offset in (edit.start, edit.end))
        whole_lines = (starts[first], starts[last]) == (edit.start, edit.end)
        if not (whole_lines and edit.text[-1:] in (b"", b"\n")):
            first, last = min(first, len(lines) - 1), min(last + 1, len(lines))
        if groups and first < groups[-1][1]:
            groups[-1][2].append(edit)
            groups[-1] = (groups[-1][0], max(last, groups[-1][1]), groups[-1][2])
        else:
            groups.append((first, last, [edit]))
    for first, last, group in groups:
        text = edited(data, group, starts[first], starts[last])
        yield _Block(first, last, BytesIO(text).readlines())


def _hunks(blocks: list[_Block]) -> list[list[_Block]]:
    hunks: list[list[_Block]] = []
    for block in blocks:
        if hunks and block.first - hunks[-1][-1].last <= 2 * _CONTEXT:
            hunks[-1].append(block)
        else:
            hunks.append([block])
    return hunks


def _prefixed(sign: bytes, lines: list[bytes]) -> list[bytes]:
    unended = b"\n\\ No newline at end of file\n"
    return [sign + line + (b"" if line.endswith(b"\n") else unended) for line in lines]


def _range(first: int, count: int) -> bytes:
    return b"%d,%d" % (first + 1 if count else first, count)


def _label(side: str, path: str) -> bytes:
    name = os.fsencode(f"{side}/{path}")
    if _NEEDS_ESCAPE.search(name):
        return b'"%b"' % _NEEDS_ESCAPE.sub(lambda match: b"\\%03o" % match[0][0], name)
    # patch(1) ends a name at the first space unless a tab follows it.
    return name + b"\t" if b" " in name else name
