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
from annotate.rewrite.declarations import Declarations
from annotate.rewrite.macro_arguments import Opening, Parentheses
from annotate.rewrite.macros import Macros, is_spelled_like_macro
from annotate.rewrite.simplify import simplified
from annotate.rewrite.source import Directive, Source, any_word
from annotate.rewrite.statements import plain_statement_lines
from annotate.rewrite.syntax import FUNCTIONS, Use, defined_name, text, uses_at

_ANY_NAME = rb"(?<![\w\x80-\xff])[A-Za-z_][\w\x80-\xff]*"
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


def find_calls(
    source: Source,
    macros: Macros,
    names: Collection[str] | None,
    declarations: Declarations | None = None,
) -> list[Call]:
    """The calls to `names`, or to anything. With `declarations`, the unsafe ones are refused."""
    wanted = {name.encode() for name in names or ()}
    # A pattern tries its choices one by one, so for many names a set is quicker.
    pattern = any_word(wanted) if 0 < len(wanted) < _MANY_NAMES else _ANY_NAME
    hits = (hit for hit in re.finditer(pattern, source.code) if not wanted or hit[0] in wanted)
    finder = _Finder(source, macros, declarations, limited=True)
    return finder.find(hits, wanted=bool(wanted))


def calls_within(source: Source, macros: Macros, spans: Iterable[Span]) -> list[Call]:
    """No limit holds here: a mark that an earlier release wrote must come out again."""
    name = re.compile(_ANY_NAME)
    hits = {hit.start(): hit for span in spans for hit in name.finditer(source.code, *span)}
    finder = _Finder(source, macros, None, limited=False)
    return finder.find((hits[offset] for offset in sorted(hits)), wanted=True)


