"""A source tree: its C and C++ files, less those that git ignores, and the calls in them."""

import mmap
import os
import re
import shutil
import subprocess
from codecs import BOM_UTF16_BE, BOM_UTF16_LE
from collections import defaultdict
from collections.abc import Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cache, cached_property
from itertools import product
from pathlib import Path

from annotate.rewrite.compiler import read_outside_headers
from annotate.rewrite.declarations import Declarations
from annotate.rewrite.finder import Call, Finder
from annotate.rewrite.hazards import Hazards
from annotate.rewrite.macros import Macros
from annotate.rewrite.source import CPP_SUFFIXES, EITHER_SUFFIXES, HEADER, Source, suffix_of
from annotate.rewrite.transaction import SPARE_NAME, SPARE_PREFIX
from avxkit.console.errors import AvxkitError

# CUDA, Objective-C, yacc and lex. Their calls are listed, but not wrapped.
_DIALECT_SUFFIXES = {".cu", ".cuh", ".m", ".mm", ".y", ".l"}
SUFFIXES = {".c"} | CPP_SUFFIXES | EITHER_SUFFIXES | _DIALECT_SUFFIXES

# SQLite's amalgamation has 9 MB.
_MOST_FILE_MEGABYTES = 16
_TOO_LARGE = f"the file is over {_MOST_FILE_MEGABYTES} MB, too large to parse; split it"
# A hook has these set for its own repository.
_GIT_LOCATIONS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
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
        """Its copies of avxsched.h."""
        self.leftovers: list[Path] = []
        self.links: dict[Path, list[str]] = defaultdict(list)
        """The other names of a file. It is edited once, under its real one."""
        self.symbols: dict[str, bool] = {}
        """The names that a recorded build shows to be functions, and whether it may inline each."""
        self._obstacles: dict[str, str | None] = {}
        self.source = cache(lambda path: Source(path, self.contents[path]))
        self.calls_in = cache(self._calls_in)
        self._declarations = cache(self._read_declarations)
        self._hazards = cache(lambda languages: Hazards(self._declarations(languages)))
        self._outside = cache(lambda each: read_outside_headers(self.root, self.contents, each))
        files = _list_tree(self.root)
        for file, real in files.items():
            path = file.relative_to(self.root).as_posix()
            if SPARE_NAME.fullmatch(file.name):
                self.leftovers.append(file)
            elif file.name == HEADER:
                self.headers.append(path)
            elif real != file and real in files:
                self.links[real].append(path)
            else:
                self.contents[path], obstacle = _read(file)
                link = "a link leads here, out of the tree's source" if real != file else None
                self._obstacles[path] = obstacle or link
        self.paths = list(self.contents)
        self._has_cpp = any(suffix_of(path) in CPP_SUFFIXES for path in self.paths)

    def obstacle(self, path: str) -> str | None:
        """Why a file is not to be edited."""
        if _BARE_MODULE.match(self.source(path).code):
            return "the module has no `module;` line, after which the header could be included"
        return self._obstacles.get(path)

    def paths_with(self, *words: str) -> Iterator[str]:
        spellings, files = list(map(os.fsencode, words)), self.contents.items()
        return (path for path, data in files if any(map(data.__contains__, spellings)))

    def calls_to(self, names: Collection[str], *, checked: bool = True) -> Iterator[Call]:
        wanted = frozenset(name for name in names if name and name.isprintable())
        for path in self.paths_with(*wanted):
            yield from self.calls_in(path, wanted, checked)
        too_large = (path for path, why in self._obstacles.items() if why == _TOO_LARGE)
        for path, name in product(too_large, sorted(wanted)):
            if place := first_mention(self.root / path, name):
                yield Call(path, *place, end_line=place[0], callee=name, refusal=_TOO_LARGE)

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
                if own[0].startswith(b"define") or not source.is_in_directive(own.start()):
                    line, _ = source.position(own.start())
                    return f"{source.path}:{line} has its own with_avx or without_avx; rename that"
        return None

    def _calls_in(
        self, path: str, names: frozenset[str] | None = None, checked: bool = False
    ) -> list[Call]:
        """To any function, or to these. Those with a hazard are refused only if `checked`."""
        source = self.source(path)
        # A header may be read as either language, if the tree has both.
        may_be_cpp = source.is_cpp or (not source.is_only_c and self._has_cpp)
        languages = ("c",) * source.may_be_c + ("c++",) * may_be_cpp
        hazards = self._hazards(languages) if checked else None
        calls = Finder(source, self.macros, hazards).calls_to(names)
        reason = calls and (self.obstacle(path) or self._name_clash)
        return [replace(call, refusal=reason) for call in calls] if reason else calls

    def _read_declarations(self, languages: tuple[str, ...]) -> Declarations:
        """The tree's own, and those of the outside headers that it includes in these languages."""
        texts = [self._outside(language)[0] for language in languages]
        return Declarations(
            cache(lambda word: [self.source(p).code for p in self.paths_with(os.fsdecode(word))]),
            texts,
            Macros([*self.contents.values(), *texts]) if texts else self.macros,
            self._outside(languages[-1])[1] if languages else (),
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
    is_dialect = suffix_of(file.name) in _DIALECT_SUFFIXES
    return data, "the file is not plain C or C++" if is_dialect else None


def _list_tree(root: Path) -> dict[Path, Path]:
    """Its sources and spare files, and those behind a link to a folder, with their real paths."""
    files: dict[Path, Path] = {}
    folders, seen = [root], set[Path]()
    for folder in folders:
        for path in sorted(_files_under(folder), key=str):
            real = Path(os.path.realpath(path))
            is_ours = path.name == HEADER or SPARE_NAME.fullmatch(path.name)
            if path.is_dir() and real not in seen and not root.is_relative_to(real):
                folders.append(path)
            elif path.is_file() and (folder == root or not (is_ours or real in seen)):
                files[path] = real
            seen.add(real)
    return files


def _files_under(top: Path) -> Iterator[Path]:
    """What has a source's or a spare file's name, and the links to folders."""
    folders = [top]
    for folder in folders:
        asks_git = repository_of(top) if folder == top else os.path.exists(folder / ".git")
        names = _listed_by_git(folder) if asks_git else None
        for name in os.listdir(folder) if names is None else names:
            path = os.path.join(folder, name)
            is_link = os.path.islink(path)
            if not is_link and os.path.isdir(path):
                folders += [Path(path)] if name != ".git" else []
            elif suffix_of(name) in SUFFIXES or SPARE_NAME.search(name) or os.path.isdir(path):
                yield Path(path)


def _listed_by_git(folder: Path) -> set[str] | None:
    """The files that git does not ignore, and inner repositories. None if it has no say here."""
    env = {name: value for name, value in os.environ.items() if name not in _GIT_LOCATIONS}

    def git(*arguments: str) -> subprocess.CompletedProcess[bytes]:
        # A repository's own fsmonitor setting names a program to run.
        command = ["git", "-c", "core.fsmonitor=", *arguments]
        return subprocess.run(command, cwd=folder, env=env | {"LC_ALL": "C"}, capture_output=True)

    problem = f"cannot tell which files git ignores in {folder}"
    if not shutil.which("git"):
        raise AvxkitError(f"{problem}. Install git.")
    ours = f"--exclude=!{HEADER}", f"--exclude=!{SPARE_PREFIX}*"
    listing = git("ls-files", "-z", "--cached", "--others", "--exclude-standard", *ours)
    if b"not a git repository" in listing.stderr:
        return None
    if listing.returncode:
        raise AvxkitError(f"{problem}. git says: {os.fsdecode(listing.stderr).strip()}")
    # A tree that is ignored as a whole, such as an unpacked download, is read whole.
    if not listing.stdout and git("check-ignore", "-q", str(folder)).returncode == 0:
        return None
    return set(os.fsdecode(listing.stdout).split("\0")) - {"", "./"}


def repository_of(folder: Path) -> Path | None:
    return next((top for top in (folder, *folder.parents) if os.path.exists(top / ".git")), None)


def first_mention(path: Path, word: str) -> tuple[int, int] | None:
    """Line and column, found without holding the whole file in memory."""
    # mmap refuses an empty file.
    with path.open("rb") as file, suppress(ValueError):
        data = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        if (found := data.find(word.encode())) >= 0:
            newlines = sum(1 for _ in re.compile(rb"\n").finditer(data, 0, found))
            return newlines + 1, found - data.rfind(b"\n", 0, found)
    return None
