"""Whether marks could change a floating-point result.

A compiler fuses a multiplication with the addition that uses it, and rounds once in place of twice,
if the two meet in one basic block after inlining. A mark ends the block, and holds on to its call's
result. So no product may be on its way to an addition where a mark goes.

In the text that is studied here, `@` stands for a value that may be such a product.
"""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import cache

from annotate.rewrite.bodies import Body, statements, without_lists
from annotate.rewrite.call import Call, Span
from annotate.rewrite.declarations import Declarations
from annotate.rewrite.floats import LITERAL, Floats
from annotate.rewrite.macros import WORD
from annotate.rewrite.source import Source, any_word

_INLINED = (
    "it may be inlined, and marks would then change how floating-point results are rounded; "
    "declare it __attribute__((noinline))"
)
_IN_BETWEEN = (
    "marks here could keep a floating-point multiplication from fusing with its addition; "
    "move the call before both, or into a noinline function"
)
# How many levels of inlining are followed, into callees and out to callers.
_MOST_LEVELS = 4
_KEYWORDS = set(b"if else case const auto".split())
_THE_CALL = b"AVXSCHED_CALL"
# Stands for floating-point code that the compiler has and annotate does not, such as that of pow().
_UNSEEN = Body(b"", b"", b"{}", 0)

_OPAQUE = re.compile(rb"noinline|noipa|target_clones")
_KNOWN_TO_COMPILER = re.compile(rb"\bextern\b.*(?:__nothrow__|noexcept)", re.DOTALL)
_IN_HEADER = re.compile(rb"static|inline|template", re.IGNORECASE)
_LOOP = re.compile(rb"\bfor\s*\(|\bwhile\s*\((?!\s*0\s*\))")
_BRANCH = re.compile(rb"\b(?:if|switch)\b|" + _LOOP.pattern)
_CALLED = re.compile(rb"(\w+)\s*(?:<[\w\s:,*]*>\s*)?\(")
_NO_ARITHMETIC = re.compile(rb"sizeof\s*\([^()]*\)|\+\+|--|::|<[\w\s:,*]*>|\[[^\[\]]*\]")
_GROUP = re.compile(rb"(@|\b\w+|)\s*\(([^()]*)\)")
_PRODUCT = re.compile(rb"@|[\w)]\s*\*[-\s*]*[\w(@]|\*=|_mul_[ps][sdh]\b|\bpow[fl]?\b")
# Where declarations may be too, a pointer's star is told apart by the space on one side of it.
_TIMES = re.compile(rb"[\w)](?:\*|\s+\*\s+)[-\w(*]|\*=|_mul_[ps][sdh]\b")
_ARITHMETIC = re.compile(rb"[\w)]\s*[-+](?![-+>])|" + _TIMES.pattern)
_USED_UP = re.compile(rb"[\w@]\s*[-+<>]")
_ADDS = re.compile(rb"[-+=]|\breturn\b")
_SUM = re.compile(rb"((?:\.|->|\b)\w+)\s*(?:\[[^;=]*\]\s*)?(?:[-+*]=|=\s*\1\b)")
_TO_INTEGER = re.compile(rb"[(<](?:unsigned|int|long|size_t|u?int\d+_t)[\w ]*[)>]\s*\(")
_ASSIGNMENT = re.compile(rb"(?<![=!<>])=(?!=)|\breturn\b")


