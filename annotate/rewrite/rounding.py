"""Whether marks could change a floating-point result.

A compiler fuses a multiplication with the addition that uses it, and rounds once in place of twice,
if the two meet in one basic block after inlining. A mark ends the block, and holds on to its call's
result. So no product may be on its way to an addition where a mark goes.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from annotate.rewrite.bodies import CALLED, NOINLINE, Body, statements, without_lists
from annotate.rewrite.call import Call, Span
from annotate.rewrite.declarations import Declarations
from annotate.rewrite.floats import Floats
from annotate.rewrite.macros import WORD
from annotate.rewrite.products import (
    ASSIGNMENT,
    MOST_LEVELS,
    RESULT,
    THE_CALL,
    TIMES,
    Products,
    plain,
)
from annotate.rewrite.source import Source, past_parentheses

_INLINED = (
    "it may be inlined, and marks would then change how floating-point results are rounded; "
    "declare it __attribute__((noinline))"
)
_IN_BETWEEN = (
    "marks here could keep a floating-point multiplication from fusing with its addition; "
    "move the call before both, or into a noinline function"
)
# Stands for floating-point code that the compiler has and annotate does not, such as that of pow().
_UNSEEN = Body(b"", b"", b"{}", 0)

_KNOWN_TO_COMPILER = re.compile(rb"\bextern\b.*(?:__nothrow__|noexcept)", re.DOTALL)
_LOOP = re.compile(rb"\bfor\s*\(|\bwhile\s*\((?!\s*0\s*\))")
# Nothing is fused across a `case` label, or a loop that runs up to a variable and is not unrolled.
_BARRIER = re.compile(rb"\bcase\b[^:;]*:|\bfor\s*\([^;]*;[^;]*[<=]\s*[a-z][^;]*;")
_BRANCH = re.compile(rb"\b(?:if|switch)\b|" + _LOOP.pattern)
_ARITHMETIC = re.compile(rb"[\w)]\s*[-+](?![-+>])|" + TIMES.pattern)
_ADDS_OR_COPIES = re.compile(rb"[-+=]|\breturn\b")
_SUM = re.compile(rb"((?:\.|->|\b)\w+)\s*(?:\[[^;=]*\]\s*)?(?:[-+*]=|=\s*\1\b)")
_AS_VALUE = re.compile(rb"[=,(&{?:]\s*(\w+)\s*(?=[;,)}:])")


class Rounding:
    def __init__(self, declarations: Declarations) -> None:
        self._declarations = declarations
        self._macros = declarations.macros
        self._bodies_in = declarations.bodies_in
        self._floats = Floats(declarations)
        self._products = Products(declarations, self._floats)
        self._with_callees = cache(self._find_callees)
        self._has_arithmetic = cache(self._find_arithmetic)
        self._is_crossed = cache(self._find_crossing)

    def judged(self, source: Source, call: Call) -> Call:
        if call.refusal or call.marked:
            return call
        callees = sorted(self._macros.called_by(call.callee.encode()) or ())
        reasons = (self._refusal(source, call, callee) for callee in callees)
        return replace(call, refusal=next(filter(None, reasons), None))

    def _refusal(self, source: Source, call: Call, callee: bytes) -> str | None:
        (start, end), in_file = call.span, self._bodies_in(source.code)
        if (caller := in_file.around(start)) is None:
            caller = Body(b"", b"", source.code[start:end], start)
        statement = source.code[source.statement_start(start) : source.code.find(b";", end)]
        is_floating = self._floats.are_in(statement, caller)
        bodies = list(self._candidates(source, callee, is_floating))
        for body in bodies:
            is_near = body.is_local or in_file.around(body.start) is body
            merged = self._with_callees(body)
            # Arithmetic in a loop is in blocks of its own, so only what leaves the loop matters.
            if any(_LOOP.search(each.code) for each in merged):
                left = self._products.left_by(body, is_floating)
                if RESULT in left or (left and is_near):
                    return _INLINED
            elif (is_near and call.in_loop and self._has_sum_in_loop(caller)) or any(
                self._has_arithmetic(each, generic=is_floating) for each in merged
            ):
                return _INLINED
        is_pending = self._is_product_pending(caller, call.span, is_inlined=bool(bodies))
        return _IN_BETWEEN if is_pending or self._is_crossed(caller, MOST_LEVELS) else None

    def _candidates(self, source: Source, callee: bytes, is_floating: bool) -> Iterator[Body]:
        """The bodies that a call may be replaced with."""
        declarations = self._declarations
        if callee.decode(errors="replace") in declarations.never_inlined:
            return
        yield from self._declarations.inlinable(callee)
        if callee in self._floats.names and declarations.says(callee, _KNOWN_TO_COMPILER):
            yield _UNSEEN
        if declarations.of(callee).is_variable and not self._declarations.inlinable(callee):
            # A lambda's body could be anything. A pointer can be traced to a function of its file.
            if source.is_cpp and is_floating:
                yield _UNSEEN
            for name in self._bodies_in(source.code).by_name.keys() & _AS_VALUE.findall(
                source.code
            ):
                yield from self._declarations.inlinable(name)

    def _has_sum_in_loop(self, body: Body) -> bool:
        """-ffast-math vectorizes such a sum, in another order, until a mark prevents it."""
        loop = _LOOP.search(body.code)
        sums = _SUM.finditer(body.code, loop.end()) if loop else ()
        return any(self._floats.are_in(found[1], body) for found in sums)

    def _find_callees(self, body: Body) -> list[Body]:
        """It, and what is inlined into it, down to the first loop. Overloads are left out."""
        merged, level = [body], [body]
        for _ in range(MOST_LEVELS):
            if any(_LOOP.search(each.code) for each in level):
                break
            names = {name for each in level for name in CALLED.findall(each.code)}
            choices = map(self._declarations.inlinable, names - {each.name for each in merged})
            level = [bodies[0] for bodies in choices if len(bodies) == 1]
            merged += level
        return merged

    def _find_arithmetic(self, body: Body, *, generic: bool) -> bool:
        return body is _UNSEEN or any(
            self._macros.finds(_ARITHMETIC, plain(statement))
            for statement in statements(body.code)
            if self._floats.are_in(statement, body, generic=generic)
        )

    def _is_product_pending(self, body: Body, call: Span, *, is_inlined: bool) -> bool:
        """Whether a product that is made before the call may be added after it, or inside it."""
        if not self._floats.are_in(body.code, body, generic=True):
            return False
        code, start, end = without_lists(body.code), call[0] - body.start, call[1] - body.start
        *earlier, opening = statements(_BARRIER.split(code[:start])[-1])
        closing, *later = statements(_BARRIER.split(code[end:], maxsplit=1)[0])
        holders = self._products.holders(body, b";".join(earlier), True)
        # A product of the call's result is made after the marks, so its sign is left out.
        rest = b" ".join((opening.rstrip().removesuffix(b"*"), THE_CALL, closing.lstrip(b" *")))
        arguments = CALLED.sub(b"(", code[start:end], count=1) if is_inlined else b""
        values = ASSIGNMENT.split(rest, maxsplit=1)[-1] + b"," + arguments
        is_floating = self._floats.are_in(opening + code[start:end] + closing, body, generic=True)
        if is_floating and self._products.are_in(values, holders):
            return True
        return any(
            _ADDS_OR_COPIES.search(plain(statement))
            or any(map(self._declarations.inlinable, CALLED.findall(statement)))
            for statement in (rest, *later)
            if not holders.isdisjoint(WORD.findall(statement))
        )

    def _find_crossing(self, body: Body, levels: int) -> bool:
        """Whether marks in `body` would matter to a function that it is inlined into."""
        # Past one level, a branch is taken to end the basic block as it stands.
        ends_block = _LOOP if levels == MOST_LEVELS else _BRANCH
        if (
            not (levels and body.name)
            or ends_block.search(body.code)
            or self._macros.finds(NOINLINE, body.head)
        ):
            return False
        for file in map(self._bodies_in, self._declarations.code_with(body.name, outside=False)):
            for caller, start in file.calls.get(body.name, ()):
                end = past_parentheses(caller.code, start) or start
                call = caller.start + start, caller.start + end
                # Marks also make a function larger, so that it may no longer be inlined.
                if (
                    self._products.left_by(body, self._floats.are_in(caller.code, caller))
                    or self._is_product_pending(caller, call, is_inlined=True)
                    or self._is_crossed(caller, levels - 1)
                ):
                    return True
        return False
