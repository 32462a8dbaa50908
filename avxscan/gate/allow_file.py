"""Allow files: lines of `OBJECT-GLOB NAME-GLOB-OR-FINGERPRINT [FEATURE...]`."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatchcase
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from avxkit.binary.features import family, feature, unknown_feature
from avxkit.binary.native import short_names
from avxkit.console.errors import AvxkitError
from avxkit.console.files import is_stream, replacing
from avxkit.console.terminal import printable
from avxscan.model import Function, Object, Scan

MAX_BYTES = 16 << 20
UNDECODED = "undecoded"
UNSCANNED = "unscanned"
LEVELS = ("x86-64-v2", "x86-64-v3", "x86-64-v4")
"""What an ISA-needed note may ask for."""
LINT_RULES = ("missing-vzeroupper", "sse-after-avx", "spin-without-pause", "yield-loop")
_ONLY_BY_NAME = (*LINT_RULES, *LEVELS, UNSCANNED)

_HEADER = "# OBJECT-GLOB  NAME-GLOB-OR-FINGERPRINT  [FEATURE...]\n"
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

    def covers_object(self, scanned: Object, member: str | None) -> bool:
        names = (scanned.soname, member)
        return self.covers_path(scanned.path) or _any_match(names, self.object_glob)

    def covers_path(self, path: str) -> bool:
        tail = "*/" + self.object_glob.lstrip("/")
        names = (path, os.path.basename(path))
        return _any_match(names, self.object_glob) or fnmatchcase(path, tail)

    def covers_function(self, function: Function) -> bool:
        if self.function_glob.lower() == function.fingerprint:
            return True
        return _any_match(_names(function), self.function_glob)


@lru_cache(maxsize=1)  # Each line of the file asks about the same function in turn.
def _names(function: Function) -> tuple[str | None, ...]:
    short = (function.name.partition("(")[0], *short_names(function.symbol or ""))
    return function.name, *short, function.symbol, function.ifunc, *function.aliases


def _any_match(names: Iterable[str | None], glob: str) -> bool:
    # Equality too, since operator[] is not meant as a pattern.
    return any(name == glob or fnmatchcase(name, glob) for name in names if name)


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
    subjects: set[str] = set()
    for word in " ".join(words[2:]).replace(",", " ").split():
        if word.lower() in (*_ONLY_BY_NAME, UNDECODED):
            subjects.add(word.lower())
        # The feature comes first: to allow avx is not to allow all that builds on it.
        elif names := feature(word) or family(word):
            subjects |= names
        else:
            raise AvxkitError(f"{place}: {unknown_feature(word)} Quote a name that has spaces.")
    if subjects >= family("avx512"):
        subjects.add("zmm")
    return Allowance(place, words[0], words[1], frozenset(subjects))


def can_extend(path: str) -> bool:
    """Whether there are earlier lines to keep. A pipe or a device is only written to."""
    return os.path.isfile(path) and not is_stream(Path(path))


def extend_allow_file(path: str, scan: Scan, *, undecoded: bool) -> list[Allowance]:
    """Add a line for each function that fails, to a new or existing file. Returns those lines."""
    failures: dict[Function, set[str]] = {}
    for finding in scan.findings:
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
