"""Follows the results of floating-point multiplications through a function's text.

Such a result is a *product* until it is added to something, compared or made an integer. In the
text that is worked on here, `@` stands for a value that may be one.
"""

import re
from functools import cache

from annotate.rewrite.bodies import CALLED, Body, statements
from annotate.rewrite.declarations import Declarations
from annotate.rewrite.floats import LITERAL, Floats
from annotate.rewrite.macros import WORD
from annotate.rewrite.source import past_parentheses, replace_repeatedly

# How many levels of inlining are followed.
MOST_LEVELS = 4
# Stands for the call that is to be marked.
THE_CALL = b"AVXSCHED_CALL"
# Besides variables, these may hold a product.
RESULT, MEMORY = b"<result>", b"<memory>"

_NO_ARITHMETIC = re.compile(rb"sizeof\s*\([^()]*\)|\+\+|--|::|<[\w\s:,*]*>|\[[^\[\]]*\]")
_GROUP = re.compile(rb"(@|\b\w+|)\s*\(([^()]*)\)")
_PRODUCT = re.compile(rb"@|[\w)]\s*\*[-\s*]*[\w(@]|\*=|_mul_[ps][sdh]\b|\bpow[fl]?\b")
# Where declarations may be too, a pointer's star is told apart by the space on one side of it.
TIMES = re.compile(rb"[\w)](?:\*|\s+\*\s+)[-\w(*]|\*=|_mul_[ps][sdh]\b")
_USED_UP = re.compile(rb"[\w@]\s*[-+<>]")
_TO_INTEGER = re.compile(rb"[(<](?:unsigned|int|long|size_t|u?int\d+_t)[\w ]*[)>]\s*\(")
ASSIGNMENT = re.compile(rb"(?<![=!<>])=(?!=)|\breturn\b")
_KEYWORDS = set(b"if else case const auto".split())


class Products:
    def __init__(self, declarations: Declarations, floats: Floats) -> None:
        self._declarations = declarations
        self._floats = floats
        self.left_by = cache(self._left_by)

    def _left_by(self, body: Body, generic: bool, levels: int = MOST_LEVELS) -> set[bytes]:
        """Which of RESULT and MEMORY a function may leave a product in."""
        return self.holders(body, body.code, generic, levels) & {RESULT, MEMORY}

    def holders(
        self, body: Body, code: bytes, generic: bool, levels: int = MOST_LEVELS
    ) -> set[bytes]:
        """What `code`, a part of `body`, may leave a product in."""
        floats, holders = self._floats, set[bytes]()
        floating = (s for s in statements(code) if floats.are_in(s, body, generic=generic))
        for part in (part for statement in floating for part in _between_commas(statement)):
            *targets, value = ASSIGNMENT.split(part.replace(b"*=", b"= @ * "))
            is_sum = targets and targets[-1].endswith((b"+", b"-"))
            if is_sum or not (targets or b"(" in part):
                continue
            text = replace_repeatedly(_GROUP, self._operand, self._tagged(value, holders, levels))
            if not _is_product(text):
                continue
            if re.search(rb"\breturn\b", part):
                holders.add(RESULT)
                continue
            # With no assignment, the product may have gone to any of a call's arguments.
            target = b" ".join(targets) or part
            names = set(WORD.findall(plain(target))) - floats.types - _KEYWORDS
            is_local = re.fullmatch(rb"[\w\s]+", target) and not names & floats.names
            holders |= names if is_local and b"&" not in body.head else {*names, MEMORY}
        return holders

    def are_in(self, code: bytes, holders: set[bytes]) -> bool:
        """Whether an expression makes or reads a product, be it added to something or not."""
        return bool(_PRODUCT.search(self._tagged(code, holders, MOST_LEVELS)))

    def _tagged(self, code: bytes, holders: set[bytes], levels: int) -> bytes:
        """With `@` for each variable, macro and function that may give a product."""
        macros, called = self._declarations.macros, set(CALLED.findall(code))

        def tag(found: re.Match[bytes]) -> bytes:
            name = found[0]
            bodies = self._declarations.inlinable(name) if levels and name in called else ()
            gives_product = (
                name in holders
                or _PRODUCT.search(name)
                or macros.may_expand_to(TIMES, name)
                or any(self.left_by(body, True, levels - 1) for body in bodies)
            )
            return b"@" if gives_product else name

        return WORD.sub(tag, plain(_without_conversions(code)))

    def _operand(self, group: re.Match[bytes]) -> bytes:
        """What a call or a pair of parentheses comes to: a product, or some other value."""
        name, inside = group.groups()
        passes = _is_product(inside) and not self._uses_up_arguments(name)
        return b" @" if name == b"@" or passes else b" value"

    def _uses_up_arguments(self, name: bytes) -> bool:
        if re.search(rb"_(?:add|sub|fn?m(?:add|sub))_[ps][sdh]$", name):
            return True
        declarations = self._declarations
        return bool(name and declarations.of(name).functions and not declarations.inlinable(name))


def plain(code: bytes) -> bytes:
    """Without the signs that look like arithmetic on its values, but are none."""
    return replace_repeatedly(_NO_ARITHMETIC, b" ", LITERAL.sub(b"1", code).replace(b"->", b"."))


def _is_product(value: bytes) -> bool:
    choices = re.split(rb"[?:,]", value)
    return any(_PRODUCT.search(choice) and not _USED_UP.search(choice) for choice in choices)


def _without_conversions(code: bytes) -> bytes:
    """What has become an integer is no longer a product."""
    for cast in reversed(list(_TO_INTEGER.finditer(code))):
        end = past_parentheses(code, cast.end() - 1) or len(code)
        if THE_CALL not in code[cast.end() : end]:
            code = code[: cast.start()] + b" 1".ljust(end - cast.start()) + code[end:]
    return code


def _between_commas(statement: bytes) -> list[bytes]:
    parts: list[bytes] = []
    for piece in statement.split(b","):
        is_inside = parts and parts[-1].count(b"(") > parts[-1].count(b")")
        parts.append(parts.pop() + b"," + piece if is_inside else piece)
    return parts
