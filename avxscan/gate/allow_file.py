"""Allow files: lines of `OBJECT-GLOB NAME-GLOB-OR-FINGERPRINT [FEATURE...]`."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import NamedTuple

from avxkit.binary.features import family, feature, unknown_feature
from avxkit.binary.native import short_names
from avxkit.console.errors import AvxkitError
from avxkit.console.files import is_stream, replacing
from avxkit.console.terminal import printable
from avxscan.gate.globs import Globs
from avxscan.model import Function, Object, Scan

MAX_BYTES = 16 << 20
UNDECODED = "undecoded"
UNSCANNED = "unscanned"
LEVELS = ("x86-64-v2", "x86-64-v3", "x86-64-v4")
"""What an ISA-needed note may ask for."""
LINT_RULES = ("missing-vzeroupper", "sse-after-avx", "spin-without-pause", "yield-loop")
_ONLY_BY_NAME = (*LINT_RULES, *LEVELS, UNSCANNED)

_HEADER = "# OBJECT-GLOB  NAME-GLOB-OR-FINGERPRINT  [FEATURE...]\n"
_FINGERPRINT = re.compile(r"[0-9a-fA-F]{16}")
_LINE_END = re.compile(r"\r\n|\r|\n")
_WORD = re.compile(r""""([^"]*)"|'([^']*)'|#.*|([^\s#]+)""")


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


class AllowanceIndex:
    """Finds the lines for a function in a time that does not grow with their number."""

    def __init__(self, allowances: Iterable[Allowance]) -> None:
        self._lines: dict[str, dict[str, list[Allowance]]] = {}
        for line in allowances:
            by_function = self._lines.setdefault(line.object_glob, {})
            is_fingerprint = _FINGERPRINT.fullmatch(line.function_glob)
            for key in (
                {line.function_glob, line.function_glob.lower()}
                if is_fingerprint
                else {line.function_glob}
            ):
                by_function.setdefault(key, []).append(line)
        self._objects = Globs(self._lines)
        self._by_object: dict[tuple[str, str | None], set[str]] = {}
        self._functions = Globs(glob for lines in self._lines.values() for glob in lines)
        self._last: tuple[Function | None, list[Allowance]] = (None, [])

    def _path_globs(self, path: str) -> set[str]:
        """A glob matches a whole path, or its end from any slash on."""
        ends = [path[slash.start() :] for slash in re.finditer("/", path)]
        return self._objects.matching([path, *ends, *(end[1:] for end in ends)])

    def object_globs(self, scanned: Object, member: str | None) -> set[str]:
        if (key := (scanned.path, member)) not in self._by_object:
            by_name = self._objects.matching((scanned.soname, member))
            self._by_object[key] = self._path_globs(scanned.path) | by_name
        return self._by_object[key]

    def for_path(self, path: str) -> list[Allowance]:
        groups = (self._lines[glob].values() for glob in self._path_globs(path))
        return [line for group in groups for lines in group for line in lines]

    def for_function(self, scanned: Object, function: Function) -> list[Allowance]:
        if not (objects := self.object_globs(scanned, function.member)):
            return []
        # A function's findings come one after another.
        if function is not self._last[0]:
            globs = self._functions.matching(_names(function)) | {function.fingerprint}
            lines = [line for o in objects for g in globs for line in self._lines[o].get(g, ())]
            self._last = (function, lines)
        return self._last[1]


def _names(function: Function) -> tuple[str | None, ...]:
    short = (function.name.partition("(")[0], *short_names(function.symbol or ""))
    return function.name, *short, function.symbol, function.ifunc, *function.aliases


def read_allowances(paths: Iterable[str]) -> list[Allowance]:
    return [line for path in dict.fromkeys(paths) for line in _allowances(path, _read_text(path))]


def _allowances(path: str, text: str) -> list[Allowance]:
    lines = _LINE_END.split(text.removeprefix("\ufeff"))
    return [
        _parse(f"{path}:{number}", words)
        for number, line in enumerate(lines, 1)
        if (words := _words(line))
    ]


def _words(line: str) -> list[str]:
    return [word for groups in _WORD.findall(line) if (word := "".join(groups))]


def _read_text(path: str) -> str:
    """With its BOM and line endings."""
    try:
        with open(path, "rb") as stream:
            content = stream.read(MAX_BYTES + 1)
        _check_size(path, content)
        return content.decode()
    except FileNotFoundError:
        raise AvxkitError(f"{path}: no such allow file. --write-allow makes one.") from None
    except UnicodeDecodeError:
        raise AvxkitError(f"{path} is not UTF-8 text. Save the allow file as UTF-8.") from None


def _check_size(path: str, content: bytes) -> None:
    if len(content) > MAX_BYTES:
        raise AvxkitError(
            f"{path}: an allow file has a {MAX_BYTES >> 20} MiB limit. Shorten it with globs."
        )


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


def can_extend(path: str) -> bool:
    """Whether there are earlier lines to keep. A pipe or a device is only written to."""
    return os.path.isfile(path) and not is_stream(Path(path))


def extend_allow_file(path: str, scan: Scan, *, undecoded: bool) -> list[Allowance]:
    """Add a line for each function that fails, to a new or existing file. Returns those lines."""
    failures: dict[Function, set[str]] = {}
    for finding in (finding for finding in scan.findings if finding.fails):
        failures.setdefault(finding.function, set()).add(finding.feature or finding.rule)
    for function in scan.undecoded if undecoded else ():
        failures.setdefault(function, set()).add(UNDECODED)
    objects = {scanned.path: scanned for scanned in scan.objects}
    added = "".join(dict.fromkeys(_lines(failures, objects)))
    exists = can_extend(path)
    if added or not exists:
        text = _read_text(path) if exists else _HEADER
        line_end = first[0] if (first := _LINE_END.search(text)) else "\n"
        if text.removeprefix("\ufeff") and not text.endswith(("\r", "\n")):
            text += line_end
        content = (text + added.replace("\n", line_end)).encode()
        _check_size(path, content)
        with replacing(Path(path)) as draft:
            draft.write_bytes(content)
    return _allowances(path, added)


def _lines(failures: Mapping[Function, set[str]], objects: Mapping[str, Object]) -> Iterator[str]:
    for function, subjects in failures.items():
        scanned = objects[function.object]
        file_name, so, _ = os.path.basename(scanned.path).partition(".so.")
        object_glob = _quote(file_name, ".so*" if so else "")
        # A name outlives a rebuild, but one from a debug file is not there on every machine.
        named = function.symbol and not scanned.has_debug_file
        who = _quote(function.name) if named else function.fingerprint
        comment = "" if named else f"  # {printable(function.name)}"
        yield f"{object_glob}  {who}  {' '.join(sorted(subjects))}{comment}\n"


def _quote(name: str, glob_suffix: str = "") -> str:
    """One word of an allow file: a glob that matches `name`."""
    writable = "".join(c if c.isprintable() and c != '"' else "?" for c in name)
    glob = re.sub(r"[*\[]", r"[\g<0>]", writable) + glob_suffix
    return f'"{glob}"' if re.search(r"[ #']", glob) else glob
