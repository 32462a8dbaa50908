"""Finds the calls in one file.

The search is for the name in the text, and the parser then says what each hit is. So a call that
the parser cannot make sense of is refused by line, never overlooked.
"""

import re
from bisect import bisect_left
from collections.abc import Collection, Iterable, Iterator
from itertools import accumulate

from annotate.rewrite import hazards
from annotate.rewrite.call import Call, Span
from annotate.rewrite.conditionals import Conditionals
from annotate.rewrite.macro_arguments import Parentheses
from annotate.rewrite.macros import Macros, is_spelled_like_macro
from annotate.rewrite.simplify import simplified
from annotate.rewrite.source import Directive, Source, any_word
from annotate.rewrite.statements import plain_statement_lines
from annotate.rewrite.syntax import FUNCTIONS, Use, Uses, text, uses_at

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


class Finder:
    def __init__(
        self, source: Source, macros: Macros, checks: hazards.Hazards | None = None
    ) -> None:
        """With `checks`, unsafe calls are refused."""
        self._source = source
        self._macros = macros
        self._conditionals = Conditionals(source)
        self._hazards = checks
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
        """No limit holds here: a mark that an earlier release wrote must come out again."""
        code = self._source.code
        hits = {hit.start(): hit for span in spans for hit in _ANY_NAME.finditer(code, *span)}
        return self._find((hits[offset] for offset in sorted(hits)), wanted=True, limited=False)

    def _find(self, names: Iterable[_Hit], *, wanted: bool, limited: bool) -> Iterator[Call]:
        """A name that is `wanted` is looked at even where no arguments follow it."""
        source, conditionals, hits = self._source, self._conditionals, {}
        for hit in names:
            has_arguments = _ARGUMENTS_FOLLOW.match(source.code, hit.end())
            if directive := source.directive_at(hit.start()):
                # `#define send_data SSL_write` hides calls too.
                if wanted or has_arguments:
                    yield from self._in_directive(hit, directive)
            elif has_arguments or (wanted and _MAY_BE_PICKED.match(source.code, hit.end())):
                hits[hit.start()] = hit
        code = simplified(source.code, self._macros) if hits else b""
        shown = (offset for offset in hits if code[offset] == source.code[offset])
        for choice, offsets in conditionals.views(shown, _MOST_VIEWS if limited else None):
            if choice is None:
                yield from (self._refused(hits[offset], _TOO_MANY_VIEWS) for offset in offsets)
                continue
            parentheses = Parentheses(conditionals.view(source.code, choice))
            for offset, use in self._uses(conditionals.view(code, choice), offsets, limited):
                if isinstance(use, str):
                    yield self._refused(hits[offset], use)
                    continue
                try:
                    yield from self._judge(hits[offset], use, parentheses)
                except RecursionError:
                    yield self._refused(hits[offset], _TOO_INTRICATE)

    def _uses(self, view: bytes, offsets: list[int], limited: bool) -> Uses:
        """In a block, `Widget w(f(x));` declares no function. With braces, the parser agrees."""
        braced, again = bytearray(view), []
        for offset, use in uses_at(view, offsets, self._source.is_cpp, limited=limited):
            if isinstance(use, Use) and self._is_misread_initializer(use):
                start, end = use.ancestors[0].byte_range
                braced[start], braced[end - 1] = b"{}"
                again.append(offset)
            else:
                yield offset, use
        if again:
            yield from uses_at(bytes(braced), again, cpp=True, limited=limited)

    def _is_misread_initializer(self, use: Use) -> bool:
        if not self._source.is_cpp or use.owner.type != "parameter_declaration":
            return False
        is_local = use.kinds[1:4] == ["function_declarator", "declaration", "compound_statement"]
        if not is_local or use.wrappers[-1] != use.owner.child_by_field_name("type"):
            return False
        variable = text(use.ancestors[1], "declarator")
        return not (variable in self._macros or is_spelled_like_macro(variable))

    def _in_directive(self, hit: _Hit, directive: Directive) -> Iterator[Call]:
        definition = _MACRO_NAME.match(self._source.code, directive.start, directive.end)
        if definition and hit.start() > definition.end():
            body = self._source.code[definition.end() : hit.start()]
            opened = (opening.name for opening in Parentheses(body).open_at(len(body)))
            marked = self._opens_mark(directive.start, hit.start()) or b"AVXSCHED_CALL" in opened
            yield self._refused(hit, _IN_MACRO_BODY, marked=marked)

    def _judge(self, hit: _Hit, use: Use, parentheses: Parentheses) -> Iterator[Call]:
        """The call, if the name is or may be one."""
        if use.is_keyword or hit[0] == b"AVXSCHED_CALL" or hazards.is_unevaluated(use):
            return
        if use.is_declaration and not hazards.may_be_misread_call(use):
            return
        if use.is_call:
            yield self._call(hit, use, parentheses)
        elif _ARGUMENTS_NEXT.match(self._source.code, hit.end()):
            has_error = use.owner.has_error or "ERROR" in use.kinds
            reason = hazards.NOT_PARSED if has_error else hazards.AMBIGUOUS
            yield self._refused(hit, reason, use.caller)
        elif self._hazards and (why := self._hazards.called_by_macro(parentheses, hit.start())):
            yield self._refused(hit, why, use.caller)

    def _call(self, hit: _Hit, use: Use, parentheses: Parentheses) -> Call:
        source, statement, gets_lines = self._source, None, False
        start, end = use.owner.byte_range
        refusal = None if hazards.is_parsed(use, source) else hazards.NOT_PARSED
        if not refusal:
            statement = plain_statement_lines(use, source, self._conditionals, self._macros)
            if checks := self._hazards:
                gets_lines = bool(statement and checks.lines_will_do(use, statement))
                refusal = checks.refusal(use, parentheses.open_at(start), gets_lines=gets_lines)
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
