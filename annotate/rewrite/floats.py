"""Which code may compute with floating point, going by the types that names are declared with."""

import re
from collections.abc import Iterable
from functools import cache

from annotate.rewrite.bodies import Body
from annotate.rewrite.declarations import Declarations
from annotate.rewrite.macros import WORD
from annotate.rewrite.source import any_word, outline

_LITERAL = re.compile(rb"(?<![\w.])(?:\d+\.|\.\d|\d+[eE])")
_ONLY_IN_CPP = re.compile(any_word([b"class", b"operator"]))
_BUILT_IN = b"float double _Float16 __m128 __m128d __m256 __m256d __m512 __m512d __m512h".split()
# No declaration that matters here has more text than this before its type.
_REACH = 300


class Floats:
    def __init__(self, declarations: Declarations) -> None:
        self._types: set[bytes] = set()
        self.names: set[bytes] = set()
        """The globals, functions and fields of those types. A field in C has a dot in front."""
        self._macros = declarations.macros
        self._locals = cache(self._find_locals)
        self._has_any = cache(lambda body: self._mentions(body.head + body.code, ()))
        self._is_cpp = cache(lambda code: b"::" in code or bool(_ONLY_IN_CPP.search(code)))
        new = set(_BUILT_IN)
        while new:
            self._types |= new
            known, pattern = set(self._types), re.compile(any_word(new))
            own = {code for word in new for code in declarations.own_code_with(word)}
            for code in {*own, *declarations.outside}:
                for use in pattern.finditer(code):
                    if not declarations.bodies_in(code).around(use.start()):
                        self._add_declared(code, use, is_own=code in own)
            new = self._types - known
        self._local_type = re.compile(any_word({*self._types, b"auto"}))

    def are_in(self, code: bytes, body: Body, *, generic: bool = False) -> bool:
        """`code` is a part of `body`. With `generic`, all of a template's code counts."""
        if generic and re.search(rb"\b(?:template|auto)\b", body.head):
            return True
        return self._has_any(body) and (
            code is body.code or self._mentions(code, self._locals(body))
        )

    def _mentions(self, code: bytes, variables: Iterable[bytes]) -> bool:
        words = set(WORD.findall(re.sub(rb"sizeof\s*\([^()]*\)", b"", code)))
        words.update(b"." + field for field in re.findall(rb"(?:\.|->)\s*(\w+)", code))
        named = (self._types, self.names, variables)
        return not all(map(words.isdisjoint, named)) or self._macros.finds(_LITERAL, code)

    def _find_locals(self, body: Body) -> set[bytes]:
        found: set[bytes] = set()
        for use in self._local_type.finditer(code := body.head + b";" + body.code):
            rest = code[use.end() : code.find(b";", use.end())]
            if use[0] != b"auto" or self._mentions(rest, found):
                found |= _declared(rest)
        return found

    def _add_declared(self, code: bytes, use: re.Match[bytes], *, is_own: bool) -> None:
        start, is_cpp = use.start(), self._is_cpp(code)
        line = code[code.rfind(b"\n", 0, start) + 1 : start]
        is_indented = line[:1].isspace()
        # A library's members, such as `value_type` and `max`, would take in every name.
        if is_cpp and is_indented and not is_own and b"extern" not in line:
            return
        near = code[max(start - _REACH, 0) : start]
        before = near[max(map(near.rfind, b";{}")) + 1 :]
        after = re.split(rb"[;{]", code[use.end() : use.end() + _REACH], maxsplit=1)[0]
        is_parameter = before.count(b"(") > before.count(b")") or b")" in outline(after)
        if alias := re.fullmatch(rb"\s*(?:#\s*define\s+(\w+)\s[\w \t]*|using\s+(\w+)\s*=.*)", line):
            self._types.add(alias[1] or alias[2])
        elif not is_parameter and not line.lstrip().startswith(b"#"):
            is_in_braces = code.rfind(b"{", 0, start) > code.rfind(b"}", 0, start)
            dot = b"." if is_own and not is_cpp and is_in_braces and is_indented else b""
            if b"typedef" in before:
                self._types |= _declared(after)
            else:
                self.names |= {dot + name for name in _declared(after)}
            # A class's own arithmetic is written with the same signs.
            if is_own and is_cpp and re.search(rb"operator\s*\*", code):
                self._types.update(re.findall(rb"(?:struct|class)\s+(\w+)[^;{}()]*\{[^{}]*$", near))


def _declared(after_type: bytes) -> set[bytes]:
    """The name of each declarator, up to the next parameter."""
    shape = outline(
        re.sub(rb"\(\s*\*\s*(?:const\b\s*)?(\w+)\s*\)|__attribute__", rb" \1", after_type)
    )
    own = re.split(rb"\)|,\s*[\w:<>]+[\s*&]+\w", shape, maxsplit=1)[0]
    declarators = (re.split(rb"[=$]|\s:\s", part)[0] for part in own.split(b","))
    return {name for declarator in declarators for name in WORD.findall(declarator)[-1:]}
