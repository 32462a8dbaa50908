"""What the tree's macros hide. There is no build configuration, so every definition counts."""

import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property

from annotate.rewrite.source import mask, outline

JUMPS = re.compile(rb"\b(?:return|goto|break|continue)\b")
COMPOUND_LITERAL = re.compile(rb"(?<![\w\s])\s*\([^(){};]*\)\s*\{|^\s*\([^(){};]*\)\s*\{")
WORD = re.compile(rb"[A-Za-z_]\w*")

_DEFINITION = re.compile(
    rb"#[ \t]*define[ \t]+(\w+)(\([^)]*\))?([^\n\\]*(?:\\[ \t]*\r?\n?[^\n\\]*)*)",
)
# An outline with only casts, names, member accesses and brackets.
_ONE_OPERAND = re.compile(
    rb"""(?:\s|\$|::|__extension__\b)*
       (?: \$ | (?!(?:do|if|for|while|switch|return|goto|new|throw)\b) \w+ )
       (?: \s | \$ | (?:\.|->|::|\#\#) \s* \w+ | <[\w\s,:*]*>(?=\s*[$:]) )*""",
    re.VERBOSE,
)
# An outline of a function's call or of a lone name, perhaps behind casts.
_CALL_OR_NAME = re.compile(rb"[\s$]*(?!_Generic\b|__builtin_choose_expr\b)(\w+)\s*(\$?)")
_ATTRIBUTE = re.compile(rb'(?:__attribute__|__declspec)\s*\(.*\)|\[\[.*\]\]|extern\s*" "')
_PRAGMA = re.compile(rb'_Pragma\s*\(\s*" *"\s*\)')
_STATEMENT_HEAD = re.compile(rb"(?:\s*(?:for|while|if)\s*\$)+\s*")
_SPECIFIERS = {
    *b"static extern inline __inline __inline__ __forceinline _Noreturn".split(),
    *b"restrict __restrict __restrict__ __cdecl __stdcall __fastcall".split(),
}


@dataclass(frozen=True, slots=True)
class Definition:
    parameters: bytes
    """With their parentheses. Empty for an object-like macro."""
    body: bytes


class Macros:
    def __init__(self, files: Iterable[bytes]) -> None:
        self._written: dict[bytes, list[tuple[bytes, bytes]]] = defaultdict(list)
        self._masked: dict[bytes, list[Definition]] = {}
        self._answers: dict[tuple[bytes, re.Pattern[bytes]], bool] = {}
        for data in files:
            for name, parameters, body in _DEFINITION.findall(data):
                self._written[name].append((parameters, body))

    def __contains__(self, name: bytes) -> bool:
        return name in self._written

    def definitions(self, name: bytes) -> list[Definition]:
        if name not in self._masked:
            written = dict.fromkeys(self._written.get(name, ()))
            self._masked[name] = [Definition(mask(head), mask(body)) for head, body in written]
        return self._masked[name]

    def may_expand_to(self, pattern: re.Pattern[bytes], code: bytes) -> bool:
        """Whether a macro that `code` names has `pattern` in it, at any depth."""
        return any(self._holds(word, pattern) for word in WORD.findall(code) if word in self)

    def _holds(self, name: bytes, pattern: re.Pattern[bytes]) -> bool:
        if (name, pattern) not in self._answers:
            seen, pending, found = {name}, [name], False
            while pending and not found:
                bodies = [definition.body for definition in self.definitions(pending.pop())]
                found = any(map(pattern.search, bodies))
                named = {word for word in WORD.findall(b" ".join(bodies)) if word in self}
                pending += named - seen
                seen |= named
            self._answers[name, pattern] = found
        return self._answers[name, pattern]

    def is_one_operand(self, name: bytes, expanding: frozenset[bytes] = frozenset()) -> bool:
        """Whether parentheses around a use of `name` change nothing. True if it is no macro."""
        for definition in () if name in expanding else self.definitions(name):
            shape = outline(definition.body)
            if definition.body.lstrip().startswith(b"{") or not _ONE_OPERAND.fullmatch(shape):
                return False
            if not all(self.is_one_operand(w, expanding | {name}) for w in WORD.findall(shape)):
                return False
        return True

    def may_name_object(self, name: bytes, expanding: frozenset[bytes] = frozenset()) -> bool:
        """Whether a use of `name` may be an lvalue in C, as a function's call never is."""
        for definition in () if name in expanding else self.definitions(name):
            body = definition.body.replace(b"\\", b" ").strip()
            while body.startswith(b"(") and outline(body).strip() == b"$":
                body = body[1:-1].strip()
            shape = _CALL_OR_NAME.fullmatch(outline(body).strip())
            if not shape or shape[1] in WORD.findall(definition.parameters):
                return True
            is_call = bool(shape[2]) and body.endswith(b")")
            is_alias = not (shape[2] or definition.parameters)
            if not (is_call or is_alias) or self.may_name_object(shape[1], expanding | {name}):
                return True
        return False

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


def _opens_statement(body: bytes) -> bool:
    # Most macros can be ruled out before the cost of masking.
    is_likely = b"for" in body or b"while" in body or b"if" in body
    return is_likely and _STATEMENT_HEAD.fullmatch(outline(mask(body))) is not None
