"""A source tree, and the calls in it."""

import os
import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path

from annotate.rewrite.call import Call
from annotate.rewrite.declarations import Declarations
from annotate.rewrite.files import first_mention, list_tree
from annotate.rewrite.finder import Finder
from annotate.rewrite.hazards import Hazards
from annotate.rewrite.macros import Macros
from annotate.rewrite.outside_headers import read_outside_headers
from annotate.rewrite.rounding import Rounding
from annotate.rewrite.source import CPP_SUFFIXES, DIALECT_SUFFIXES, HEADER, Source, suffix_of
from annotate.rewrite.transaction import SPARE_NAME
from avxkit.console.errors import AvxkitError

# SQLite's amalgamation has 9 MB.
_MOST_FILE_MEGABYTES = 16
_TOO_LARGE = f"the file is over {_MOST_FILE_MEGABYTES} MB, too large to parse; split it"

_BARE_MODULE = re.compile(rb"\s*(?:export\s+)?module\s+[\w.:]+\s*;")
# A definition or declaration, as opposed to a mark.
_OWN_MARK_NAME = re.compile(
    rb"""(?: \b(?!(?:else|do|return)\b)\w+[ \t*&]+ with(?:out)?_avx \s* \(
           | \bwith(?:out)?_avx \s* \( (?!\s*\)(?!\s*\{)) )""",
    re.VERBOSE,
)


class SourceTree:
    def __init__(self, root: Path) -> None:
        if not root.is_dir():
            raise AvxkitError(f"{root} is not a folder. Name the top of the C or C++ source tree.")
        self.root = root.resolve()
        self.contents: dict[str, bytes] = {}
        self.headers: list[str] = []
        self.leftovers: list[Path] = []
        self.links: dict[Path, list[str]] = defaultdict(list)
        """The other names of a file. It is edited once, under its real one."""
        self.symbols: dict[str, bool] = {}
        """The names that a recorded build shows to be functions, and whether it may inline each."""
        self._obstacles: dict[str, str] = {}
        self.source = cache(lambda path: Source(path, self.contents[path]))
        self._calls_in = cache(self._find)
        self._declarations = cache(self._read_declarations)
        self._rounding = cache(Rounding)
        self._outside = cache(lambda each: read_outside_headers(self.root, self.contents, each))
        files = list_tree(self.root)
        listed = set(files)
        for file in files:
            path, real = file.relative_to(self.root).as_posix(), file.resolve()
            if SPARE_NAME.fullmatch(file.name):
                self.leftovers.append(file)
            elif file.name == HEADER:
                self.headers.append(path)
            elif real != file and real in listed:
                self.links[real].append(path)
            else:
                self.contents[path], obstacle = _read(file)
                if real != file:
                    obstacle = obstacle or "a link leads here, out of the tree's source"
                if obstacle:
                    self._obstacles[path] = obstacle
        self.paths = list(self.contents)

    def obstacle(self, path: str) -> str | None:
        """Why a file is not to be edited."""
        if _BARE_MODULE.match(self.source(path).code):
            return "the module has no `module;` line, after which the header could be included"
        return self._obstacles.get(path)

    def paths_with(self, *words: str) -> Iterator[str]:
        spellings = list(map(os.fsencode, words))
        return (
            path for path, data in self.contents.items() if any(map(data.__contains__, spellings))
        )

    def calls_in(self, path: str) -> list[Call]:
        """They are not checked for hazards."""
        return self._calls_in(path, None, False)

    def calls_to(self, names: Collection[str], *, checked: bool = True) -> list[Call]:
        wanted = frozenset(name for name in names if name and name.isprintable())
        calls = [
            c for path in self.paths_with(*wanted) for c in self._calls_in(path, wanted, checked)
        ]
        return calls + [
            Call(path, *place, end_line=place[0], callee=name, refusal=obstacle)
            for path, obstacle in self._obstacles.items()
            for name in sorted(wanted)
            if obstacle == _TOO_LARGE and (place := first_mention(self.root / path, name))
        ]

    def defines(self, function: str) -> bool:
        declared = self._declarations(()).of(function.encode(errors="replace"))
        return any(declaration.has_body for declaration in declared.functions)

    @cached_property
    def macros(self) -> Macros:
        return Macros(self.contents.values())

    @cached_property
    def _name_clash(self) -> str | None:
        for source in map(self.source, self.paths_with("with_avx", "without_avx")):
            for own in _OWN_MARK_NAME.finditer(source.code):
                if own[0].startswith(b"define") or not source.directive_at(own.start()):
                    line, _ = source.position(own.start())
                    return f"{source.path}:{line} has its own with_avx or without_avx; rename that"
        return None

    def _find(self, path: str, names: frozenset[str] | None, checked: bool) -> list[Call]:
        source = self.source(path)
        # A header may be read as either language, if the tree has both.
        may_be_cpp = source.is_cpp or (not source.is_only_c and self._has_cpp)
        languages = ("c",) * source.may_be_c + ("c++",) * may_be_cpp
        hazards = None
        if checked:
            declarations = self._declarations(languages)
            hazards = Hazards(source, declarations, self._rounding(declarations))
        calls = Finder(source, self.macros, hazards).calls_to(names)
        reason = calls and (self.obstacle(path) or self._name_clash)
        return [replace(call, refusal=reason) for call in calls] if reason else calls

    @cached_property
    def _has_cpp(self) -> bool:
        return any(suffix_of(path) in CPP_SUFFIXES for path in self.paths)

    def _read_declarations(self, languages: tuple[str, ...]) -> Declarations:
        """The tree's own, and those of the outside headers that it includes in these languages."""
        outside = list(map(self._outside, languages))
        texts = [headers.text for headers in outside]
        return Declarations(
            cache(lambda word: [self.source(p).code for p in self.paths_with(os.fsdecode(word))]),
            texts,
            self.macros.extended(texts),
            outside[-1].unread if outside else (),
            self.symbols,
        )


def _read(file: Path) -> tuple[bytes, str | None]:
    """Its text, and why it cannot be edited. Such a file is still read, to list its calls."""
    # Marks that are there already must come out again, whatever the size.
    if file.stat().st_size > _MOST_FILE_MEGABYTES * 10**6 and not first_mention(file, HEADER):
        return b"", _TOO_LARGE
    data = file.read_bytes()
    if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
        return data.replace(b"\0", b"")[2:], "the file is in UTF-16 or UTF-32; save it as UTF-8"
    if b"\r" in data and b"\n" not in data.rstrip():
        return data.replace(b"\r", b"\n"), "its lines end in CR alone; save it with LF or CRLF"
    is_dialect = suffix_of(file.name) in DIALECT_SUFFIXES
    return data, "the file is not plain C or C++" if is_dialect else None
