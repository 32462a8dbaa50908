"""What macros hide. There is no build configuration, so every definition counts."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache, cached_property

from annotate.rewrite.source import mask, outline

WORD = re.compile(rb"[A-Za-z_]\w*")

_GAP = rb"(?:[ \t]|\\[ \t]*\r?\n|/\*.*?\*/)"
_DEFINITION = re.compile(
    rb"""\#%b*define%b+(\w+)(?:\\\r?\n)*(\([^)]*\))?
       ((?: [^\n\\/"]+ | \\[ \t]*\r?\n? | /\*.*?\*/ | //[^\n\\]* | "(?:[^"\\\n]|\\.)*" | [/"] )*)"""
    % (_GAP, _GAP),
    re.VERBOSE | re.DOTALL,
)
# The outline of `f(x)`, `ns::f(x)` or `(p)->ops.f(x)`.
_PLAIN_CALL = re.compile(rb"(?:\$(?:(?:\.|->)\w+)*(?:\.|->)|(?:\w*::)*)(\w+)\$")
_CAST = re.compile(rb"\((?:\s*\w+)+[\s*]*\)\s*(?=\w)")
_VOID_CAST = re.compile(rb"^\s*\(\s*void\s*\)")
_ATTRIBUTE = re.compile(rb'(?:__attribute__|__declspec)\s*\(.*\)|\[\[.*\]\]|extern\s*" "')
_PRAGMA = re.compile(rb'_Pragma\s*\(\s*" *"\s*\)')
_STATEMENT_HEAD = re.compile(rb"(?:\s*(?:for|while|if)\s*\$)+\s*")
_SPECIFIERS = {
    *b"static extern inline __inline __inline__ __forceinline _Noreturn".split(),
    *b"restrict __restrict __restrict__ __cdecl __stdcall __fastcall".split(),
}


def is_spelled_like_macro(name: bytes) -> bool:
    return re.fullmatch(rb"[A-Z][A-Z0-9_]+", name) is not None


@dataclass(frozen=True, slots=True)
class Definition:
    parameters: bytes
    """With their parentheses. Empty for an object-like macro."""
    body: bytes


class Macros:
    def __init__(self, files: Iterable[bytes]) -> None:
        self._written: dict[bytes, list[tuple[bytes, bytes]]] = defaultdict(list)
        self.definitions = cache(self._definitions)
        self.bodies = cache(self._bodies)
        self._holds = cache(lambda name, pattern: any(map(pattern.search, self.bodies(name))))
        for data in files:
            for name, parameters, body in _DEFINITION.findall(data):
                self._written[name].append((parameters, body))

    def extended(self, files: Iterable[bytes]) -> "Macros":
        both = Macros(files)
        for name, written in self._written.items():
            both._written[name][:0] = written
        return both

    def __contains__(self, name: bytes) -> bool:
        return name in self._written

    def _definitions(self, name: bytes) -> list[Definition]:
        written = dict.fromkeys(self._written.get(name, ()))
        return [Definition(mask(head), mask(body)) for head, body in written]

    def finds(self, pattern: re.Pattern[bytes], code: bytes) -> bool:
        """Whether `code` has `pattern`, itself or through a macro."""
        return bool(pattern.search(code)) or self.may_expand_to(pattern, code)

    def may_expand_to(self, pattern: re.Pattern[bytes], code: bytes) -> bool:
        """Whether a macro that `code` names has `pattern` in it, at any depth."""
        return any(self._holds(word, pattern) for word in WORD.findall(code) if word in self)

    def _bodies(self, name: bytes) -> list[bytes]:
        """Its own, and those of the macros that it uses, at any depth."""
        seen, bodies = {name}, [definition.body for definition in self.definitions(name)]
        for body in bodies:
            named = {word for word in WORD.findall(body) if word in self} - seen
            bodies += [definition.body for word in named for definition in self.definitions(word)]
            seen |= named
        return bodies

    def called_by(
        self, name: bytes, expanding: frozenset[bytes] = frozenset()
    ) -> set[bytes] | None:
        """The names that `name(...)` calls, if every definition makes it just one call."""
        if name in expanding or name not in self:
            return {name}
        names: set[bytes] = set()
        for definition in self.definitions(name):
            inner = _plain_callee(definition)
            if not inner or not (called := self.called_by(inner, expanding | {name})):
                return None
            names |= called
        return names

    def is_one_operand(self, name: bytes) -> bool:
        """Whether a macro is in parentheses, or is a name or a call. True if it is no macro."""
        bodies = (outline(d.body).strip() for d in self.definitions(name))
        return bool(self.called_by(name)) or all(body == b"$" for body in bodies)

    @cached_property
    def statement_heads(self) -> set[bytes]:
        """The macros with arguments that open a loop or an `if`."""
        return {
            name
            for name, written in self._written.items()
            if all(head and _opens_statement(body) for head, body in written)
        }

    @cached_property
    def decorations(self) -> set[bytes]:
        """The macros without arguments that stand for attributes, pragmas or nothing."""
        words = {}
        for name, written in self._written.items():
            if not any(head for head, _ in written):
                bodies = _PRAGMA.sub(b" ", b"\n".join(mask(body) for _, body in written))
                words[name] = set(_ATTRIBUTE.sub(b" ", bodies).split()) - _SPECIFIERS
        found: set[bytes] = set()
        while more := {name for name, rest in words.items() if name not in found and rest <= found}:
            found |= more
        return found


def _plain_callee(definition: Definition) -> bytes | None:
    if not definition.parameters:
        alias = re.fullmatch(rb"\s*(?:\w*::)*([A-Za-z_]\w*)\s*", definition.body)
        return alias[1] if alias else None
    body = _VOID_CAST.sub(b"", definition.body).strip()
    while body.startswith(b"(") and outline(body) == b"$":
        body = body[1:-1].strip()
        body = body[cast.end() :] if (cast := _CAST.match(body)) else body
    call = _PLAIN_CALL.fullmatch(re.sub(rb"(?<!\w)\s+|\s+(?!\w)", b"", outline(body)))
    is_plain = call and body.endswith(b")") and call[1] not in WORD.findall(definition.parameters)
    return call[1] if call and is_plain else None


def _opens_statement(body: bytes) -> bool:
    # Most macros can be ruled out before the cost of masking.
    is_likely = b"for" in body or b"while" in body or b"if" in body
    return is_likely and _STATEMENT_HEAD.fullmatch(outline(mask(body))) is not None
