"""The `#if` structure of a file.

Branches need not hold whole statements or balanced braces, so a parser that sees all of them at
once goes wrong. Each call is parsed in a view of the file that has one branch of every `#if`.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from annotate.rewrite.source import Directive, Source

_OPENING = (b"if", b"ifdef", b"ifndef")
_CONTINUING = (b"elif", b"elifdef", b"elifndef", b"else")
_SIMPLE_TEST = re.compile(rb"(!?)\s*(?:defined\b)?[\s(]*(\w+)[\s)]*")


@dataclass(eq=False)
class Group:
    """One `#if` ... `#endif`."""

    parent: "IfBranch | None"
    branches: list["IfBranch"] = field(default_factory=list)


@dataclass(frozen=True, eq=False)
class IfBranch:
    group: Group
    opening: Directive

    @property
    def test(self) -> tuple[bytes, bool]:
        """The condition, and the truth value that selects this branch."""
        if self.opening.keyword == b"else":
            return b"1", True
        wanted = not self.opening.keyword.endswith(b"ndef")
        if simple := _SIMPLE_TEST.fullmatch(self.opening.argument):
            return simple[2], wanted != bool(simple[1])
        return self.opening.argument, wanted


Choice = dict[Group, IfBranch]


class Conditionals:
    def __init__(self, source: Source) -> None:
        self._source = source
        # Entry n is the innermost branch that holds the text after n directives.
        self._inside: list[IfBranch | None] = [None]
        for directive in source.directives:
            current = self._inside[-1]
            if directive.keyword in _OPENING or (current and directive.keyword in _CONTINUING):
                continues = directive.keyword in _CONTINUING
                group = current.group if current and continues else Group(current)
                current = IfBranch(group, directive)
                group.branches.append(current)
            elif current and directive.keyword == b"endif":
                current = current.group.parent
            self._inside.append(current)

    def branch_at(self, offset: int) -> IfBranch | None:
        return self._inside[self._source.directives_before(offset)]

    def views(
        self, offsets: Iterable[int], most: int | None
    ) -> Iterator[tuple[Choice | None, list[int]]]:
        """Yield few choices of branches, each with the offsets that it shows.

        The offsets that `most` choices do not show come last, with None.
        """
        unshown = []
        plans: list[tuple[Choice, list[int]]] = []
        for offset in offsets:
            needed = {branch.group: branch for branch in _outward(self.branch_at(offset))}
            for choice, shown in plans:
                if all(choice.get(group, branch) is branch for group, branch in needed.items()):
                    choice.update(needed)
                    shown.append(offset)
                    break
            else:
                if len(plans) == most:
                    unshown.append(offset)
                else:
                    plans.append((needed, [offset]))
        yield from plans
        yield None, unshown

    def view(self, code: bytes, choice: Choice) -> bytes:
        """A copy of `code` without directives, and without the branches that are not taken."""
        # Equal conditions get equal answers, so a brace opened under one is closed under its twin.
        truth = {b"0": False, b"1": True, b"__cplusplus": self._source.is_cpp}
        for chosen in choice.values():
            for branch in chosen.group.branches[: chosen.group.branches.index(chosen) + 1]:
                condition, wanted = branch.test
                truth.setdefault(condition, wanted == (branch is chosen))

        def holds(branch: IfBranch) -> bool:
            condition, wanted = branch.test
            return truth.setdefault(condition, wanted) == wanted

        shown: set[IfBranch | None] = {None}
        view = bytearray(b" " * len(code))
        directives = self._source.directives
        starts = [0, *(directive.end for directive in directives)]
        ends = [*(directive.start for directive in directives), len(code)]
        for inside, start, end in zip(self._inside, starts, ends, strict=True):
            if inside and inside is inside.group.branches[0] and inside.group.parent in shown:
                group = inside.group
                shown.add(choice.get(group) or next(filter(holds, group.branches), None))
            if inside in shown:
                view[start:end] = code[start:end]
        return bytes(view)

    def bytes_before(self, offset: int) -> set[bytes]:
        """The last two bytes of code before `offset`, under every setting of the conditions.

        `#` stands for a directive that may govern or supply code, such as `#pragma`.
        """
        source, found = self._source, set()
        pending, seen = [offset], set()
        while pending:
            if (end := pending.pop()) in seen:
                continue
            seen.add(end)
            count = source.directives_before(end - 1)
            floor = source.directives[count - 1].end if count else 0
            while end > floor and source.code[end - 1 : end].isspace():
                end -= 1
            if end > floor or not count:
                found.add(source.code[max(end - 2, 0) : end])
                continue
            directive = source.directives[count - 1]
            before, after = self._inside[count - 1], self._inside[count]
            if after and directive.keyword in _OPENING + _CONTINUING:
                pending.append(after.group.branches[0].opening.start)
            elif before and directive.keyword == b"endif":
                # Going back from the first branch's opening covers the case where none is taken.
                branch_ends = [branch.opening.start for branch in before.group.branches]
                has_else = before.opening.keyword == b"else"
                pending += [*branch_ends[has_else:], directive.start]
            elif directive.keyword in (b"define", b"undef"):
                pending.append(directive.start)
            else:
                found.add(b"#")
        return found


def _outward(branch: IfBranch | None) -> Iterator[IfBranch]:
    while branch:
        yield branch
        branch = branch.group.parent
