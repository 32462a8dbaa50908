"""What a name is declared to be. With no build configuration, every declaration of it counts."""

import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property

from annotate.rewrite.macros import Macros
from annotate.rewrite.source import BRACE, DIRECTIVE_LINE, WORD, any_word, outline, past_parentheses

CALLED = re.compile(rb"\b(\w+)\s*(?:<[\w\s:,*]*>\s*)?\(")
NOINLINE = re.compile(rb"noinline|noipa|target_clones")

# The outline of a function's head: its name and parameters, and then no initializer.
_HEAD = re.compile(rb"\b(?!__attr|_Pragma|alignas|decltype)(operator\W+|\w+\s*)\$[^=]*$")
_CLASS = re.compile(rb"\b(?:class|struct|union|enum|namespace)\b[^$]*(?:\$\s*\w[^$]*)?$")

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

_FLOAT_LITERAL = re.compile(rb"(?<![\w.])(?:\d+\.|\.\d|\d+[eE])")
_ONLY_IN_CPP = re.compile(any_word([b"class", b"operator"]))
_FLOATS = b"float double _Float16 __m128 __m128d __m256 __m256d __m512 __m512d __m512h".split()
# The same as _REACH, around a floating-point type.
_TYPE_REACH = 300


@dataclass(frozen=True, slots=True, eq=False)
class Body:
    name: bytes
    head: bytes
    code: bytes
    """With its braces."""
    start: int
    neighbors: Mapping[bytes, list["Body"]] = field(default_factory=dict)
    """The functions of its file, by name."""

    @property
    def end(self) -> int:
        return self.start + len(self.code)

    @property
    def is_local(self) -> bool:
        """Whether each caller is compiled with it in sight."""
        return bool(re.search(rb"static|inline|template", self.head, re.IGNORECASE))


class Bodies:
    """The function definitions of a file, found by their braces."""

    def __init__(self, code: bytes) -> None:
        code = DIRECTIVE_LINE.sub(lambda line: b" " * len(line[0]), code)
        opened, ends = [], {}
        for brace in BRACE.finditer(code):
            if brace[0] == b"{":
                opened.append(brace.start())
            elif opened:
                ends[opened.pop()] = brace.end()
        # Two branches of an #if may each open a brace that is closed once.
        ends |= {start: code.find(b"\n}", start) + 2 for start in opened}
        self.all: list[Body] = []
        self.by_name: dict[bytes, list[Body]] = {}
        done = 0
        for start in sorted(ends):
            if start < done:
                continue
            head = code[max(done, *(code.rfind(c, done, start) + 1 for c in b";}")) : start]
            shape, done = outline(head), start + 1
            if (found := _HEAD.search(shape)) and not _CLASS.search(shape):
                done = max(ends[start], done)
                body = Body(found[1].strip(), head, code[start:done], start, self.by_name)
                self.all.append(body)
                self.by_name.setdefault(body.name, []).append(body)

    @cached_property
    def calls(self) -> dict[bytes, list[tuple[Body, int]]]:
        """For each name that is called: the caller, and the name's offset in the caller's code."""
        calls = defaultdict(list)
        for body in self.all:
            for found in CALLED.finditer(body.code):
                calls[found[1]].append((body, found.start()))
        return calls

    def around(self, offset: int) -> Body | None:
        count = bisect_right(self.all, offset, key=lambda body: body.start)
        return self.all[count - 1] if count and offset < self.all[count - 1].end else None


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
    while _TEMPLATE_ARGUMENTS.search(shape):
        shape = _TEMPLATE_ARGUMENTS.sub(b"", shape)
    shape = _SCOPE.sub(b"", shape[-200:]).rstrip()
    # `API(int) f(void);` starts its line, and `EACH(item) f(item);` is indented.
    is_under_macro = shape.endswith(b"$") and head.rpartition(b"\n")[2][:1].isspace()
    return bool(shape.strip(b"*& \t\r\n")) and not is_under_macro and not _NOT_A_TYPE.search(shape)


class Floats:
    """Which code may compute with floating point, going by the declared types of its names."""

    def __init__(self, declarations: Declarations) -> None:
        self._types: set[bytes] = set()
        self.names: set[bytes] = set()
        """The globals, functions and fields of those types. A field in C has a dot in front."""
        self._macros = declarations.macros
        self._locals = cache(self._find_locals)
        self._has_any = cache(lambda body: self._mentions(body.head + body.code, ()))
        self._is_cpp = cache(lambda code: b"::" in code or bool(_ONLY_IN_CPP.search(code)))
        new = set(_FLOATS)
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
        is_whole = code is body.code
        return self._has_any(body) and (is_whole or self._mentions(code, self._locals(body)))

    def _mentions(self, code: bytes, variables: Iterable[bytes]) -> bool:
        words = set(WORD.findall(re.sub(rb"sizeof\s*\([^()]*\)", b"", code)))
        words.update(b"." + field for field in re.findall(rb"(?:\.|->)\s*(\w+)", code))
        named = (self._types, self.names, variables)
        return not all(map(words.isdisjoint, named)) or self._macros.finds(_FLOAT_LITERAL, code)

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
        near = code[max(start - _TYPE_REACH, 0) : start]
        before = near[max(map(near.rfind, b";{}")) + 1 :]
        after = re.split(rb"[;{]", code[use.end() : use.end() + _TYPE_REACH], maxsplit=1)[0]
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
    plain = re.sub(rb"\(\s*\*\s*(?:const\b\s*)?(\w+)\s*\)|__attribute__", rb" \1", after_type)
    own = re.split(rb"\)|,\s*[\w:<>]+[\s*&]+\w", outline(plain), maxsplit=1)[0]
    declarators = (re.split(rb"[=$]|\s:\s", part)[0] for part in own.split(b","))
    return {name for declarator in declarators for name in WORD.findall(declarator)[-1:]}
