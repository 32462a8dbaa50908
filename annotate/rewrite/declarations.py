"""What a name is declared to be. With no build configuration, every declaration of it counts."""

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cache, cached_property

from annotate.rewrite.bodies import NOINLINE, Bodies, Body
from annotate.rewrite.macros import WORD, Macros
from annotate.rewrite.source import (
    DIRECTIVE_LINE,
    any_word,
    outline,
    past_parentheses,
    replace_repeatedly,
)

# No declaration that matters here has more text than this before its name, or after.
_REACH = 1000
_ATTRIBUTES = re.compile(rb"\[\[.*?\]\]|\b(?:public|protected|private)\s*:", re.DOTALL)
_TEMPLATE_ARGUMENTS = re.compile(rb"(?<!<)<(?!<)[^<>]*>")
_SCOPE = re.compile(rb"(?:(?:\b\w+\s*)?::\s*)+$")
_STATEMENT_WORD = rb"\b(?:return|else|do|case|goto|new|delete|throw|if|for|while|switch|co_\w+)\b"
_NOT_A_TYPE = re.compile(rb"[-=(\[.?+/%|!^~<>,]|(?<!:):(?!:)|" + _STATEMENT_WORD)
_TYPE_KEYWORD = re.compile(rb"\b(?:struct|class|union|enum|typename|using)[\s.]+$")
_BEFORE_VARIABLE = re.compile(rb"(?:\b(?!%b)\w+|(?<!-)>)[\s*&]*$|\(\s*\*\s*$" % _STATEMENT_WORD)
_AFTER_VARIABLE = re.compile(rb"\s*(?:[;,)\[{>]|=(?!=))")
_ONE_CONDITION = re.compile(rb"}?\s*(\w+)\s+&&\s+")
_ENDS_DECLARATOR = re.compile(rb"[^;{]*[;{]?")
# A body follows, or the parameters of an old-style definition.
_HAS_BODY = re.compile(rb"\{$|\)\s*(?!__)\w+[\s*]+\w+")
_ALIAS = re.compile(rb"using\s+(\w+)\s*=([^;]*);|typedef([^;{]*?\b(\w+)\s*(?:__attr[^;]*)?);")
# A free `operator,` that takes any left operand.
_GREEDY_COMMA = re.compile(rb"operator\s*,\s*\(\s*(?:const\s+)?(\w+)(?:\s+const)?[\s&]*\w*\s*,")


@dataclass(frozen=True, slots=True)
class FunctionDeclaration:
    head: bytes
    """The text before the name."""
    tail: bytes
    """The text after the name, through the `;` or `{`."""

    @property
    def has_body(self) -> bool:
        return bool(_HAS_BODY.search(self.tail) or re.search(rb"\bstatic\b|inline", self.head))

    @property
    def without_parameters(self) -> bytes:
        """Their names and attributes say nothing of the function."""
        return self.head + b" " + self.tail[past_parentheses(self.tail, 0) or len(self.tail) :]

    @property
    def result(self) -> bytes:
        return self.tail.partition(b"->")[2].rstrip(b";{") or self.head


@dataclass(frozen=True, slots=True)
class Declared:
    functions: tuple[FunctionDeclaration, ...]
    is_type: bool
    is_tag: bool
    """It follows `struct` or the like, which in C makes it no type by itself."""
    is_variable: bool

    def __bool__(self) -> bool:
        return bool(self.functions) or self.is_type or self.is_tag or self.is_variable


