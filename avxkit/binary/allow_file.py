"""Allow files: lines of `OBJECT-GLOB NAME-GLOB-OR-FINGERPRINT [FEATURE...]`."""

import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from functools import cache
from itertools import product
from typing import NamedTuple, Protocol

from avxkit.binary.features import family, feature, unknown_feature
from avxkit.binary.native import short_names
from avxkit.console.errors import AvxkitError

MAX_BYTES = 16 << 20
UNDECODED = "undecoded"
UNSCANNED = "unscanned"
LEVELS = ("x86-64-v2", "x86-64-v3", "x86-64-v4")
"""What an ISA-needed note may ask for."""
LINT_RULES = (
    "missing-vzeroupper",
    "sse-after-avx",
    "spin-without-pause",
    "yield-loop",
    "intrinsic-not-inlined",
)
CODE_FROM_DATA = "code-from-data"
_ONLY_BY_NAME = (*LINT_RULES, *LEVELS, UNSCANNED, CODE_FROM_DATA)
_FINGERPRINT = re.compile(r"[0-9a-fA-F]{16}")
LINE_END = re.compile(r"\r\n|\r|\n")
_WORD = re.compile(r""""([^"]*)"|'([^']*)'|#.*|([^\s#]+)""")
_WILDCARD = re.compile(r"\[!?\]?[^\]]*\]|[*?]")
_KEY_LENGTH = 8
_FEW_GLOBS = 8


class Allowance(NamedTuple):
    """One line of an allow file."""

    place: str
    """FILE:LINE"""
    object_glob: str
    function_glob: str
    subjects: frozenset[str]
    """What it excuses. If empty, every feature and width, and UNDECODED."""

    def excuses(self, subject: str) -> bool:
        return subject in self.subjects if self.subjects else subject not in _ONLY_BY_NAME


class Named(Protocol):
    """A function, by all that a line may call it."""

    @property
    def name(self) -> str: ...
    @property
    def symbol(self) -> str | None: ...
    @property
    def ifunc(self) -> str | None: ...
    @property
    def aliases(self) -> Sequence[str]: ...
    @property
    def member(self) -> str | None: ...
    @property
    def fingerprint(self) -> str: ...


class Globs:
    """Not all are tried: each is filed under a few plain characters that a match must hold."""

    def __init__(self, globs: Iterable[str]) -> None:
        self._all = dict.fromkeys(globs)
        self._by_key: defaultdict[str, list[str]] = defaultdict(list)
        self._patterns = [glob for glob in self._all if _WILDCARD.search(glob)]
        for glob in self._patterns:
            pieces = _WILDCARD.split(glob)
            length = min(_KEY_LENGTH, max(map(len, pieces)))
            keys = (key for piece in pieces for key in _substrings(piece, length))
            self._by_key[min(keys, key=lambda key: len(self._by_key.get(key, ())))].append(glob)
        self._lengths = set(map(len, self._by_key))

    def matching(self, names: Iterable[str | None]) -> set[str]:
        found = set()
        for name in set(filter(None, names)):
            # Equality too, since operator[] is not meant as a pattern.
            if name in self._all:
                found.add(name)
            found.update(glob for glob in self._candidates(name) if fnmatchcase(name, glob))
        return found

    def _candidates(self, name: str) -> Iterable[str]:
        if len(self._patterns) <= _FEW_GLOBS:
            return self._patterns
        keys = (key for length in self._lengths for key in _substrings(name, length))
        return (glob for key in self._by_key.keys() & keys for glob in self._by_key[key])


def _substrings(text: str, length: int) -> list[str]:
    return [text[start : start + length] for start in range(len(text) - length + 1)]


