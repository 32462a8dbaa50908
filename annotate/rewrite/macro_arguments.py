"""Whether a call may stand between a name's parentheses: only if it is shown to be just a value."""

import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from annotate.rewrite.declarations import Declarations
from annotate.rewrite.macros import WORD, Definition
from annotate.rewrite.source import any_word

CALLS_IT = "which calls it"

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


class MacroArguments:
    def __init__(self, declarations: Declarations) -> None:
        self._declarations = declarations
        self._macros = declarations.macros
        self._known: dict[tuple[bytes, int], list[str]] = {}

    def doubts(self, opening: Opening, parameters: Collection[bytes] = ()) -> list[str]:
        """Empty for a function, and for a macro that only evaluates the argument."""
        name, index, prefix = opening
        is_redefined = any(each.parameters for each in self._macros.definitions(name))
        if not name or name == b"AVXSCHED_CALL" or (name in _KEYWORDS and not is_redefined):
            return []
        if name in parameters or prefix == b"##" or (prefix == b")" and name in self._macros):
            return ["which hands it to a name that is only known once macros are expanded"]
        if name not in self._macros:
            is_function = prefix in (b".", b"->", b"::") or self._declarations.of(name)
            shown = name.decode(errors="replace")
            return [] if is_function else [f"and {shown} may be a macro from outside the tree"]
        if (name, index) not in self._known:
            self._known[name, index] = []  # A macro does not expand itself.
            try:
                found = [
                    d for each in self._macros.definitions(name) for d in self._in(each, index)
                ]
            except RecursionError:
                del self._known[name, index]
                raise
            self._known[name, index] = list(dict.fromkeys(found))
        return self._known[name, index]

    def _in(self, definition: Definition, index: int) -> Iterator[str]:
        body = definition.body
        if not definition.parameters:
            # An alias: the arguments follow whatever it stands for.
            alias = body + b"("
            *unclosed, opening = Parentheses(alias).open_at(len(alias))
            if unclosed or not body.strip():
                yield "which is a macro for more than a name"
            yield from self.doubts(opening._replace(argument=index))
            return
        written = definition.parameters[1:-1].split(b",")
        parameters = [(WORD.findall(each) or [b"__VA_ARGS__"])[0] for each in written]
        position = min(index, len(parameters) - 1)
        parentheses = Parentheses(body)
        for use in re.finditer(any_word([parameters[position]]), body):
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
                    yield from self.doubts(opening._replace(argument=argument), parameters)
