"""One source file: its text with comments and literals masked, and its directives.

The branches of an #if need not hold whole statements or balanced braces, so a parser that sees all
of them at once goes wrong. Each call is parsed in a *view*, which has one branch of every #if.
"""

import os
import re
from bisect import bisect_right
from codecs import BOM_UTF8
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from operator import attrgetter

Span = tuple[int, int]

HEADER = "avxsched.h"
CPP_SUFFIXES = {".cc", ".cp", ".cpp", ".cxx", ".c++", ".cppm", ".ixx"}
CPP_SUFFIXES |= {".hh", ".hpp", ".hxx", ".h++", ".icc", ".ipp", ".tcc", ".tpp", ".txx"}
EITHER_SUFFIXES = {".h", ".inc", ".inl"}

WORD = re.compile(rb"[A-Za-z_]\w*")
ANY_MARK = re.compile(rb"\b(?:AVXSCHED_CALL|with_avx|without_avx)\s*\(")
BRACE = re.compile(rb"[{}]")
INCLUDE = re.compile(rb'#[ \t]*include[ \t]*(["<])([^">\n]+)[">]')
DIRECTIVE_LINE = re.compile(rb"^[ \t]*#.*", re.MULTILINE)

# Every alternative starts with a fixed byte, which lets the search skip ahead quickly.
_NOT_CODE = re.compile(
    rb"""/\*.*?(?:\*/|\Z)
       | //[^\n\\]*(?:\\[ \t]*\r?\n?[^\n\\]*)*
       | "(?:(?<=\bR")|(?<=\b[LuU]R")|(?<=\bu8R"))([^\s()\\]{0,16})\(.*?\)\1"
       | "[^"\\\n]*(?:\\\r?.[^"\\\n]*)*"
       | '(?:(?<![0-9a-fA-F]')|(?<=u8')|(?<=case'))(?:[^'\\\n]|\\.)+'
       | \\[ \t]*\r?\n""",
    re.VERBOSE | re.DOTALL,
)
_DIRECTIVE = re.compile(rb"\n[ \t\f]*#[ \t]*(\w*)([^\n]*)")
_ONLY_IN_CPP = re.compile(
    rb"""::(?![\s:"]) | _cast\s*< | \b(?: (?:namespace|class)\s+\w+\s*[{:] | namespace\s*\{
       | template\s*< | public: | using\s+\w+\s*= | (?:constexpr|decltype|noexcept|co_await)\b )""",
    re.VERBOSE,
)
_NEXT_WORD = re.compile(rb"\s*(\w+)")
_CALL_OUTLINE = re.compile(
    rb"""\s* (?![-+]) (?: [\w\s$.~"'\x80-\xff] | -> | :: | \+\+ | -- | <.*>(?=\s*[$:]) )+ \$ \s*""",
    re.VERBOSE | re.DOTALL,
)
_PREFIX_OPERATOR = re.compile(rb"\s*(?:~|(?:new|delete|throw|sizeof|co_await)\b)")
_PARENTHESIS = re.compile(rb"[()]")
_INNERMOST_BRACKETS = re.compile(rb"\([^()]*\)|\[[^\[\]]*\]|\{[^{}]*\}")
_OPENING = (b"if", b"ifdef", b"ifndef")
_CONTINUING = (b"elif", b"elifdef", b"elifndef", b"else")
_SIMPLE_TEST = re.compile(rb"(!?)\s*(?:defined\b)?[\s(]*(\w+)[\s)]*")


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def mask(data: bytes) -> bytes:
    """Blank comments, line splices and the insides of literals. No byte moves.

    The newlines that are left end logical lines, so a line may be inserted after any of them.
    """
    if data.startswith(BOM_UTF8):
        data = b" " * len(BOM_UTF8) + data[len(BOM_UTF8) :]
    return _NOT_CODE.sub(_blank, data)


def _blank(match: re.Match[bytes]) -> bytes:
    text = match[0]
    if text[0] not in b"\"'":
        return b" " * len(text)
    quote, filler = (b'"', b" ") if text[0] == ord('"') else (b"'", b"0")
    opening = b'"(' if match[1] is not None else quote
    closing = b')"' if match[1] is not None else quote
    return opening + filler * (len(text) - 2 * len(opening)) + closing


