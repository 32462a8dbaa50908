"""The function definitions of a file, found by their braces."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property

from annotate.rewrite.source import BRACE, DIRECTIVE_LINE, outline

CALLED = re.compile(rb"\b(\w+)\s*(?:<[\w\s:,*]*>\s*)?\(")
LOOP = re.compile(rb"\bfor\s*\(|\bwhile\s*\((?!\s*0\s*\))")
BRANCH = re.compile(rb"\b(?:if|switch)\b|" + LOOP.pattern)
NOINLINE = re.compile(rb"noinline|noipa|target_clones")

# The outline of a function's head: its name and parameters, and then no initializer.
_HEAD = re.compile(rb"\b(?!__attr|_Pragma|alignas|decltype)(operator\W+|\w+\s*)\$[^=]*$")
_CLASS = re.compile(rb"\b(?:class|struct|union|enum|namespace)\b[^$]*(?:\$\s*\w[^$]*)?$")


@dataclass(frozen=True, slots=True, eq=False)
class Body:
    name: bytes
    head: bytes
    code: bytes
    """With its braces."""
    start: int
    neighbors: Mapping[bytes, list["Body"]] = field(default_factory=dict)
    """The functions of its file, by name."""

    @property
    def end(self) -> int:
        return self.start + len(self.code)

    @property
    def is_local(self) -> bool:
        """Whether each caller is compiled with it in sight."""
        return bool(re.search(rb"static|inline|template", self.head, re.IGNORECASE))


class Bodies:
    def __init__(self, code: bytes) -> None:
        code = DIRECTIVE_LINE.sub(lambda line: b" " * len(line[0]), code)
        opened, ends = [], {}
        for brace in BRACE.finditer(code):
            if brace[0] == b"{":
                opened.append(brace.start())
            elif opened:
                ends[opened.pop()] = brace.end()
        # Two branches of an #if may each open a brace that is closed once.
        ends |= {start: code.find(b"\n}", start) + 2 for start in opened}
        self.all: list[Body] = []
        self.by_name: dict[bytes, list[Body]] = {}
        done = 0
        for start in sorted(ends):
            if start < done:
                continue
            head = code[max(done, *(code.rfind(c, done, start) + 1 for c in b";}")) : start]
            shape, done = outline(head), start + 1
            if (found := _HEAD.search(shape)) and not _CLASS.search(shape):
                done = max(ends[start], done)
                body = Body(found[1].strip(), head, code[start:done], start, self.by_name)
                self.all.append(body)
                self.by_name.setdefault(body.name, []).append(body)

    @cached_property
    def calls(self) -> dict[bytes, list[tuple[Body, int]]]:
        """For each name that is called: the caller, and the name's offset in the caller's code."""
        calls = defaultdict(list)
        for body in self.all:
            for found in CALLED.finditer(body.code):
                calls[found[1]].append((body, found.start()))
        return calls

    def around(self, offset: int) -> Body | None:
        count = bisect_right(self.all, offset, key=lambda body: body.start)
        return self.all[count - 1] if count and offset < self.all[count - 1].end else None
