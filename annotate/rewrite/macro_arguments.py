"""What a macro does with one of its arguments, followed through the macros that it uses."""

import re
from collections.abc import Iterator
from typing import Literal

from annotate.rewrite.macros import WORD, Definition, Macros
from annotate.rewrite.source import any_word

Treatment = Literal["spelled", "prefixed", "called", "unknown"]

_UPPER_CASE = re.compile(rb"[A-Z][A-Z0-9_]+")
# libc, GLib and most test frameworks print the text of a failed check.
_CHECK = re.compile(rb"assert|^g_(?:return|warn)_")
# In GNU C, `, ## __VA_ARGS__` only drops the comma.
_STRINGIFIED_OR_PASTED = re.compile(rb"(?:(?<!#)#|[^,\s]\s*##)\s*$")
_PREFIX = re.compile(
    rb"(?:\.|->|::|\b(?!(?:return|else|do|sizeof|throw|delete|co_return|__extension__)\b)\w+)\s*$"
)
_ARGUMENTS_NEXT = re.compile(rb"[\s)]*\(")
_OPENING_OR_COMMA = re.compile(rb"(\w*)\s*\(|[,)]")


def is_spelled_like_macro(name: bytes) -> bool:
    return _UPPER_CASE.fullmatch(name) is not None


def open_calls(code: bytes, start: int, end: int) -> list[tuple[bytes, int]]:
    """Each `name(` that is still open at `end`, with the number of its current argument."""
    stack: list[tuple[bytes, int]] = []
    for token in _OPENING_OR_COMMA.finditer(code, start, end):
        if token[1] is not None:
            stack.append((token[1], 0))
        elif stack:
            name, index = stack.pop()
            stack += [(name, index + 1)] if token[0] == b"," else []
    return stack


class MacroArguments:
    def __init__(self, macros: Macros) -> None:
        self._macros = macros
        self._known: dict[tuple[bytes, int], set[Treatment]] = {}

    def treatments(self, name: bytes, index: int) -> set[Treatment]:
        """Empty for a function, and for a macro that only evaluates the argument."""
        if name not in self._macros:
            if _CHECK.search(name):
                return {"spelled"}
            is_unknown = is_spelled_like_macro(name) and name != b"AVXSCHED_CALL"
            return {"unknown"} if is_unknown else set()
        if (name, index) not in self._known:
            self._known[name, index] = set()  # A macro does not expand itself.
            definitions = self._macros.definitions(name)
            try:
                self._known[name, index] = {t for d in definitions for t in self._in(d, index)}
            except RecursionError:
                del self._known[name, index]
                raise
        return self._known[name, index]

    def _in(self, definition: Definition, index: int) -> Iterator[Treatment]:
        body = definition.body
        if not definition.parameters:
            for alias in WORD.findall(body)[-1:]:
                yield from self.treatments(alias, index)
            return
        parameters = definition.parameters[1:-1].split(b",")
        position = min(index, len(parameters) - 1)
        parameter = (WORD.findall(parameters[position]) or [b"__VA_ARGS__"])[0]
        for use in re.finditer(any_word([parameter]), body):
            before, after = body[: use.start()], body[use.end() :]
            if _STRINGIFIED_OR_PASTED.search(before) or after.lstrip().startswith(b"##"):
                yield "spelled"
            if _PREFIX.search(before) and index == position:
                yield "prefixed"
            if _ARGUMENTS_NEXT.match(after):
                yield "called"
            for callee, first in open_calls(body, 0, use.start()):
                yield from self.treatments(callee, first + index - position)
