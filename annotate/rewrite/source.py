"""One source file, with its comments and literals masked and its directives located."""

import os
import re
from bisect import bisect_right
from codecs import BOM_UTF8
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate

HEADER = "avxsched.h"
CPP_SUFFIXES = {".cc", ".cp", ".cpp", ".cxx", ".c++", ".cppm", ".ixx"}
CPP_SUFFIXES |= {".hh", ".hpp", ".hxx", ".h++", ".icc", ".ipp", ".tcc", ".tpp", ".txx"}
EITHER_SUFFIXES = {".h", ".inc", ".inl"}
# CUDA, Objective-C, yacc and lex. Their calls are listed, but not wrapped.
DIALECT_SUFFIXES = {".cu", ".cuh", ".m", ".mm", ".y", ".l"}
SUFFIXES = {".c"} | CPP_SUFFIXES | EITHER_SUFFIXES | DIALECT_SUFFIXES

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


def suffix_of(name: str) -> str:
    return os.path.splitext(name)[1].lower()


def mask(data: bytes) -> bytes:
    """Blank comments, line splices and the insides of literals. No byte moves.

    The newlines that are left end logical lines, so a line may be inserted after any of them.
    """
    if data.startswith(BOM_UTF8):
        data = b" " * len(BOM_UTF8) + data[len(BOM_UTF8) :]
    return _NOT_CODE.sub(_blank, data)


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
    return replace_repeatedly(_INNERMOST_BRACKETS, b"$", code)


def replace_repeatedly(
    innermost: re.Pattern[bytes], by: bytes | Callable[[re.Match[bytes]], bytes], code: bytes
) -> bytes:
    """Works from the inside of nested brackets out."""
    count = 1
    while count:
        code, count = innermost.subn(by, code)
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


def _blank(match: re.Match[bytes]) -> bytes:
    text = match[0]
    if text[0] not in b"\"'":
        return b" " * len(text)
    quote, filler = (b'"', b" ") if text[0] == ord('"') else (b"'", b"0")
    opening = b'"(' if match[1] is not None else quote
    closing = b')"' if match[1] is not None else quote
    return opening + filler * (len(text) - 2 * len(opening)) + closing


@dataclass(frozen=True, slots=True, eq=False)
class Directive:
    start: int
    end: int
    """Just past its newline."""
    keyword: bytes
    argument: bytes


class Source:
    def __init__(self, path: str, data: bytes) -> None:
        self.path = path
        self.data = data
        self.code = mask(data)
        self.directives = [
            Directive(m.start(), min(m.end(), len(data)), m[1], m[2].strip())
            for m in _DIRECTIVE.finditer(b"\n" + self.code)
        ]
        self._directive_starts = [directive.start for directive in self.directives]
        self.is_only_c = path.endswith(".c")
        """A header may be read as C++ whatever it holds."""
        self.may_be_c = self.is_only_c or suffix_of(path) in EITHER_SUFFIXES
        """Even a header with C++ in it may have that under `#ifdef __cplusplus`."""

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
        count = self.directives_before(offset)
        start = self.directives[count - 1].end if count else 0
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

    def directives_before(self, offset: int) -> int:
        """How many directives start at or before `offset`."""
        return bisect_right(self._directive_starts, offset)

    def directive_at(self, offset: int) -> Directive | None:
        count = self.directives_before(offset)
        if count and offset < self.directives[count - 1].end:
            return self.directives[count - 1]
        return None