class AllowanceIndex:
    """Finds the lines for a function in a time that does not grow with their number."""

    def __init__(self, allowances: Iterable[Allowance]) -> None:
        self._lines: defaultdict[tuple[str, str], list[Allowance]] = defaultdict(list)
        self._by_object: defaultdict[str, list[Allowance]] = defaultdict(list)
        for line in allowances:
            self._by_object[line.object_glob].append(line)
            glob = line.function_glob
            for key in {glob, glob.lower() if _FINGERPRINT.fullmatch(glob) else glob}:
                self._lines[line.object_glob, key].append(line)
        self._objects = Globs(self._by_object)
        self._functions = Globs(glob for _, glob in self._lines)
        self._last: tuple[Named | None, list[Allowance]] = (None, [])
        self.object_globs = cache(self._object_globs)

    def _object_globs(self, path: str, *other_names: str | None) -> set[str]:
        """A glob matches a whole path, or its end from any slash on."""
        ends = [path[slash.start() :] for slash in re.finditer("/", path)]
        return self._objects.matching([path, *ends, *(end[1:] for end in ends), *other_names])

    def for_path(self, path: str) -> list[Allowance]:
        return [line for glob in self.object_globs(path) for line in self._by_object[glob]]

    def for_function(self, path: str, soname: str | None, function: Named) -> list[Allowance]:
        if not (objects := self.object_globs(path, soname, function.member)):
            return []
        # A function's findings come one after another.
        if function is not self._last[0]:
            short = (function.name.partition("(")[0], *short_names(function.symbol or ""))
            names = (function.name, *short, function.symbol, function.ifunc, *function.aliases)
            keys = product(objects, self._functions.matching(names) | {function.fingerprint})
            self._last = (function, [line for key in keys for line in self._lines.get(key, ())])
        return self._last[1]


def read_allowances(paths: Iterable[str]) -> list[Allowance]:
    return [line for p in dict.fromkeys(paths) for line in parse_allowances(p, read_text(p))]


def parse_allowances(path: str, text: str) -> list[Allowance]:
    lines = enumerate(LINE_END.split(text.removeprefix("\ufeff")), 1)
    split = ((n, list(filter(None, map("".join, _WORD.findall(line))))) for n, line in lines)
    return [_parse(f"{path}:{number}", words) for number, words in split if words]


def read_text(path: str) -> str:
    """With its BOM and line endings."""
    try:
        with open(path, "rb") as stream:
            content = stream.read(MAX_BYTES + 1)
        check_size(path, content)
        return content.decode()
    except FileNotFoundError:
        raise AvxkitError(f"{path}: no such allow file. avxscan --write-allow makes one.") from None
    except UnicodeDecodeError:
        raise AvxkitError(f"{path} is not UTF-8 text. Save the allow file as UTF-8.") from None


def check_size(path: str, content: bytes) -> None:
    if len(content) > MAX_BYTES:
        raise AvxkitError(f"{path} is over the {MAX_BYTES >> 20} MiB limit. Shorten it with globs.")


def _parse(place: str, words: list[str]) -> Allowance:
    if len(words) < 2:
        raise AvxkitError(
            f"{place}: expected OBJECT-GLOB NAME-GLOB-OR-FINGERPRINT [FEATURE...], "
            f"but found only {words[0]!r}. Write * for every object or every function."
        )
    try:
        return Allowance(place, words[0], words[1], _subjects(" ".join(words[2:])))
    except AvxkitError as error:
        raise AvxkitError(f"{place}: {error} Quote a name that has spaces.") from None


@cache
def _subjects(text: str) -> frozenset[str]:
    subjects = frozenset[str]().union(*map(_subject, text.replace(",", " ").split()))
    return subjects | {"zmm"} if subjects >= _subject("avx512") else subjects


@cache
def _subject(word: str) -> frozenset[str]:
    if word.lower() in (*_ONLY_BY_NAME, UNDECODED):
        return frozenset({word.lower()})
    # The feature comes first: to allow avx is not to allow all that builds on it.
    if names := feature(word) or family(word):
        return names
    raise unknown_feature(word)