class Rounding:
    def __init__(self, declarations: Declarations) -> None:
        self._declarations = declarations
        self._macros = declarations.macros
        self._bodies_in = declarations.bodies_in
        self._floats = Floats(declarations)
        self._inlinable = cache(self._find_inlinable)
        self._merged = cache(self._with_callees)
        self._has_arithmetic = cache(self._find_arithmetic)
        self._leaks = cache(self._find_leak)
        self._is_crossed = cache(self._find_crossing)

    def judged(self, source: Source, call: Call) -> Call:
        if call.refusal or call.marked:
            return call
        callees = sorted(self._macros.called_by(call.callee.encode()) or ())
        reasons = (self._refusal(source, call.span, callee) for callee in callees)
        return replace(call, refusal=next(filter(None, reasons), None))

    def _refusal(self, source: Source, call: Span, callee: bytes) -> str | None:
        caller = self._bodies_in(source.code).around(call[0])
        bodies = list(self._candidates(source, callee, caller))
        if any(self._changes_if_inlined(body, caller, source) for body in bodies):
            return _INLINED
        if caller is None:
            return None
        if self._is_product_pending(caller, call, is_inlined=bool(bodies)):
            return _IN_BETWEEN
        return _IN_BETWEEN if self._is_crossed(caller, _MOST_LEVELS) else None

    def _candidates(self, source: Source, callee: bytes, caller: Body | None) -> Iterator[Body]:
        """The bodies that a call may be replaced with."""
        declarations = self._declarations
        if callee.decode(errors="replace") in declarations.never_inlined:
            return
        yield from self._inlinable(callee)
        if callee in self._floats.names and declarations.says(callee, _KNOWN_TO_COMPILER):
            yield _UNSEEN
        if declarations.of(callee).is_variable and not self._inlinable(callee):
            # A lambda's body could be anything. A pointer can be traced to a function of its file.
            if source.is_cpp and caller and self._floats.are_in(caller.code, caller):
                yield _UNSEEN
            for name in self._bodies_in(source.code).by_name.keys() & _taken(source.code):
                yield from self._inlinable(name)

    def _find_inlinable(self, name: bytes) -> list[Body]:
        """In any file, since a link-time optimizer sees them all."""
        files = map(self._bodies_in, self._declarations.code_with(name))
        bodies = [body for file in files for body in file.by_name.get(name, ())]
        is_exported = len(bodies) == 1 and not _IN_HEADER.search(bodies[0].head)
        if is_exported and self._declarations.says(name, _OPAQUE):
            return []
        return [body for body in bodies if not self._macros.finds(_OPAQUE, body.head)]

    def _changes_if_inlined(self, body: Body, caller: Body | None, source: Source) -> bool:
        merged = self._merged(body)
        is_near = (
            bool(_IN_HEADER.search(body.head))
            or self._bodies_in(source.code).around(body.start) is body
        )
        has_floats = bool(caller and self._floats.are_in(caller.code, caller))
        # Arithmetic in a loop is in blocks of its own, so only what leaves the loop matters.
        if any(_LOOP.search(each.code) for each in merged):
            return self._leaks(body, _MOST_LEVELS, has_floats, is_near)
        if caller and has_floats and is_near and self._has_sum_in_loop(caller):
            return True
        return any(self._has_arithmetic(each, generic=has_floats) for each in merged)

    def _has_sum_in_loop(self, body: Body) -> bool:
        """-ffast-math vectorizes such a sum, in another order, until a mark prevents it."""
        loop = _LOOP.search(body.code)
        sums = _SUM.finditer(body.code, loop.end()) if loop else ()
        return any(self._floats.are_in(found[1], body) for found in sums)

    def _with_callees(self, body: Body) -> list[Body]:
        """Of overloads, any may be meant, so their loops prove nothing."""
        merged, level = [body], [body]
        for _ in range(_MOST_LEVELS):
            if any(_LOOP.search(each.code) for each in level):
                break
            names = {name for each in level for name in _CALLED.findall(each.code)}
            choices = map(self._inlinable, names - {each.name for each in merged})
            level = [bodies[0] for bodies in choices if len(bodies) == 1]
            merged += level
        return merged

    def _find_arithmetic(self, body: Body, *, generic: bool) -> bool:
        return body is _UNSEEN or any(
            self._macros.finds(_ARITHMETIC, _plain(statement))
            for statement in statements(body.code)
            if self._floats.are_in(statement, body, generic=generic)
        )

    def _find_leak(self, body: Body, levels: int, generic: bool, by_memory: bool = True) -> bool:
        """Whether a product may be its result or, `by_memory`, be left where its caller looks."""
        holders = self._holders(body, body.code, levels, generic)
        return b"return" in holders or (by_memory and b"*" in holders)

    def _is_product_pending(self, body: Body, call: Span, *, is_inlined: bool) -> bool:
        if not self._floats.are_in(body.code, body, generic=True):
            return False
        code, start, end = without_lists(body.code), call[0] - body.start, call[1] - body.start
        *earlier, opening = statements(code[:start])
        closing, *later = statements(code[end:])
        holders = self._holders(body, b";".join(earlier), _MOST_LEVELS, True) - {b"return", b"*"}
        # A product of the call's result is made after the marks.
        rest = (
            re.sub(rb"\*=?\s*$", b"", opening)
            + b" %b " % _THE_CALL
            + re.sub(rb"^\s*\*", b"", closing)
        )
        arguments = _CALLED.sub(b"(", code[start:end], count=1) if is_inlined else b""
        values = _ASSIGNMENT.split(rest, maxsplit=1)[-1] + b"," + arguments
        if self._floats.are_in(
            opening + code[start:end] + closing, body, generic=True
        ) and _PRODUCT.search(self._with_products(values, holders, _MOST_LEVELS)):
            return True
        return any(
            _ADDS.search(_plain(statement)) or any(map(self._inlinable, _CALLED.findall(statement)))
            for statement in (rest, *later)
            if not holders.isdisjoint(WORD.findall(statement))
        )

    def _find_crossing(self, body: Body, levels: int) -> bool:
        """Whether marks in `body` would matter to a function that it is inlined into."""
        # Past one level, a branch is taken to end the basic block as it stands.
        ends_block = _LOOP if levels == _MOST_LEVELS else _BRANCH
        if not levels or ends_block.search(body.code) or self._macros.finds(_OPAQUE, body.head):
            return False
        pattern = re.compile(any_word([body.name]) + rb"\s*(?:<[\w\s:,*]*>\s*)?\(")
        for code in self._declarations.code_with(body.name, outside=False):
            for found in pattern.finditer(code):
                caller = self._bodies_in(code).around(found.start())
                call = found.start(), _after_parentheses(code, found.end() - 1)
                # Marks also make a function larger, so that it may no longer be inlined.
                if caller and (
                    self._leaks(body, _MOST_LEVELS, self._floats.are_in(caller.code, caller))
                    or self._is_product_pending(caller, call, is_inlined=True)
                    or self._is_crossed(caller, levels - 1)
                ):
                    return True
        return False

    def _holders(self, body: Body, code: bytes, levels: int, generic: bool) -> set[bytes]:
        """The variables that `code` may leave a product in. Also `return`, and `*` for memory."""
        holders: set[bytes] = set()
        for statement in statements(code):
            if not self._floats.are_in(statement, body, generic=generic):
                continue
            for part in _between_commas(statement):
                *targets, value = _ASSIGNMENT.split(re.sub(rb"\*=", b"= @ * ", part))
                if targets[-1].endswith((b"+", b"-")) if targets else b"(" not in part:
                    continue
                if not _is_product(self._reduced(self._with_products(value, holders, levels))):
                    continue
                if re.search(rb"\breturn\b", part):
                    holders.add(b"return")
                    continue
                # With no assignment, the product may have gone to any of a call's arguments.
                target = b" ".join(targets) or part
                names = set(WORD.findall(_plain(target))) - self._floats.types - _KEYWORDS
                is_local = re.fullmatch(rb"[\w\s]+", target) and not names & self._floats.names
                holders |= names if is_local and b"&" not in body.head else {*names, b"*"}
        return holders

    def _with_products(self, code: bytes, holders: set[bytes], levels: int) -> bytes:
        called = set(_CALLED.findall(code))

        def token(found: re.Match[bytes]) -> bytes:
            name = found[0]
            bodies = self._inlinable(name) if levels and name in called else ()
            is_product = (
                (name in holders and name != b"return")
                or _PRODUCT.search(name)
                or (name in self._macros and self._macros.may_expand_to(_TIMES, name))
                or any(self._leaks(body, levels - 1, True) for body in bodies)
            )
            return b"@" if is_product else name

        return WORD.sub(token, _plain(_without_conversions(code)))

    def _reduced(self, text: bytes) -> bytes:
        """With each group in parentheses reduced to one operand."""

        def operand(group: re.Match[bytes]) -> bytes:
            passes = _is_product(group[2]) and not self._uses_up_arguments(group[1])
            return b" @" if group[1] == b"@" or passes else b" v"

        count = 1
        while count:
            text, count = _GROUP.subn(operand, text)
        return text

    def _uses_up_arguments(self, name: bytes) -> bool:
        if re.search(rb"_(?:add|sub|fn?m(?:add|sub))_[ps][sdh]$", name):
            return True
        return bool(name and self._declarations.of(name).functions and not self._inlinable(name))


