"""What the user's build and preprocessor tell: compile commands, and headers outside the tree."""

import json
import os
import posixpath
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from annotate.rewrite.source import CPP_SUFFIXES, HEADER, INCLUDE, mask, suffix_of
from avxkit.console.errors import AvxkitError

DATABASE = "compile_commands.json"
FOLDER_FLAGS = ("-I", "-iquote", "-isystem", "-idirafter")

_COMPILERS = {"c": ("cc", "gcc", "clang"), "c++": ("c++", "g++", "clang++")}
# The settings under which the most names are macros, or are constexpr.
_FLAGS = {"c": ("-O2", "-D_GNU_SOURCE"), "c++": ("-O2", "-std=gnu++2a")}
_PROBE = '#if __has_include("{0}")\n#include "{0}"\navxkit_read {1}\n#else\navxkit_absent\n#endif\n'
_PROGRESS = re.compile(rb"^avxkit_(?:read (\d+)|absent)$", re.MULTILINE)
_MOST_SECONDS = 60


class CompileCommand(NamedTuple):
    directory: Path
    file: Path
    arguments: tuple[str, ...]


def read_compile_commands(root: Path) -> list[CompileCommand] | None:
    """From the top of the tree, or else from the newest in a folder such as `build`."""
    below = filter(Path.is_file, root.glob(f"*/{DATABASE}"))
    newest = max(below, key=os.path.getmtime, default=None)
    if not (path := root / DATABASE if (root / DATABASE).is_file() else newest):
        return None
    try:
        entries = json.loads(path.read_text("utf-8-sig", errors="surrogateescape"))
        return [_command(path.parent, entry) for entry in entries]
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise AvxkitError(
            f"{path} is not a compilation database ({error!r}). Have the build write it again."
        ) from None


def _command(folder: Path, entry: dict[str, Any]) -> CompileCommand:
    words = entry.get("arguments") or shlex.split(entry["command"] or "")
    if not words or not isinstance(words, list):
        raise ValueError(f"{entry['file']} has no command")
    directory, file, *arguments = map(_as_named, (entry["directory"], entry["file"], *words))
    return CompileCommand(folder / directory, (folder / directory / file).resolve(), (*arguments,))


def _as_named(word: str) -> str:
    """The system gets the word's UTF-8, also where the locale has no such letters."""
    return os.fsdecode(word.encode(errors="surrogateescape"))


def _include_flags(root: Path) -> Iterator[str]:
    for command in read_compile_commands(root) or ():
        for word, following in pairwise((*command.arguments, "")):
            for flag in filter(word.startswith, FOLDER_FLAGS):
                yield f"-I{command.directory / (word.removeprefix(flag) or following)}"


def read_outside_headers(
    root: Path, files: Mapping[str, bytes], language: str
) -> tuple[bytes, list[str]]:
    """Their #define lines and expanded declarations, and the names of those that are nowhere."""
    endings = {path.split("/", n)[-1] for path in files for n in range(path.count("/") + 1)}
    others = CPP_SUFFIXES if language == "c" else {".c"}
    is_in_tree: dict[str, bool] = {}
    for path in (path for path in files if suffix_of(path) not in others):
        for bracket, written in INCLUDE.findall(files[path]):
            name = os.fsdecode(written)
            beside = posixpath.normpath(posixpath.join(posixpath.dirname(path), name))
            is_own = re.sub(r"^(\.\.?/)+", "", name) in endings or beside in endings
            if posixpath.basename(name) == HEADER or (is_own and bracket == b'"'):
                continue
            if bracket == b'"' and os.path.isfile(root / beside):
                is_in_tree[str(root / beside)] = is_own
            # Any other path could lead to a device.
            elif re.fullmatch(r"(?!/)[\w+./ -]+", name) and ".." not in name.split("/"):
                is_in_tree[name] = is_own
    flags = [*_FLAGS[language], *dict.fromkeys(_include_flags(root))]
    compiler = next(filter(None, map(shutil.which, _COMPILERS[language])), None)
    names, text, read, done = list(is_in_tree), b"", set[str](), 0
    with suppress(subprocess.TimeoutExpired):
        while compiler and done < len(names):
            probes = "".join(_PROBE.format(names[n], n) for n in range(done, len(names)))
            command = [compiler, "-x", language, "-E", "-dD", "-P", "-w", *flags, "-"]
            output = subprocess.run(
                command, input=os.fsencode(probes), capture_output=True, timeout=_MOST_SECONDS
            ).stdout
            progress = _PROGRESS.findall(output)
            text += _PROGRESS.sub(b";", output)
            read |= {names[int(number)] for number in progress if number}
            # The compiler stops at a header that includes a missing one. Go on with the next.
            done += len(progress) + 1
    return mask(text), [name for name in names if not is_in_tree[name] and name not in read]
