"""What macros hide. There is no build configuration, so every definition counts."""

import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import cache, cached_property
from typing import NamedTuple

from annotate.rewrite.source import WORD, any_word, mask, outline

CALLS_IT = "which calls it"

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

# Their parentheses hold plain values.
_KEYWORDS = {
    *b"if while for switch return else do case throw delete new co_return co_await".split(),
    *b"co_yield and or not catch operator sizeof typeof __typeof__ __typeof decltype".split(),
    *b"void bool char short int long unsigned signed float double __extension__".split(),
    *b"_Generic __builtin_expect asm __asm__ volatile __volatile__".split(),
    *b"constexpr mutable".split(),
}
_OPENING_OR_COMMA = re.compile(rb"[(),]")
# For text that is read backward, where a search from its end would be slow.
_NAME_BACKWARD = re.compile(rb"([\w$\x80-\xff]*)\s*(\.|>-|::|##)?")
_LONGEST_NAME = 200
# Where a macro's parameter is an operand. In GNU C, `, ## __VA_ARGS__` only drops the comma.
_BEFORE_VALUE = re.compile(
    rb"(?:^|[-+/%|^~!=<?(\[{};,)]|(?<!-)>|(?<![:%]):|&&|[()]\s*[*&]|,\s*##"
    rb"|\b(?:return|else|do|throw))\s*$"
)
_AFTER_VALUE = re.compile(rb"\s*(?!%:)(?:$|[-+*/%&|^!=<>?)\[\]};,.]|:(?!:))")
_ARGUMENTS_NEXT = re.compile(rb"[\s)]*\(")


def is_spelled_like_macro(name: bytes) -> bool:
    return re.fullmatch(rb"[A-Z][A-Z0-9_]+", name) is not None


class Definition(NamedTuple):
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


class Opening(NamedTuple):
    """A parenthesis that is still open."""

    name: bytes
    """What it follows: empty for an operator, and the first name in `a(x)(`."""
    argument: int
    """The number of its current argument."""
    prefix: bytes
    """`.`, `->`, `::` or `##` before the name, or `)` in `a(x)(`."""


class Parentheses:
    """Reads them from the text, since a parser takes a macro's arguments for anything."""

    def __init__(self, code: bytes) -> None:
        self._code = code
        self._offset = 0
        self._open: list[list[int]] = []
        self._opened_at: dict[int, int] = {}

    def open_at(self, offset: int) -> list[Opening]:
        if offset < self._offset:
            self._offset, self._open = 0, []
        for token in _OPENING_OR_COMMA.finditer(self._code, self._offset, offset):
            if token[0] == b"(":
                self._open.append([token.start(), 0])
            elif self._open and token[0] == b",":
                self._open[-1][1] += 1
            elif self._open:
                self._opened_at[token.end()] = self._open.pop()[0]
        self._offset = offset
        return [self._opening(start, index) for start, index in self._open]

    def _opening(self, start: int, index: int) -> Opening:
        end = start
        while end and self._code[end - 1 : end].isspace():
            end -= 1
        if end in self._opened_at:
            return self._opening(self._opened_at[end], index)._replace(prefix=b")")
        found = _NAME_BACKWARD.match(self._code[max(end - _LONGEST_NAME, 0) : end][::-1])
        name, prefix = (part[::-1] for part in found.groups(b"")) if found else (b"", b"")
        return Opening(name, index, prefix)


class Arguments:
    """Whether a call may stand between a name's parentheses: only if it is just a value there."""

    def __init__(self, macros: Macros, is_declared: Callable[[bytes], object]) -> None:
        self._macros = macros
        self._is_declared = is_declared
        self.doubts = cache(lambda opening: list(self._doubts(opening, (), set())))
        """Empty for a function, and for a macro that only evaluates the argument."""

    def _doubts(
        self, opening: Opening, parameters: Collection[bytes], seen: set[Opening]
    ) -> Iterator[str]:
        name, index, prefix = opening
        definitions = self._macros.definitions(name)
        is_keyword = name in _KEYWORDS and not any(each.parameters for each in definitions)
        if not name or name == b"AVXSCHED_CALL" or is_keyword:
            return
        if name in parameters or prefix == b"##" or (prefix == b")" and definitions):
            yield "which hands it to a name that is only known once macros are expanded"
        elif not (definitions or prefix in (b".", b"->", b"::") or self._is_declared(name)):
            yield f"and {name.decode(errors='replace')} may be a macro from outside the tree"
        elif opening not in seen:
            seen.add(opening)
            for definition in definitions:
                yield from self._doubts_in(definition, index, seen)

    def _doubts_in(self, definition: Definition, index: int, seen: set[Opening]) -> Iterator[str]:
        body = definition.body
        if not definition.parameters:
            # An alias: the arguments follow whatever it stands for.
            *unclosed, opening = Parentheses(body + b"(").open_at(len(body) + 1)
            if unclosed or not body.strip():
                yield "which is a macro for more than a name"
            yield from self._doubts(opening._replace(argument=index), (), seen)
            return
        written = definition.parameters[1:-1].split(b",")
        parameters = [(WORD.findall(each) or [b"__VA_ARGS__"])[0] for each in written]
        parentheses = Parentheses(body)
        for use in re.finditer(any_word([parameters[min(index, len(parameters) - 1)]]), body):
            before, after = body[: use.start()], body[use.end() :]
            if _ARGUMENTS_NEXT.match(after):
                yield CALLS_IT
            if not (_BEFORE_VALUE.search(before[-_LONGEST_NAME:]) and _AFTER_VALUE.match(after)):
                yield "which uses its spelling, or joins it to other code"
            for opening in parentheses.open_at(use.start()):
                # The arguments before it may expand to several, which moves it to the right.
                others = self._macros.definitions(opening.name)
                last = max([opening.argument, *(each.parameters.count(b",") for each in others)])
                for argument in range(opening.argument, last + 1):
                    yield from self._doubts(opening._replace(argument=argument), parameters, seen)