class _Finder:
    def __init__(
        self, source: Source, macros: Macros, declarations: Declarations | None, *, limited: bool
    ) -> None:
        self._source = source
        self._limited = limited
        self._macros = macros
        self._conditionals = Conditionals(source)
        self._hazards = declarations and hazards.Hazards(source, self._conditionals, declarations)
        self._calls: list[Call] = []
        marks = list(_MARK.finditer(source.code))
        self._mark_offsets = [mark.start() for mark in marks]
        self._mark_depths = [0, *accumulate(-1 if mark[1] else 1 for mark in marks)]

    def find(self, names: Iterable[re.Match[bytes]], *, wanted: bool) -> list[Call]:
        """A name that is `wanted` is looked at even where no arguments follow it."""
        source = self._source
        hits: dict[int, str] = {}
        for hit in names:
            name = hit[0].decode(errors="replace")
            has_arguments = _ARGUMENTS_FOLLOW.match(source.code, hit.end())
            if directive := source.directive_at(hit.start()):
                # `#define send_data SSL_write` hides calls too.
                if wanted or has_arguments:
                    self._add_in_directive(hit.start(), name, directive)
            elif has_arguments or (wanted and _MAY_BE_PICKED.match(source.code, hit.end())):
                hits[hit.start()] = name
        if hits:
            code = simplified(source.code, self._macros)
            shown = (offset for offset in hits if code[offset] == source.code[offset])
            most_views = _MOST_VIEWS if self._limited else None
            for choice, offsets in self._conditionals.views(shown, most_views):
                if choice is None:
                    for offset in offsets:
                        self._refuse(offset, hits[offset], _TOO_MANY_VIEWS)
                    continue
                parentheses = Parentheses(self._conditionals.view(source.code, choice))
                for offset, use in self._uses(self._conditionals.view(code, choice), offsets):
                    if isinstance(use, str):
                        self._refuse(offset, hits[offset], use)
                        continue
                    try:
                        self._add(offset, hits[offset], use, parentheses)
                    except RecursionError:
                        self._refuse(offset, hits[offset], _TOO_INTRICATE)
        return sorted(self._calls, key=lambda call: (call.line, call.column))

    def _uses(self, view: bytes, offsets: list[int]) -> Iterator[tuple[int, Use | str]]:
        """In a block, `Widget w(f(x));` declares no function. With braces, the parser agrees."""
        braced, again = bytearray(view), []
        for offset, use in uses_at(view, offsets, self._source.is_cpp, limited=self._limited):
            if isinstance(use, Use) and (parentheses := self._misread_initializer(use)):
                braced[parentheses[0]], braced[parentheses[1] - 1] = b"{}"
                again.append(offset)
            else:
                yield offset, use
        if again:
            yield from uses_at(bytes(braced), again, cpp=True, limited=self._limited)

    def _misread_initializer(self, use: Use) -> Span | None:
        if not self._source.is_cpp or use.owner.type != "parameter_declaration":
            return None
        is_local = use.kinds[1:4] == ["function_declarator", "declaration", "compound_statement"]
        if not is_local or use.wrappers[-1] != use.owner.child_by_field_name("type"):
            return None
        variable = text(use.ancestors[1].child_by_field_name("declarator"))
        if variable in self._macros or is_spelled_like_macro(variable):
            return None
        return use.ancestors[0].byte_range

    def _add_in_directive(self, offset: int, name: str, directive: Directive) -> None:
        definition = _MACRO_NAME.match(self._source.code, directive.start, directive.end)
        if definition and offset > definition.end():
            body = self._source.code[definition.end() : offset]
            opened = (opening.name for opening in Parentheses(body).open_at(len(body)))
            marked = self._opens_mark(directive.start, offset) or b"AVXSCHED_CALL" in opened
            self._refuse(offset, name, hazards.IN_MACRO_BODY, marked=marked)

    def _add(self, offset: int, name: str, use: Use, parentheses: Parentheses) -> None:
        if use.is_keyword or name == "AVXSCHED_CALL" or hazards.is_unevaluated(use):
            return
        if use.is_call:
            opened = parentheses.open_at(use.owner.start_byte) if self._hazards else []
            self._add_call(offset, name, use, opened)
        elif use.is_declaration and not hazards.may_be_misread_call(use):
            return
        elif _ARGUMENTS_NEXT.match(self._source.code, offset + len(name.encode())):
            has_error = use.owner.has_error or "ERROR" in use.kinds
            reason = hazards.NOT_PARSED if has_error else hazards.AMBIGUOUS
            self._refuse(offset, name, reason, _caller(use))
        elif self._hazards and (
            by_macro := self._hazards.called_by_macro(parentheses.open_at(offset))
        ):
            self._refuse(offset, name, by_macro, _caller(use))

    def _add_call(self, offset: int, name: str, use: Use, opened: list[Opening]) -> None:
        source, statement, gets_lines = self._source, None, False
        refusal = None if hazards.is_parsed(use, source) else hazards.NOT_PARSED
        if not refusal:
            statement = plain_statement_lines(use, source, self._conditionals, self._macros)
            if self._hazards:
                gets_lines = bool(statement and self._hazards.lines_will_do(use, statement))
                refusal = self._hazards.refusal(use, opened, gets_lines=gets_lines)
        function = use.enclosing(FUNCTIONS) or use.ancestors[-2:][0]
        call = Call(
            source.path,
            *source.position(offset),
            end_line=source.position(use.owner.end_byte - 1)[0],
            callee=name,
            caller=_caller(use),
            marked=self._is_marked(use, function.start_byte),
            in_loop=use.in_loop,
            refusal=refusal,
            scope=use.scope.decode(errors="replace"),
            through_c_member=use.is_member and not source.is_cpp,
            span=use.owner.byte_range,
            statement=statement,
            gets_lines=gets_lines,
            deferred_from=function.start_byte,
        )
        self._calls.append(call)

    def _opens_mark(self, start: int, end: int) -> bool:
        at_start, at_end = (
            self._mark_depths[bisect_left(self._mark_offsets, offset)] for offset in (start, end)
        )
        return at_end > at_start

    def _is_marked(self, use: Use, function_start: int) -> bool:
        return self._opens_mark(function_start, use.owner.start_byte) or any(
            name == b"AVXSCHED_CALL" and call.start_byte >= function_start
            for name, call in use.enclosing_calls()
        )

    def _refuse(
        self, offset: int, name: str, reason: str, caller: str | None = None, marked: bool = False
    ) -> None:
        line, column = self._source.position(offset)
        call = Call(self._source.path, line, column, line, name, caller, marked, refusal=reason)
        self._calls.append(call)


def _caller(use: Use) -> str | None:
    definition = use.enclosing({"function_definition"})
    name = defined_name(definition) if definition else None
    return name.decode(errors="replace") if name else None