def any_word(words: Iterable[bytes]) -> bytes:
    """A pattern for any of these identifiers, whole."""
    # The check of the left edge comes after each word, where it does not slow the search.
    literals = map(re.escape, sorted(words))
    choices = b"|".join(rb"%b(?<![\w$\x80-\xff]%b)" % (literal, literal) for literal in literals)
    return rb"(?:%b)(?![\w$\x80-\xff])" % choices


def word_at(code: bytes, offset: int) -> bytes:
    """The identifier that comes next, if one does."""
    found = _NEXT_WORD.match(code, offset)
    return found[1] if found else b""


def outline(code: bytes) -> bytes:
    """The code with each pair of brackets, and all inside it, reduced to a `$`."""
    count = 1
    while count:
        code, count = _INNERMOST_BRACKETS.subn(b"$", code)
    return code


def past_parentheses(code: bytes, start: int) -> int | None:
    """The offset just past the first pair that opens from `start` on. None if it never closes."""
    depth = 0
    for bracket in _PARENTHESIS.finditer(code, start):
        depth += 1 if bracket[0] == b"(" else -1
        if depth == 0:
            return bracket.end()
    return None


def is_one_call(code: bytes) -> bool:
    """Whether the code ends in a call, with no operator around it."""
    return not _PREFIX_OPERATOR.match(code) and _CALL_OUTLINE.fullmatch(outline(code)) is not None


@dataclass(slots=True, eq=False)
class Directive:
    """One that opens a branch stands for that branch, and the first branch for the whole #if."""

    start: int
    end: int
    """Just past its newline."""
    keyword: bytes
    argument: bytes
    branches: list["Directive"] = field(default_factory=list)
    """Those of the #if that it opens, continues or ends."""
    inside: tuple["Directive", ...] = ()
    """The branches around the text after it, outermost first."""

    @property
    def test(self) -> tuple[bytes, bool]:
        """The condition, and the truth value that selects this branch."""
        if self.keyword == b"else":
            return b"1", True
        wanted = not self.keyword.endswith(b"ndef")
        if simple := _SIMPLE_TEST.fullmatch(self.argument):
            return simple[2], wanted != bool(simple[1])
        return self.argument, wanted


FILE_START = Directive(-1, 0, b"", b"")
Choice = dict[Directive, Directive]
"""The branch to take, for some of the #ifs."""


