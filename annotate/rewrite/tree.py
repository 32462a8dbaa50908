"""A source tree, and the calls in it."""

import re
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import replace
from functools import cache, cached_property
from pathlib import Path, PurePosixPath

from annotate.rewrite.call import Call, Span
from annotate.rewrite.compile_commands import read_compile_commands
from annotate.rewrite.declarations import Declarations
from annotate.rewrite.files import HEADER, first_mention, list_tree, suffix_of
from annotate.rewrite.finder import calls_within, find_calls
from annotate.rewrite.macros import Macros
from annotate.rewrite.outside_headers import OutsideHeaders, read_outside_headers
from annotate.rewrite.rounding import Rounding
from annotate.rewrite.source import CPP_SUFFIXES, DIALECT_SUFFIXES, Source
from avxkit.console.errors import AvxkitError

# SQLite's amalgamation has 9 MB.
_MOST_FILE_MEGABYTES = 16
_TOO_LARGE = f"the file is over {_MOST_FILE_MEGABYTES} MB, too large to parse; split it"
_BEHIND_LINK = "a link to a folder leads here, out of the tree's source; annotate that folder"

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
        self.headers: list[str] = []
        self.paths: list[str] = []
        self.links: dict[str, list[str]] = defaultdict(list)
        """The other names of a file. It is edited once, under its real one."""
        self.symbols: set[str] = set()
        """The functions that a recorded build calls, which need no declaration to be trusted."""
        self.never_inlined: set[str] = set()
        """The functions that a recorded build calls, and is not seen to inline."""
        self._obstacles: dict[str, str] = {}
        self._unread: list[str] = []
        listing = list_tree(self.root)
        self.leftovers = tuple(listing.leftovers)
        self._linked_folders = listing.linked_folders
        every_path = {self.root / path: path for path in listing.sources}
        for file, path in every_path.items():
            if file.name == HEADER:
                self.headers.append(path)
            elif not file.is_symlink():
                self.paths.append(path)
            elif real := every_path.get(file.resolve()):
                self.links[real].append(path)
            else:
                self.paths.append(path)
                self._obstacles[path] = "the file is a link that leads out of the tree's source"
        self._sources: dict[str, Source] = {}
        self._found: dict[tuple[str, frozenset[str] | None, bool], list[Call]] = {}
        self._declarations: dict[tuple[str, ...], Declarations] = {}
        self._rounding = cache(Rounding)
        self._outside: dict[str, OutsideHeaders] = {}

    @cached_property
    def contents(self) -> dict[str, bytes]:
        return {path: self._read(path) for path in self.paths}

    def _read(self, path: str) -> bytes:
        """A file that cannot be edited is still read, so that its calls can be listed."""
        file = self.root / path
        is_too_large = file.stat().st_size > _MOST_FILE_MEGABYTES * 10**6
        # Marks that are there already must come out again, whatever the size.
        if is_too_large and not first_mention(file, HEADER.encode()):
            self._unread.append(path)
            return b""
        data = file.read_bytes()
        if data.startswith((BOM_UTF16_LE, BOM_UTF16_BE)):
            self._obstacles[path] = "the file is in UTF-16 or UTF-32; save it as UTF-8"
            return data.replace(b"\0", b"")[len(BOM_UTF16_LE) :]
        if b"\r" in data and b"\n" not in data.rstrip():
            self._obstacles[path] = "the file's lines end in CR alone; save it with LF or CRLF"
            return data.replace(b"\r", b"\n")
        return data

    def obstacle(self, path: str) -> str | None:
        """Why a file is not to be edited."""
        if _BARE_MODULE.match(self.source(path).code):
            return "the module has no `module;` line, after which the header could be included"
        if PurePosixPath(path).suffix.lower() in DIALECT_SUFFIXES:
            return "the file is not plain C or C++"
        return self._obstacles.get(path)

    def source(self, path: str) -> Source:
        if path not in self._sources:
            self._sources[path] = Source(path, self.contents[path])
        return self._sources[path]

    def calls(
        self, callee: str | None = None, path: str | None = None, caller: str | None = None
    ) -> list[Call]:
        """The calls that have the given callee, file and caller, in source order.

        They are not checked for hazards, as those of `calls_to` are.
        """
        if callee is not None:
            calls = self.calls_to({callee}, checked=False)
        else:
            paths = self.paths if path is None else [path] if path in self.contents else []
            likely = (p for p in paths if (caller or "").encode() in self.contents[p])
            calls = [call for p in likely for call in self._find(p, None, checked=False)]
        return [
            call for call in calls if path in (None, call.path) and caller in (None, call.caller)
        ]

    def is_macro(self, name: str) -> bool:
        return name.encode() in self._macros

    def defines(self, function: str) -> bool:
        declared = self._declarations_for(()).of(function.encode(errors="replace"))
        return any(declaration.has_body for declaration in declared.functions)

    def mentions(self, word: str) -> bool:
        return any(word.encode(errors="replace") in data for data in self.contents.values())

    def calls_to(self, names: Collection[str], *, checked: bool = True) -> list[Call]:
        wanted = frozenset(name for name in names if name.isprintable())
        spellings = [name.encode() for name in wanted]
        calls = [
            call
            for path, data in self.contents.items()
            if any(spelling in data for spelling in spellings)
            for call in self._find(path, wanted, checked=checked)
        ]
        return calls + [
            Call(path, *place, end_line=place[0], callee=name, refusal=_TOO_LARGE)
            for path in self._unread
            for name in sorted(wanted)
            if (place := first_mention(self.root / path, name.encode()))
        ]

    def calls_behind_links(self, names: Collection[str]) -> Iterator[Call]:
        """The calls in linked folders that are not the tree's own under another name."""
        pending = list(self._linked_folders) if names else []
        seen = {(self.root / path).resolve() for path in self.paths} if pending else set()
        for link in pending:
            folder = (self.root / link).resolve()
            if folder in seen or self.root.is_relative_to(folder):
                continue
            linked = SourceTree(folder)
            pending += [f"{link}/{inner}" for inner in linked._linked_folders]
            files = {path: (folder / path).resolve() for path in linked.paths}
            linked.paths = [path for path, file in files.items() if file not in seen]
            seen |= {folder, *files.values()}
            for call in linked.calls_to(names, checked=False):
                yield replace(call, path=f"{link}/{call.path}", refusal=_BEHIND_LINK)

    def calls_within(self, source: Source, spans: Collection[Span]) -> list[Call]:
        """The calls in these parts of a file's text, which need not be the text on disk."""
        return calls_within(source, self._macros, spans)

    @cached_property
    def _macros(self) -> Macros:
        return Macros(self.contents.values())

    @cached_property
    def _name_clash(self) -> str | None:
        for path, data in self.contents.items():
            if b"with_avx" in data or b"without_avx" in data:
                source = self.source(path)
                for own in _OWN_MARK_NAME.finditer(source.code):
                    if own[0].startswith(b"define") or not source.directive_at(own.start()):
                        line, _ = source.position(own.start())
                        return f"{path}:{line} has its own with_avx or without_avx; rename that"
        return None

    def _find(self, path: str, names: frozenset[str] | None, *, checked: bool) -> list[Call]:
        if (path, names, checked) not in self._found:
            source = self.source(path)
            declarations = self._declarations_for(self._languages(source)) if checked else None
            calls = find_calls(source, self._macros, names, declarations)
            if declarations and calls:
                calls = [self._rounding(declarations).judged(source, call) for call in calls]
            if reason := calls and (self.obstacle(path) or self._name_clash):
                calls = [replace(call, refusal=reason) for call in calls]
            self._found[path, names, checked] = calls
        return self._found[path, names, checked]

    def _languages(self, source: Source) -> tuple[str, ...]:
        """A header may be read as either, if the tree has both."""
        may_be_cpp = source.is_cpp or (not source.is_only_c and self._has_cpp)
        return ("c",) * source.may_be_c + ("c++",) * may_be_cpp

    @cached_property
    def _has_cpp(self) -> bool:
        return any(suffix_of(path) in CPP_SUFFIXES for path in self.paths)

    def _declarations_for(self, languages: tuple[str, ...]) -> Declarations:
        """The tree's own, and those of the outside headers that it includes in these languages."""
        if languages not in self._declarations:
            texts = list(map(self._outside_headers, languages))

            def code_with(word: bytes, outside: bool = True) -> Iterator[bytes]:
                paths = (path for path, data in self.contents.items() if word in data)
                yield from (self.source(path).code for path in paths)
                yield from (headers.text for headers in texts if outside)

            macros = Macros([*self.contents.values(), *(headers.text for headers in texts)])
            unread = texts[-1].unread if texts else ()
            self._declarations[languages] = Declarations(
                code_with, macros, unread, self.symbols, self.never_inlined
            )
        return self._declarations[languages]

    def _outside_headers(self, language: str) -> OutsideHeaders:
        if language not in self._outside:
            others = CPP_SUFFIXES if language == "c" else {".c"}
            includers = (item for item in self.contents.items() if suffix_of(item[0]) not in others)
            commands = read_compile_commands(self.root) or ()
            folders = dict.fromkeys(folder for c in commands for folder in c.include_folders)
            self._outside[language] = read_outside_headers(
                self.root, includers, self.paths, language, list(folders)
            )
        return self._outside[language]