def _is_product(value: bytes) -> bool:
    choices = re.split(rb"[?:,]", value)
    return any(_PRODUCT.search(choice) and not _USED_UP.search(choice) for choice in choices)


def _plain(code: bytes) -> bytes:
    """Without the signs that look like arithmetic on its values, but are none."""
    code, count = LITERAL.sub(b"1", code).replace(b"->", b"."), 1
    while count:
        code, count = _NO_ARITHMETIC.subn(b" ", code)
    return code


def _without_conversions(code: bytes) -> bytes:
    """What has become an integer is no longer a product."""
    for cast in reversed(list(_TO_INTEGER.finditer(code))):
        end = _after_parentheses(code, cast.end() - 1)
        if _THE_CALL not in code[cast.end() : end]:
            code = code[: cast.start()] + b" 1".ljust(end - cast.start()) + code[end:]
    return code


def _between_commas(statement: bytes) -> list[bytes]:
    parts: list[bytes] = []
    for piece in statement.split(b","):
        is_inside = parts and parts[-1].count(b"(") > parts[-1].count(b")")
        parts.append(parts.pop() + b"," + piece if is_inside else piece)
    return parts


def _taken(code: bytes) -> set[bytes]:
    """The names that are used as values."""
    return set(re.findall(rb"[=,(&{?:]\s*(\w+)\s*(?=[;,)}:])", code))


def _after_parentheses(code: bytes, start: int) -> int:
    depth = 0
    for bracket in re.compile(rb"[()]").finditer(code, start):
        depth += 1 if bracket[0] == b"(" else -1
        if depth == 0:
            return bracket.end()
    return len(code)
