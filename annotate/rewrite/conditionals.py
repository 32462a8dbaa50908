"""The `#if` structure of a file.

Branches need not hold whole statements or balanced braces, so a parser that sees all of them at
once goes wrong. Each call is parsed in a view of the file that has one branch of every `#if`.
"""

import re
from collections.abc import Iterable, Iterator

from annotate.rewrite.source import DIRECTIVE_LINE, Directive, Source, word_at

_OPENING = (b"if", b"ifdef", b"ifndef")
_CONTINUING = (b"elif", b"elifdef", b"elifndef", b"else")
_SIMPLE_TEST = re.compile(rb"(!?)\s*(?:defined\b)?[\s(]*(\w+)[\s)]*")


# A directive stands for the branch that it opens, and the first branch for the whole #if.
Choice = dict[Directive, Directive]


class Conditionals:
    def __init__(self, source: Source) -> None:
        self._source = source
        # Entry n has the branches around the text after n directives, outermost first.
        self._inside: list[tuple[Directive, ...]] = [()]
        self._branches: dict[Directive, list[Directive]] = {}
        """For each branch, all those of its #if."""
        for directive in source.directives:
            inside, branches = self._inside[-1], []
            if inside and directive.keyword in (*_CONTINUING, b"endif"):
                inside, branches = inside[:-1], self._branches[inside[-1]]
            if directive.keyword in _OPENING or (branches and directive.keyword in _CONTINUING):
                branches.append(directive)
                inside, self._branches[directive] = (*inside, directive), branches
            self._inside.append(inside)

    def branches_at(self, offset: int) -> tuple[Directive, ...]:
        return self._inside[self._source.directives_before(offset)]

    def is_unconditional(self, offset: int) -> bool:
        """Whether no #if is around it, but for an include guard that holds all the file's code."""
        around, source = self.branches_at(offset), self._source
        if len(around) != 1 or source.is_only_c or len(self._branches[around[0]]) > 1:
            return not around
        directives = [d for d in source.directives if d.keyword != b"pragma"]
        return (
            len(directives) > 2
            and directives[0] is around[0]
            and directives[1].keyword == b"define"
            and _test(around[0]) == (word_at(directives[1].argument, 0), False)
            and self.branches_at(directives[-1].start - 1) == around
            and not DIRECTIVE_LINE.sub(b"", source.code[: directives[1].start]).strip()
            and not source.code[directives[-1].end :].strip()
        )

    def views(
        self, offsets: Iterable[int], most: int | None
    ) -> Iterator[tuple[Choice | None, list[int]]]:
        """Yield few choices of branches, each with the offsets that it shows.

        The offsets that `most` choices do not show come last, with None.
        """
        unshown = []
        plans: list[tuple[Choice, list[int]]] = []
        for offset in offsets:
            needed = {self._branches[branch][0]: branch for branch in self.branches_at(offset)}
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
            for branch in self._branches[chosen][: self._branches[chosen].index(chosen) + 1]:
                condition, wanted = _test(branch)
                truth.setdefault(condition, wanted == (branch is chosen))

        def holds(branch: Directive) -> bool:
            condition, wanted = _test(branch)
            return truth.setdefault(condition, wanted) == wanted

        taken: set[Directive | None] = set()
        view = bytearray(b" " * len(code))
        directives = self._source.directives
        starts = [0, *(directive.end for directive in directives)]
        ends = [*(directive.start for directive in directives), len(code)]
        for inside, start, end in zip(self._inside, starts, ends, strict=True):
            branches = self._branches[inside[-1]] if inside else []
            if inside and inside[-1] is branches[0] and taken.issuperset(inside[:-1]):
                taken.add(choice.get(branches[0]) or next(filter(holds, branches), None))
            if taken.issuperset(inside):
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
                pending.append(self._branches[after[-1]][0].start)
            elif before and directive.keyword == b"endif":
                # Going back from the first branch's opening covers the case where none is taken.
                branch_ends = [branch.start for branch in self._branches[before[-1]]]
                has_else = before[-1].keyword == b"else"
                pending += [*branch_ends[has_else:], directive.start]
            elif directive.keyword in (b"define", b"undef"):
                pending.append(directive.start)
            else:
                found.add(b"#")
        return found


def _test(branch: Directive) -> tuple[bytes, bool]:
    """The condition, and the truth value that selects this branch."""
    if branch.keyword == b"else":
        return b"1", True
    wanted = not branch.keyword.endswith(b"ndef")
    if simple := _SIMPLE_TEST.fullmatch(branch.argument):
        return simple[2], wanted != bool(simple[1])
    return branch.argument, wanted
