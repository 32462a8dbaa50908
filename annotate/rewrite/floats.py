"""Which code may compute with floating point, going by the types that names are declared with."""

import re
from collections.abc import Iterable
from functools import cache

from annotate.rewrite.bodies import Body, statements
from annotate.rewrite.declarations import Declarations
from annotate.rewrite.macros import WORD
from annotate.rewrite.source import any_word, outline

LITERAL = re.compile(rb"(?<![\w.])(?:\d+\.\d*|\.\d+|\d+(?=[eE]))(?:[eE][-+]?\d+)?\w*")

_BUILT_IN = b"float double _Float16 __m128 __m128d __m256 __m256d __m512 __m512d __m512h".split()
# No declaration that matters here has more text than this before its type, or after.
_REACH = 300


class Floats:
    def __init__(self, declarations: Declarations) -> None:
        self.types: set[bytes] = set()
        self.names: set[bytes] = set()
        """The fields, globals and functions that are declared with one of `types`.

        A field of a C struct is here with a dot in front.
        """
        self._macros = declarations.macros
        self._locals = cache(self._find_locals)
        self._has_any = cache(lambda body: self._mentions(body.head + body.code, ()))
        self._part_has_any = cache(lambda code, body: self._mentions(code, self._locals(body)))
        new = set(_BUILT_IN)
        while new:
            self.types |= new
            known, pattern = set(self.types), re.compile(any_word(new))
            own = {code for word in new for code in declarations.code_with(word, outside=False)}
            for code in {code for word in new for code in declarations.code_with(word)}:
                is_cpp = bool(re.search(rb"\b(?:class|operator)\b|::", code))
                for use in pattern.finditer(code):
                    if not declarations.bodies_in(code).around(use.start()):
                        self._add_declared(code, use, is_cpp=is_cpp, is_own=code in own)
            new = self.types - known

    def are_in(self, code: bytes, body: Body, *, generic: bool = False) -> bool:
        """`code` is a part of `body`. With `generic`, all of a template's code counts."""
        if generic and re.search(rb"\b(?:template|auto)\b", body.head):
            return True
        return self._has_any(body) and (code is body.code or self._part_has_any(code, body))

    def _mentions(self, code: bytes, variables: Iterable[bytes]) -> bool:
        words = set(WORD.findall(re.sub(rb"sizeof\s*\([^()]*\)", b"", code)))
        words.update(b"." + field for field in re.findall(rb"(?:\.|->)\s*(\w+)", code))
        named = (self.types, self.names, variables)
        return not all(map(words.isdisjoint, named)) or self._macros.finds(LITERAL, code)

    def _find_locals(self, body: Body) -> set[bytes]:
        parameters = re.split(rb"[(),]", re.sub(rb"<([^<>,]*)[^<>]*>", rb" \1 ", body.head))
        found: set[bytes] = set()
        for declaration in (*parameters, *statements(re.sub(rb"\bfor\s*\(", b";", body.code))):
            words = set(WORD.findall(outline(declaration).partition(b"=")[0]))
            if b"auto" in words:
                is_floating = self._mentions(declaration, found)
            else:
                is_floating = not words.isdisjoint(self.types)
            if is_floating:
                found |= _declared(declaration)
        return found

    def _add_declared(
        self, code: bytes, use: re.Match[bytes], *, is_cpp: bool, is_own: bool
    ) -> None:
        start = use.start()
        near = code[max(start - _REACH, 0) : start]
        before = near[max(map(near.rfind, b";{}")) + 1 :]
        after = re.split(rb"[;{]", code[use.end() : use.end() + _REACH])[0]
        line = code[code.rfind(b"\n", 0, start) + 1 : start].lstrip()
        is_parameter = before.count(b"(") > before.count(b")") or b")" in outline(after)
        # A library's members, such as `value_type` and `max`, would take in every name.
        if not is_own and is_cpp and code[start - len(line) - 1] != ord("\n"):
            return
        if alias := re.fullmatch(rb"#\s*define\s+(\w+)\s[\w \t]*|using\s+(\w+)\s*=.*", line):
            self.types.add(alias[1] or alias[2])
        elif not is_parameter and not line.startswith(b"#"):
            is_c_field = (
                is_own and not is_cpp and code.count(b"{", 0, start) > code.count(b"}", 0, start)
            )
            if b"typedef" in before:
                self.types |= _declared(after)
            else:
                self.names |= {b"." * is_c_field + name for name in _declared(after)}
            # A class's own arithmetic is written with the same signs.
            if is_own and is_cpp and re.search(rb"operator\s*\*", code):
                self.types.update(re.findall(rb"(?:struct|class)\s+(\w+)[^;{}()]*\{[^{}]*$", near))


def _declared(declaration: bytes) -> set[bytes]:
    """The last name of each declarator."""
    text = re.sub(rb"\(\s*\*\s*(\w+)\s*\)|__attribute__", rb" \1", declaration)
    declarators = (re.split(rb"[=$]|\s:\s", part)[0] for part in outline(text).split(b","))
    return {name for declarator in declarators for name in WORD.findall(declarator)[-1:]}
