"""Whether marks could change a floating-point result.

A compiler fuses a multiplication with the addition that uses it, and rounds once in place of twice,
if the two meet in one basic block after inlining. A mark ends the block, and holds on to its call's
result. So no *product* may be on its way to an addition where a mark goes. The result of a
multiplication is a product until it is added to something, compared or made an integer.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cache, partial

from tree_sitter import Node

from annotate.rewrite.declarations import CALLED, NOINLINE, Body, Declarations, Floats
from annotate.rewrite.source import WORD, Span, any_word, past_parentheses
from annotate.rewrite.syntax import Use, holds_expressions, parse, simplified, text

# How many levels of inlining are followed.
_MOST_LEVELS = 4
_INLINED = (
    "it may be inlined, and marks would then change how floating-point results are rounded; "
    "declare it __attribute__((noinline))"
)
_IN_BETWEEN = (
    "marks here could keep a floating-point multiplication from fusing with its addition; "
    "move the call before both, or into a noinline function"
)

_LOOP = re.compile(rb"\bfor\s*\(|\bwhile\s*\((?!\s*0\s*\))")
_BRANCH = re.compile(rb"\b(?:if|switch)\b|" + _LOOP.pattern)
_KNOWN_TO_COMPILER = re.compile(rb"\bextern\b.*(?:__nothrow__|noexcept)", re.DOTALL)
# Nothing is fused across a `case` label, or a loop that runs up to a variable and is not unrolled.
_BARRIER = re.compile(rb"\bcase\b[^:;]*:|\bfor\s*\([^;]*;[^;]*[<=]\s*[a-z][^;]*;")
_SUM = re.compile(rb"((?:\.|->|\b)\w+)\s*(?:\[[^;=]*\]\s*)?(?:[-+*]=|=\s*\1\b)")
_AS_VALUE = re.compile(rb"[=,(&{?:]\s*(\w+)\s*(?=[;,)}:])")
_STATEMENT = re.compile(rb"[^;]+")
# A sign between two operands, or a name.
_TOKEN = re.compile(rb"(?<=[\w)\]}])\s*(\*=?(?!\s*sizeof)|[-+](?![-+>])=?)|([A-Za-z_]\w*)")
_ADDS = re.compile(rb"_(?:add|sub|fn?m(?:add|sub))_[ps][sdh]$")
# A macro's body does not parse, so a pointer's star is told apart by the space on one side of it.
_MULTIPLIES = re.compile(
    rb"[\w)](?:\*|\s+\*\s+)(?!sizeof)[-\w(*]|\*=|_mul_[ps][sdh]\b|\bpow[fl]?\b"
)
_PLUS = re.compile(rb"[\w)]\s*[-+](?![-+>])")
# As in `&x`, `T &x` and `T &alias = x`.
_LENT = re.compile(rb"&[\s(]*(?:\w+\s*=(?!=)\s*)?(\w+)")
_TO_INTEGER = re.compile(rb"(?:static_cast<)?(?:unsigned|int|long|size_t|u?int\d+_t)\b[\w ]*>?")
# What a pointer's star may be part of. But `T t(a * b);` and `(a) * b` are misread as these.
_POINTERS = {"pointer_declarator", "abstract_pointer_declarator", "pointer_expression"}
_MISREAD = {"parameter_declaration", "cast_expression"}


@dataclass
class Arithmetic:
    """What a function does with floating point."""

    has_any: bool = False
    returns_product: bool = False
    stores_product: bool = False
    sums: list[int] = field(default_factory=list)
    """Where each expression ends that may add, itself or in a function that is inlined."""
    lives: list[tuple[Span, Span]] = field(default_factory=list)
    """Where each product is made, and the code in which it may yet be added."""

    @property
    def leaves_product(self) -> bool:
        return self.returns_product or self.stores_product


class Rounding:
    def __init__(self, declarations: Declarations) -> None:
        self._declarations = declarations
        self._bodies_in = declarations.bodies_in
        self._floats = Floats(declarations)
        self._macros = declarations.macros
        self._arithmetic = cache(self._follow)
        self._parsed = cache(lambda body: parse(simplified(body.code, self._macros)))
        self._is_straight_arithmetic = cache(
            lambda body: not _BRANCH.search(body.code) and self._floats.are_in(body.code, body)
        )
        self._with_callees = cache(self._find_callees)
        self._pointed_to = cache(self._find_pointed_to)
        self._has_sum_in_loop = cache(self._find_sum_in_loop)
        self._is_crossed = cache(self._find_crossing)

    def refusal(self, use: Use, callee: bytes) -> str | None:
        source, (start, end) = use.source, use.owner.byte_range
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
            if any(_LOOP.search(each.code) for each in merged):
                own = self._arithmetic(body, is_floating)
                if own.returns_product or (own.stores_product and is_near):
                    return _INLINED
            elif (is_near and use.in_loop and self._has_sum_in_loop(caller)) or any(
                self._arithmetic(each, is_floating).has_any for each in merged
            ):
                return _INLINED
        call = start - caller.start, end - caller.start
        is_pending = self._is_product_pending(caller, call, is_inlined=bool(bodies))
        return _IN_BETWEEN if is_pending or self._is_crossed(caller, _MOST_LEVELS) else None

    def _find_pointed_to(self, code: bytes) -> list[Body]:
        """The compiler can trace a pointer to a function of the same file."""
        names = self._bodies_in(code).by_name.keys() & _AS_VALUE.findall(code)
        return [body for name in names for body in self._declarations.inlinable(name)]

    def _find_sum_in_loop(self, body: Body) -> bool:
        """-ffast-math vectorizes such a sum, in another order, until a mark prevents it."""
        loop = _LOOP.search(body.code)
        sums = _SUM.finditer(body.code, loop.end()) if loop else ()
        return any(self._floats.are_in(found[1], body) for found in sums)

    def _find_callees(self, body: Body) -> list[Body]:
        """It, and what is inlined into it, down to the first loop. Overloads are left out."""
        merged, level = [body], [body]
        for _ in range(_MOST_LEVELS):
            if any(_LOOP.search(each.code) for each in level):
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
        ends_block = (_LOOP if levels == _MOST_LEVELS else _BRANCH).search(body.code)
        is_kept_apart = ends_block or self._macros.finds(NOINLINE, body.head)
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

    def _follow(self, body: Body, generic: bool, levels: int = _MOST_LEVELS) -> Arithmetic:
        """Follow a function's products. With `generic`, a template is used with floating point."""
        found, macros, products = Arithmetic(), self._macros, []
        is_floating = cache(partial(self._floats.are_in, body=body, generic=generic))
        for token in self._tokens(body, is_floating):
            sign, name = token.groups(b"")
            is_called = CALLED.match(body.code, token.start())
            if name and not is_called and not is_floating(b" ".join(macros.bodies(name))):
                continue
            callees = self._inlined(name, body, levels - 1) if is_called and levels else []
            multiplies = b"*" in sign or macros.finds(_MULTIPLIES, name)
            adds = sign[:1] in (b"+", b"-") or macros.may_expand_to(_PLUS, name)
            if not (multiplies or adds or any(c.sums or c.leaves_product for c in callees)):
                continue
            node = _operation_at(self._parsed(body), token.end() - 1)
            whole = _full_expression(node)
            if _is_address(node) or not (callees or is_floating(text(whole))):
                continue
            found.has_any |= multiplies or adds
            if multiplies or any(each.leaves_product for each in callees):
                products.append(node)
            if adds or any(each.sums for each in callees):
                found.sums.append(whole.end_byte)
        if products:
            self._trace(products, body, found)
        return found

    def _tokens(
        self, body: Body, is_floating: Callable[[bytes], bool]
    ) -> Iterator[re.Match[bytes]]:
        """The signs and names that may stand for floating-point arithmetic."""
        for statement in _STATEMENT.finditer(body.code):
            if is_floating(body.code) and is_floating(statement[0]):
                yield from _TOKEN.finditer(body.code, *statement.span())
                continue
            # A function of the same file may compute in what its arguments point to.
            for call in CALLED.finditer(body.code, *statement.span()):
                if any(map(self._is_straight_arithmetic, body.neighbors.get(call[1], ()))):
                    yield from _TOKEN.finditer(body.code, *call.span(1))

    def _inlined(self, name: bytes, caller: Body, levels: int) -> list[Arithmetic]:
        """That of each function which a call to this function or macro may bring in."""
        in_macro = CALLED.findall(b" ".join(self._macros.bodies(name)))
        names = {*in_macro, *(self._macros.called_by(name) or ())}
        bodies = [body for each in names for body in self._declarations.inlinable(each)]
        # A pointer or a lambda with a floating-point result may lead to anything.
        is_unseen_float = not bodies and self._floats.are_in(b"." + name, caller)
        if is_unseen_float and self._declarations.of(name).is_variable:
            return [Arithmetic(returns_product=True)]
        return [self._arithmetic(body, True, levels) for body in bodies]

    def _trace(self, products: list[Node], body: Body, found: Arithmetic) -> None:
        """Follow each product, and each read of a variable that gets one."""
        pending = [(node, node.byte_range, _full_expression(node).start_byte) for node in products]
        lent, followed = set(_LENT.findall(body.head + body.code)), set[bytes]()
        returned = set(WORD.findall(b" ".join(re.findall(rb"\breturn\b([^;]*)", body.code))))
        for node, made, born in pending:
            whole, held = _full_expression(node), made[1]
            if (holders := self._holders(node, whole)) is None:
                continue
            found.lives.append((made, (born, whole.end_byte)))
            for holder in holders:
                name = text(holder)
                if holder.type == "return_statement":
                    found.returns_product = True
                elif holder.type != "identifier" or name in self._floats.names or name in lent:
                    # What is in memory may be read under another name, so every later sum counts.
                    later = (end for end in found.sums if end > whole.end_byte)
                    found.lives += [((held, held), (held, end)) for end in later]
                    found.stores_product = True
                    found.returns_product |= not returned.isdisjoint(WORD.findall(name))
                elif name not in followed:
                    followed.add(name)
                    for read in re.compile(any_word([name])).finditer(body.code, node.end_byte):
                        reader = _node_at(self._parsed(body), read.start())
                        pending.append((reader, (held, held), held))

    def _holders(self, node: Node, whole: Node) -> list[Node] | None:
        """What gets a product: nothing if it is added at once, and None if it is never added."""
        holders: list[Node] = []
        while True:
            sign, callee = text(node, "operator"), text(node, "function")
            is_sum = sign in (b"+", b"-", b"+=", b"-=") and node.type != "unary_expression"
            if is_sum or _ADDS.search(callee):
                return holders
            if (node.type == "binary_expression" and sign not in b"*/") or self._uses_up(node):
                return holders or None
            if node.type in ("assignment_expression", "init_declarator"):
                holders.append(node.named_children[0])
            if node == whole or not node.parent:
                break
            node = node.parent
        if whole.parent and whole.parent.type == "return_statement":
            return [*holders, whole.parent]
        # With no assignment, the product may have gone to any of a call's arguments.
        return holders or [whole.child_by_field_name("arguments") or whole]

    def _uses_up(self, node: Node) -> bool:
        """Whether it makes an integer, or calls a function that the compiler cannot see into."""
        callee, declarations = text(node, "function"), self._declarations
        if _TO_INTEGER.fullmatch(text(node, "type") if node.type == "cast_expression" else callee):
            return True
        name = b"".join(WORD.findall(callee.partition(b"<")[0])[-1:])
        if not name or name in self._macros or _MULTIPLIES.search(name):
            return False
        declared = declarations.of(name)
        return bool(declared.functions) and not (declared.is_type or declarations.inlinable(name))


def _node_at(root: Node, offset: int) -> Node:
    return root.descendant_for_byte_range(offset, offset + 1) or root


def _operation_at(root: Node, offset: int) -> Node:
    """The expression of the sign at `offset`, or the call of the name there."""
    node = _node_at(root, offset)
    outer = node.parent
    while node.is_named and outer and outer.end_byte == node.end_byte:
        outer = outer.parent
    return outer if outer and (outer.type == "call_expression" or not node.is_named) else node


def _is_address(node: Node | None) -> bool:
    """Whether it is a pointer's star, or part of an index."""
    if node and node.type in _POINTERS and node.parent and node.parent.type not in _MISREAD:
        return True
    while node and not holds_expressions(node.type):
        if node.type == "subscript_argument_list":
            return True
        node = node.parent
    return False


def _full_expression(node: Node) -> Node:
    while (parent := node.parent) and not holds_expressions(parent.type):
        node = parent
    return node