class Source:
    def __init__(self, path: str, data: bytes) -> None:
        self.path = path
        self.data = data
        self.code = mask(data)
        self.is_only_c = path.endswith(".c")
        """A header may be read as C++ whatever it holds."""
        self.may_be_c = self.is_only_c or suffix_of(path) in EITHER_SUFFIXES
        """Even a header with C++ in it may have that under `#ifdef __cplusplus`."""

    @cached_property
    def directives(self) -> list[Directive]:
        directives, inside = [], FILE_START.inside
        for line in _DIRECTIVE.finditer(b"\n" + self.code):
            new = Directive(line.start(), min(line.end(), len(self.code)), line[1], line[2].strip())
            if inside and new.keyword in (*_CONTINUING, b"endif"):
                inside, new.branches = inside[:-1], inside[-1].branches
            if new.keyword in _OPENING or (new.branches and new.keyword in _CONTINUING):
                new.branches.append(new)
                inside = (*inside, new)
            new.inside = inside
            directives.append(new)
        return directives

    @cached_property
    def is_cpp(self) -> bool:
        return not self.may_be_c or (not self.is_only_c and bool(_ONLY_IN_CPP.search(self.code)))

    @cached_property
    def _line_starts(self) -> list[int]:
        return [0, *accumulate(len(line) + 1 for line in self.data.split(b"\n"))]

    def position(self, offset: int) -> tuple[int, int]:
        """Line and column, from 1."""
        line = bisect_right(self._line_starts, offset)
        return line, offset - self._line_starts[line - 1] + 1

    def line_start(self, offset: int) -> int:
        """Where the logical line that holds `offset` starts, past any BOM."""
        first = len(BOM_UTF8) if self.data.startswith(BOM_UTF8) else 0
        return self.code.rfind(b"\n", 0, offset) + 1 or first

    def line_end(self, offset: int) -> int:
        return self.code.find(b"\n", offset) + 1 or len(self.code)

    def statement_start(self, offset: int) -> int:
        """Just past the `;`, brace or directive before `offset`, so ahead of any attribute."""
        start = self.last_directive(offset).end
        for end in (b";", b"}", b"{"):
            start = max(start, self.code.rfind(end, start, offset) + 1)
        return start

    def newline_at(self, offset: int) -> bytes:
        """The line ending in use at `offset`."""
        end = self.data.find(b"\n", offset) + 1 or self.data.rfind(b"\n") + 1
        return b"\r\n" if self.data.endswith(b"\r\n", 0, end) else b"\n"

    def header_includes(self) -> list[re.Match[bytes]]:
        """Each #include of avxsched.h."""
        found = (INCLUDE.search(self.data, each.start, each.end) for each in self.directives)
        return [each for each in found if each and os.path.basename(each[2]) == HEADER.encode()]

    def last_directive(self, offset: int) -> Directive:
        """The last that starts at or before `offset`, or else FILE_START."""
        count = bisect_right(self.directives, offset, key=attrgetter("start"))
        return self.directives[count - 1] if count else FILE_START

    def is_in_directive(self, offset: int) -> bool:
        return 0 <= offset < self.last_directive(offset).end

    def is_unconditional(self, offset: int) -> bool:
        """Whether no #if is around it, but for an include guard that holds all the file's code."""
        around = self.last_directive(offset).inside
        if len(around) != 1 or self.is_only_c or len(around[0].branches) > 1:
            return not around
        directives = [each for each in self.directives if each.keyword != b"pragma"]
        return (
            len(directives) > 2
            and directives[0] is around[0]
            and directives[1].keyword == b"define"
            and around[0].test == (word_at(directives[1].argument, 0), False)
            and directives[-2].inside == around
            and not DIRECTIVE_LINE.sub(b"", self.code[: directives[1].start]).strip()
            and not self.code[directives[-1].end :].strip()
        )

    def view(self, code: bytes, choice: Choice) -> bytes:
        """A copy of `code` without directives, and without the branches that are not taken."""
        # Equal conditions get equal answers, so a brace opened under one is closed under its twin.
        truth = {b"0": False, b"1": True, b"__cplusplus": self.is_cpp}
        for chosen in choice.values():
            for branch in chosen.branches[: chosen.branches.index(chosen) + 1]:
                condition, wanted = branch.test
                truth.setdefault(condition, wanted == (branch is chosen))

        def holds(branch: Directive) -> bool:
            condition, wanted = branch.test
            return truth.setdefault(condition, wanted) == wanted

        taken: set[Directive | None] = set()
        view = bytearray(b" " * len(code))
        ends = [*(directive.start for directive in self.directives), len(code)]
        for above, end in zip([FILE_START, *self.directives], ends, strict=True):
            if above.keyword in _OPENING and taken.issuperset(above.inside[:-1]):
                taken.add(choice.get(above) or next(filter(holds, above.branches), None))
            if taken.issuperset(above.inside):
                view[above.end : end] = code[above.end : end]
        return bytes(view)

    def bytes_before(self, offset: int) -> set[bytes]:
        """The last two bytes of code before `offset`, under every setting of the conditions.

        `#` stands for a directive that may govern or supply code, such as `#pragma`.
        """
        found, pending, seen = set(), {offset}, set[int]()
        while pending:
            if (end := pending.pop()) in seen:
                continue
            seen.add(end)
            above = self.last_directive(end - 1)
            while end > above.end and self.code[end - 1 : end].isspace():
                end -= 1
            if end > above.end or above is FILE_START:
                found.add(self.code[max(end - 2, 0) : end])
            elif above.branches and above.keyword == b"endif":
                # Going back from the first branch's opening covers the case where none is taken.
                has_else = above.branches[-1].keyword == b"else"
                pending.update(each.start for each in (*above.branches[has_else:], above))
            elif above.branches:
                pending.add(above.branches[0].start)
            elif above.keyword in (b"define", b"undef"):
                pending.add(above.start)
            else:
                found.add(b"#")
        return found
