"""Finds the calls in one file.

The search is for the name in the text, and the parser then says what each hit is. So a call that
the parser cannot make sense of is refused by line, never overlooked.
"""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate

from annotate.rewrite import surroundings
from annotate.rewrite.hazards import AMBIGUOUS, NOT_PARSED, Hazards
from annotate.rewrite.macros import Macros, Parentheses, is_spelled_like_macro
from annotate.rewrite.source import Choice, Source, Span, any_word
from annotate.rewrite.syntax import FUNCTIONS, Use, simplified, text, uses_at

_ANY_NAME = re.compile(rb"(?<![\w\x80-\xff])[A-Za-z_][\w\x80-\xff]*")
_ARGUMENTS_NEXT = re.compile(rb"\s*(?:<[^;{}]{0,400}>\s*)?\(")
_ARGUMENTS_FOLLOW = re.compile(_ARGUMENTS_NEXT.pattern + rb"|[\s)]*\(|\s*#|\[[^;()]*\]\)?\(")
# As in `(c ? f : g)(x)`, or among a macro's arguments.
_MAY_BE_PICKED = re.compile(rb"\s*[,):\[]")
_MACRO_NAME = re.compile(rb"\s*#\s*define\s+")
_MARK = re.compile(rb"with(out)?_avx\s*\(\s*\)\s*;")
_MANY_NAMES = 20
_MOST_VIEWS = 100
_TOO_MANY_VIEWS = f"the file has calls in over {_MOST_VIEWS} #if branches that exclude each other"
_TOO_INTRICATE = "its arguments, or the macros that it uses, nest hundreds of levels deep"
_IN_MACRO_BODY = "it is in a macro body; put AVXSCHED_CALL() around it there by hand"

_Hit = re.Match[bytes]


@dataclass(frozen=True, slots=True)
class Call:
    path: str
    line: int
    column: int
    """Line and column count from 1, and point at the callee's name."""
    end_line: int
    callee: str
    caller: str | None = None
    marked: bool = False
    in_loop: bool = False
    refusal: str | None = None
    """Why it cannot be wrapped safely."""
    scope: str = ""
    """The `a::b` written before the callee's name."""
    through_c_member: bool = False
    span: Span = (0, 0)
    """The bytes of the call expression."""
    statement: Span | None = None
    """The whole lines of its statement, if it is a plain one, even if the call is refused."""
    gets_lines: bool = False
    """Its marks go on lines of their own, around `statement`."""
    deferred_from: int = 0
    """Where its function or lambda starts. Marks that open before this do not cover the call."""

    @property
    def place(self) -> str:
        return f"{self.path}:{self.line}:{self.column}"

    @property
    def extent(self) -> Span:
        """The bytes that its marks go around."""
        return self.statement if self.statement and self.gets_lines else self.span


@dataclass(frozen=True, slots=True)
class Target:
    """The calls to `callee`, or only the one at `place`."""

    callee: str
    place: str | None = None

    @property
    def name(self) -> str:
        return self.callee.rpartition("::")[2]

    def matches(self, call: Call) -> bool:
        wanted, written = self.callee.split("::")[:-1], call.scope.split("::")
        scopes = zip(reversed(wanted), reversed(written), strict=False)
        is_in_scope = all(one == other for one, other in scopes if one and other)
        return call.callee == self.name and is_in_scope and self.place in (None, call.place)


