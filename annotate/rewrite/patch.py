"""Edits to a tree's files, which can be shown as a diff or applied, all or none."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from io import BytesIO
from itertools import groupby
from pathlib import Path
from typing import NamedTuple

from annotate.rewrite.finder import Call, Target
from annotate.rewrite.source import HEADER
from annotate.rewrite.transaction import Replacement, replace_all

_CONTEXT = 3
_NEEDS_ESCAPE = re.compile(rb'[\x00-\x1f"\\\x7f]')


class Edit(NamedTuple):
    """Replace the bytes from `start` to `end` with `text`."""

    start: int
    end: int
    text: bytes = b""


def edited(data: bytes, edits: Iterable[Edit], start: int = 0, end: int | None = None) -> bytes:
    pieces = []
    for edit in sorted(edits, key=lambda edit: edit.start):
        pieces += [data[start : edit.start], edit.text]
        start = edit.end
    return b"".join([*pieces, data[start:end]])


@dataclass(frozen=True, slots=True)
class Change:
    path: str
    old: bytes | None
    """None for a new file."""
    edits: Sequence[Edit]
    """If they leave nothing, the file is removed."""

    @property
    def new(self) -> bytes | None:
        return edited(self.old or b"", self.edits) or None

    def diff(self) -> Iterator[bytes]:
        """It has no `diff --git` line: with one, `git apply` in a subfolder skips the file."""
        yield b"--- %b\n" % (b"/dev/null" if self.old is None else _label("a", self.path))
        yield b"+++ %b\n" % (b"/dev/null" if self.new is None else _label("b", self.path))
        rows = list(_rows(self.old or b"", self.edits))
        changed = (number for number, row in enumerate(rows) if not row.startswith(b" "))
        shown = {near for n in changed for near in range(n - _CONTEXT, n + _CONTEXT + 1)}
        old_line = new_line = 0
        for is_shown, numbers in groupby(range(len(rows)), key=shown.__contains__):
            run = [rows[number] for number in numbers]
            old, new = (sum(not row.startswith(sign) for row in run) for sign in (b"+", b"-"))
            if is_shown:
                old_start, new_start = old_line + (old > 0), new_line + (new > 0)
                yield b"@@ -%d,%d +%d,%d @@\n" % (old_start, old, new_start, new)
                yield from run
            old_line, new_line = old_line + old, new_line + new


def _rows(data: bytes, edits: Iterable[Edit]) -> Iterator[bytes]:
    """Every line with its sign. The edits tell them, where difflib would take quadratic time."""
    blocks: list[tuple[int, int, list[Edit]]] = []
    for edit in sorted(edits, key=lambda edit: edit.start):
        start, end, group = data.rfind(b"\n", 0, edit.start) + 1, edit.end, [edit]
        if start < edit.start or not {data[end - 1 : end], edit.text[-1:]} <= {b"", b"\n"}:
            end = data.find(b"\n", end) + 1 or len(data)
        if blocks and start < blocks[-1][1]:
            start, earlier_end, earlier = blocks.pop()
            end, group = max(end, earlier_end), [*earlier, edit]
        blocks.append((start, end, group))
    done = 0
    for start, end, group in blocks:
        yield from _signed(b" ", data[done:start])
        yield from _signed(b"-", data[start:end])
        yield from _signed(b"+", edited(data, group, start, end))
        done = end
    yield from _signed(b" ", data[done:])


def _signed(sign: bytes, lines: bytes) -> Iterator[bytes]:
    for line in BytesIO(lines):
        yield sign + line + (b"" if line.endswith(b"\n") else b"\n\\ No newline at end of file\n")


def _label(side: str, path: str) -> bytes:
    name = os.fsencode(f"{side}/{path}")
    if _NEEDS_ESCAPE.search(name):
        return b'"%b"' % _NEEDS_ESCAPE.sub(lambda match: b"\\%03o" % match[0][0], name)
    # patch(1) ends a name at the first space unless a tab follows it.
    return name + b"\t" if b" " in name else name


@dataclass(frozen=True, slots=True)
class Patch:
    root: Path
    changes: Sequence[Change]
    """In an order that lets another run finish the job, wherever SIGKILL ends this one."""
    leftovers: Sequence[Path]
    """The spare files of a run that was killed."""
    calls: Sequence[Call] = ()
    """Those that were asked for."""
    unmatched: Sequence[Target] = ()
    kept: Sequence[tuple[str, str]] = ()
    """The place of each mark or header that a revert leaves, and why."""

    @property
    def wrapped(self) -> list[Call]:
        return [call for call in self.calls if not call.marked and not call.refusal]

    @property
    def refused(self) -> list[Call]:
        return [call for call in self.calls if not call.marked and call.refusal]

    def diff(self) -> bytes:
        """The user's lines come first, and the long header last."""
        shown = sorted(self.changes, key=lambda change: Path(change.path).name == HEADER)
        return b"".join(row for change in shown for row in change.diff())

    def apply(self) -> None:
        replace_all([Replacement(self.root / c.path, c.old, c.new) for c in self.changes])
        for file in self.leftovers:
            file.unlink(missing_ok=True)