@dataclass(eq=False)
class Declarations:
    own_code_with: Callable[[bytes], list[bytes]]
    """The masked text of each of the tree's files that holds a word."""
    outside: list[bytes]
    """That of the headers that the tree includes."""
    macros: Macros
    unread: Sequence[str]
    """The headers that could not be found, and so may declare or define any name."""
    symbols: Mapping[str, bool]
    """The names that a recorded build shows to be functions, and whether it may inline each."""

    def __post_init__(self) -> None:
        self.bodies_in, self.inlinable = cache(Bodies), cache(self._inlinable)
        self.of, self.says, self.returns = cache(self._of), cache(self._says), cache(self._returns)
        self._aliases = cache(self._find_aliases)

    def code_with(self, word: bytes) -> list[bytes]:
        return [*self.own_code_with(word), *(code for code in self.outside if word in code)]

    def _of(self, name: bytes, *, with_functions: bool = True) -> Declared:
        functions: dict[FunctionDeclaration, None] = {}
        is_type = is_tag = is_variable = False
        for head, after in self._mentions(name):
            near = head[-60:]
            if after.lstrip().startswith(b"("):
                if with_functions and _is_result_type(head) and not self._is_condition(head):
                    tail = _ENDS_DECLARATOR.findall(after)[0]
                    functions[FunctionDeclaration(head, tail)] = None
                    is_type |= b"typedef" in head
            elif keyword := _TYPE_KEYWORD.search(near):
                is_tag |= not after.lstrip().startswith(b"::") and keyword[0][:5] != b"using"
                is_type |= keyword[0][:5] == b"using" and after.lstrip().startswith(b"=")
            elif _AFTER_VARIABLE.match(after) and _BEFORE_VARIABLE.search(near):
                is_typedef = b"typedef" in head and head.count(b"(") <= near.endswith(b"(*")
                # As in `class EXPORT Widget {`.
                is_tag |= after.lstrip()[:1] == b"{" and bool(re.search(rb"class|struct", near))
                is_type, is_variable = is_type or is_typedef, is_variable or not is_typedef
            # As in `typedef struct {...} name;`.
            is_type |= head.strip() == b"}" and after.lstrip().startswith(b";")
        if name.decode(errors="replace") in self.symbols:
            functions[FunctionDeclaration(b"", b"")] = None
        return Declared(tuple(functions), is_type, is_tag, is_variable)

    def _inlinable(self, name: bytes) -> list[Body]:
        """The function's definitions in any file, since a link-time optimizer sees them all."""
        files = map(self.bodies_in, self.code_with(name))
        bodies = [body for file in files for body in file.by_name.get(name, ())]
        if len(bodies) == 1 and not bodies[0].is_local and self.says(name, NOINLINE):
            return []
        return [body for body in bodies if not self.macros.finds(NOINLINE, body.head)]

    def _is_condition(self, head: bytes) -> bool:
        """`ok && f(x);` has the shape of `T &&f(x);`."""
        found = _ONE_CONDITION.fullmatch(head)
        operand = found and self.of(found[1], with_functions=False)
        return bool(operand and operand.is_variable and not (operand.is_type or operand.is_tag))

    def _says(self, name: bytes, pattern: re.Pattern[bytes]) -> bool:
        """Whether a declaration of the function has `pattern`, itself or through a macro."""
        texts = (f.without_parameters for f in self.of(name).functions)
        return any(self.macros.finds(pattern, text) for text in texts)

    def _returns(self, name: bytes, pattern: re.Pattern[bytes]) -> bool:
        """Whether the function's result type has `pattern`, itself or through an alias."""
        results = (_SCOPE.sub(b"", f.result) for f in self.of(name).functions)
        aliases = self._aliases(pattern)
        return any(pattern.search(r) or aliases & {*WORD.findall(r)[-1:]} for r in results)

    def _find_aliases(self, pattern: re.Pattern[bytes]) -> set[bytes]:
        codes = {*self.code_with(b"typedef"), *self.code_with(b"using")}
        found = (alias for code in codes for alias in _ALIAS.findall(code))
        return {new or old for new, means, whole, old in found if pattern.search(means or whole)}

    @cached_property
    def has_greedy_comma(self) -> bool:
        return any(
            re.search(rb"(?:class|typename)\s+%b\b[^;{}]*$" % found[1], _before(code, found))
            for code in self.code_with(b"operator")
            for found in _GREEDY_COMMA.finditer(code)
        )

    def _mentions(self, name: bytes) -> Iterator[tuple[bytes, bytes]]:
        """The text from the start of the statement up to each mention, and the text after it."""
        pattern = re.compile(any_word([name]))
        for code in self.code_with(name):
            for found in pattern.finditer(code):
                before = _before(code, found)
                if before.rpartition(b"\n")[2].lstrip().startswith(b"#"):
                    continue
                before = DIRECTIVE_LINE.sub(b";", before) if b"#" in before else before
                start = max(before.rfind(b";") + 1, before.rfind(b"{") + 1, before.rfind(b"}"))
                yield before[start:], code[found.end() : found.end() + _REACH]


def _before(code: bytes, found: re.Match[bytes]) -> bytes:
    return code[max(found.start() - _REACH, 0) : found.start()]


def _is_result_type(head: bytes) -> bool:
    """Whether a name with parentheses is declared after this text, and not called."""
    if not head.strip() or head.rstrip().endswith((b".", b"->", b"(", b"=", b",")):
        return False
    shape = outline(_ATTRIBUTES.sub(b" ", head.removeprefix(b"}")))
    shape = replace_repeatedly(_TEMPLATE_ARGUMENTS, b"", shape)
    shape = _SCOPE.sub(b"", shape[-200:]).rstrip()
    # `API(int) f(void);` starts its line, and `EACH(item) f(item);` is indented.
    is_under_macro = shape.endswith(b"$") and head.rpartition(b"\n")[2][:1].isspace()
    return bool(shape.strip(b"*& \t\r\n")) and not is_under_macro and not _NOT_A_TYPE.search(shape)
