"""Whether marks could change a floating-point result.

A compiler fuses a multiplication with the addition that uses it, and rounds once in place of twice,
if the two meet in one basic block after inlining. A mark ends the block, and holds on to its call's
result. So no product may be on its way to an addition where a mark goes.
"""

import re
from functools import cache

from annotate.rewrite.bodies import BRANCH, CALLED, LOOP, NOINLINE, Body
from annotate.rewrite.call import Span
from annotate.rewrite.declarations import Declarations
from annotate.rewrite.floats import Floats
from annotate.rewrite.products import MOST_LEVELS, Products
from annotate.rewrite.source import Source, past_parentheses
from annotate.rewrite.syntax import Use

_INLINED = (
    "it may be inlined, and marks would then change how floating-point results are rounded; "
    "declare it __attribute__((noinline))"
)
_IN_BETWEEN = (
    "marks here could keep a floating-point multiplication from fusing with its addition; "
    "move the call before both, or into a noinline function"
)
_KNOWN_TO_COMPILER = re.compile(rb"\bextern\b.*(?:__nothrow__|noexcept)", re.DOTALL)
# Nothing is fused across a `case` label, or a loop that runs up to a variable and is not unrolled.
_BARRIER = re.compile(rb"\bcase\b[^:;]*:|\bfor\s*\([^;]*;[^;]*[<=]\s*[a-z][^;]*;")
_SUM = re.compile(rb"((?:\.|->|\b)\w+)\s*(?:\[[^;=]*\]\s*)?(?:[-+*]=|=\s*\1\b)")
_AS_VALUE = re.compile(rb"[=,(&{?:]\s*(\w+)\s*(?=[;,)}:])")


class Rounding:
    def __init__(self, declarations: Declarations) -> None:
        self._declarations = declarations
        self._bodies_in = declarations.bodies_in
        self._floats = Floats(declarations)
        self._arithmetic = Products(declarations, self._floats).of
        self._with_callees = cache(self._find_callees)
        self._pointed_to = cache(self._find_pointed_to)
        self._has_sum_in_loop = cache(self._find_sum_in_loop)
        self._is_crossed = cache(self._find_crossing)

    def refusal(self, source: Source, use: Use, callee: bytes) -> str | None:
        start, end = use.owner.byte_range
        in_file, declarations = self._bodies_in(source.code), self._declarations
        caller = in_file.around(start) or Body(b"", b"", source.code[start:end], start)
        statement = source.code[source.statement_start(start) : source.code.find(b";", end)]
        is_floating = self._floats.are_in(statement, caller)
        bodies: list[Body] = []
        if declarations.symbols.get(callee.decode(errors="replace"), True):
            bodies = declarations.inlinable(callee)
            is_pointer = not bodies and declarations.of(callee).is_variable
            # The compiler has the code of pow(), and of a lambda, where annotate has not.
            if (is_pointer and source.is_cpp and is_floating) or (
                callee in self._floats.names and declarations.says(callee, _KNOWN_TO_COMPILER)
            ):
                return _INLINED
            bodies = self._pointed_to(source.code) if is_pointer else bodies
        for body in bodies:
            is_near = body.is_local or in_file.around(body.start) is body
            merged = self._with_callees(body)
            # Arithmetic in a loop is in blocks of its own, so only what leaves the loop matters.
            if any(LOOP.search(each.code) for each in merged):
                own = self._arithmetic(body, is_floating)
                if own.returns_product or (own.stores_product and is_near):
                    return _INLINED
            elif (is_near and use.in_loop and self._has_sum_in_loop(caller)) or any(
                self._arithmetic(each, is_floating).has_any for each in merged
            ):
                return _INLINED
        call = start - caller.start, end - caller.start
        is_pending = self._is_product_pending(caller, call, is_inlined=bool(bodies))
        return _IN_BETWEEN if is_pending or self._is_crossed(caller, MOST_LEVELS) else None

    def _find_pointed_to(self, code: bytes) -> list[Body]:
        """The compiler can trace a pointer to a function of the same file."""
        names = self._bodies_in(code).by_name.keys() & _AS_VALUE.findall(code)
        return [body for name in names for body in self._declarations.inlinable(name)]

    def _find_sum_in_loop(self, body: Body) -> bool:
        """-ffast-math vectorizes such a sum, in another order, until a mark prevents it."""
        loop = LOOP.search(body.code)
        sums = _SUM.finditer(body.code, loop.end()) if loop else ()
        return any(self._floats.are_in(found[1], body) for found in sums)

    def _find_callees(self, body: Body) -> list[Body]:
        """It, and what is inlined into it, down to the first loop. Overloads are left out."""
        merged, level = [body], [body]
        for _ in range(MOST_LEVELS):
            if any(LOOP.search(each.code) for each in level):
                break
            names = {name for each in level for name in CALLED.findall(each.code)}
            choices = map(self._declarations.inlinable, names - {each.name for each in merged})
            level = [bodies[0] for bodies in choices if len(bodies) == 1]
            merged += level
        return merged

    def _is_product_pending(self, body: Body, call: Span, *, is_inlined: bool) -> bool:
        """Whether a product that is made before the call may be added after it, or inside it."""
        start, end = call
        for (first, last), (born, dead) in self._arithmetic(body, True).lives:
            # A product of the call's result is made after the marks.
            follows = first <= start and end <= last
            is_inside = born < first and start < first < end and not is_inlined
            is_pending = born < end and start < dead and not follows and not is_inside
            if is_pending and not _BARRIER.search(body.code, born, dead):
                return True
        return False

    def _find_crossing(self, body: Body, levels: int) -> bool:
        """Whether marks in `body` would matter to a function that it is inlined into."""
        # Past one level, a branch is taken to end the basic block as it stands.
        ends_block = (LOOP if levels == MOST_LEVELS else BRANCH).search(body.code)
        is_kept_apart = ends_block or self._declarations.macros.finds(NOINLINE, body.head)
        if not levels or not body.name or is_kept_apart:
            return False
        for file in map(self._bodies_in, self._declarations.own_code_with(body.name)):
            for caller, start in file.calls.get(body.name, ()):
                call = start, past_parentheses(caller.code, start) or start
                # Marks also make a function larger, so that it may no longer be inlined.
                if (
                    self._arithmetic(body, self._floats.are_in(caller.code, caller)).leaves_product
                    or self._is_product_pending(caller, call, is_inlined=True)
                    or self._is_crossed(caller, levels - 1)
                ):
                    return True
        return False