class Finder:
    def __init__(self, source: Source, macros: Macros, hazards: Hazards | None = None) -> None:
        """With `hazards`, unsafe calls are refused."""
        self._source = source
        self._macros = macros
        self._hazards = hazards
        marks = list(_MARK.finditer(source.code))
        self._mark_offsets = [mark.start() for mark in marks]
        self._mark_depths = [0, *accumulate(-1 if mark[1] else 1 for mark in marks)]

    def calls_to(self, names: Collection[str] | None) -> list[Call]:
        """With None, the calls to anything."""
        wanted = {name.encode() for name in names or ()}
        # A pattern tries its choices one by one, so for many names a set is quicker.
        pattern = any_word(wanted) if 0 < len(wanted) < _MANY_NAMES else _ANY_NAME
        hits = (h for h in re.finditer(pattern, self._source.code) if not wanted or h[0] in wanted)
        calls = self._find(hits, wanted=bool(wanted), limited=True)
        return sorted(calls, key=lambda call: (call.line, call.column))

    def calls_within(self, spans: Iterable[Span]) -> Iterator[Call]:
        """With no limit on size or depth, since a mark that is there must come out again."""
        code = self._source.code
        hits = {hit.start(): hit for span in spans for hit in _ANY_NAME.finditer(code, *span)}
        return self._find((hits[offset] for offset in sorted(hits)), wanted=True, limited=False)

    def _find(self, names: Iterable[_Hit], *, wanted: bool, limited: bool) -> Iterator[Call]:
        """A name that is `wanted` is looked at even where no arguments follow it."""
        source, hits = self._source, {}
        for hit in names:
            has_arguments = _ARGUMENTS_FOLLOW.match(source.code, hit.end())
            if source.is_in_directive(hit.start()):
                # `#define send_data SSL_write` hides calls too.
                yield from self._in_directive(hit) if wanted or has_arguments else ()
            elif has_arguments or (wanted and _MAY_BE_PICKED.match(source.code, hit.end())):
                hits[hit.start()] = hit
        code = simplified(source.code, self._macros) if hits else b""
        shown = (offset for offset in hits if code[offset] == source.code[offset])
        views, unshown = _views(source, shown, _MOST_VIEWS if limited else None)
        for choice, offsets in views:
            parentheses = Parentheses(source.view(source.code, choice))
            for offset, use in self._uses(source.view(code, choice), offsets, limited):
                try:
                    yield from self._judge(hits[offset], use, parentheses)
                except RecursionError:
                    yield self._refused(hits[offset], _TOO_INTRICATE)
        yield from (self._refused(hits[offset], _TOO_MANY_VIEWS) for offset in unshown)

    def _uses(
        self, view: bytes, offsets: list[int], limited: bool
    ) -> Iterator[tuple[int, Use | str]]:
        """In a block, `Widget w(f(x));` declares no function. With braces, the parser agrees."""
        braced, again = bytearray(view), []
        for offset, use in uses_at(self._source, view, offsets, limited=limited):
            if isinstance(use, Use) and self._is_misread_initializer(use):
                start, end = use.ancestors[0].byte_range
                braced[start], braced[end - 1] = b"{}"
                again.append(offset)
            else:
                yield offset, use
        if again:
            yield from uses_at(self._source, bytes(braced), again, limited=limited)

    def _is_misread_initializer(self, use: Use) -> bool:
        if not self._source.is_cpp or use.owner.type != "parameter_declaration":
            return False
        is_local = use.kinds[1:4] == ["function_declarator", "declaration", "compound_statement"]
        if not is_local or use.wrappers[-1] != use.owner.child_by_field_name("type"):
            return False
        variable = text(use.ancestors[1], "declarator")
        return not (variable in self._macros or is_spelled_like_macro(variable))

    def _in_directive(self, hit: _Hit) -> Iterator[Call]:
        directive = self._source.last_directive(hit.start())
        definition = _MACRO_NAME.match(self._source.code, directive.start, directive.end)
        if definition and hit.start() > definition.end():
            body = self._source.code[definition.end() : hit.start()]
            opened = (opening.name for opening in Parentheses(body).open_at(len(body)))
            marked = self._opens_mark(directive.start, hit.start()) or b"AVXSCHED_CALL" in opened
            yield self._refused(hit, _IN_MACRO_BODY, marked=marked)

    def _judge(self, hit: _Hit, use: Use | str, parentheses: Parentheses) -> Iterator[Call]:
        """The call, if the name is or may be one."""
        if isinstance(use, str):
            yield self._refused(hit, use)
        elif hit[0] == b"AVXSCHED_CALL" or surroundings.is_surely_no_call(use):
            return
        elif use.is_call:
            yield self._call(hit, use, parentheses)
        elif _ARGUMENTS_NEXT.match(self._source.code, hit.end()):
            has_error = use.owner.has_error or "ERROR" in use.kinds
            yield self._refused(hit, NOT_PARSED if has_error else AMBIGUOUS, use.caller)
        elif why := self._hazards and self._hazards.of_bare_name(parentheses.open_at(hit.start())):
            yield self._refused(hit, why, use.caller)

    def _call(self, hit: _Hit, use: Use, parentheses: Parentheses) -> Call:
        source, statement, gets_lines = self._source, None, False
        start, end = use.owner.byte_range
        refusal = None if surroundings.is_parsed(use) else NOT_PARSED
        if not refusal:
            statement = surroundings.plain_statement_lines(use, self._macros)
            if hazards := self._hazards:
                gets_lines = bool(statement and hazards.lines_will_do(use, statement))
                reasons = hazards.of_call(use, parentheses.open_at(start), gets_lines=gets_lines)
                refusal = next(reasons, None)
        function_start = (use.enclosing(FUNCTIONS) or use.ancestors[-2:][0]).start_byte
        marked = self._opens_mark(function_start, start) or any(
            name == b"AVXSCHED_CALL" and call.start_byte >= function_start
            for name, call in use.enclosing_calls()
        )
        return Call(
            source.path,
            *source.position(hit.start()),
            end_line=source.position(end - 1)[0],
            callee=hit[0].decode(errors="replace"),
            caller=use.caller,
            marked=marked,
            in_loop=use.in_loop,
            refusal=refusal,
            scope=use.scope.decode(errors="replace"),
            through_c_member=use.is_member and not source.is_cpp,
            span=(start, end),
            statement=statement,
            gets_lines=gets_lines,
            deferred_from=function_start,
        )

    def _opens_mark(self, start: int, end: int) -> bool:
        at_start, at_end = (bisect_left(self._mark_offsets, offset) for offset in (start, end))
        return self._mark_depths[at_end] > self._mark_depths[at_start]

    def _refused(
        self, hit: _Hit, why: str, caller: str | None = None, marked: bool = False
    ) -> Call:
        line, column = self._source.position(hit.start())
        name = hit[0].decode(errors="replace")
        return Call(self._source.path, line, column, line, name, caller, marked, refusal=why)


def _views(
    source: Source, offsets: Iterable[int], most: int | None
) -> tuple[list[tuple[Choice, list[int]]], list[int]]:
    """Few choices of branches, each with the offsets that it shows, and the offsets left over."""
    views: list[tuple[Choice, list[int]]] = []
    unshown = []
    for offset in offsets:
        needed = {branch.branches[0]: branch for branch in source.last_directive(offset).inside}
        for choice, shown in views:
            if all(choice.get(group, branch) is branch for group, branch in needed.items()):
                choice.update(needed)
                shown.append(offset)
                break
        else:
            if len(views) == most:
                unshown.append(offset)
            else:
                views.append((needed, [offset]))
    return views, unshown
