"""The headers that a tree includes but does not hold, as the user's preprocessor shows them."""

import os
import posixpath
import re
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from annotate.rewrite.compile_commands import read_compile_commands
from annotate.rewrite.source import CPP_SUFFIXES, HEADER, INCLUDE, mask, suffix_of

_COMPILERS = {"c": ("cc", "gcc", "clang"), "c++": ("c++", "g++", "clang++")}
# The settings under which the most names are macros, or are constexpr.
_FLAGS = {"c": ("-O2", "-D_GNU_SOURCE"), "c++": ("-O2", "-std=gnu++2a")}
_PROBE = '#if __has_include("{0}")\n#include "{0}"\navxkit_read {1}\n#else\navxkit_absent\n#endif\n'
_PROGRESS = re.compile(rb"^avxkit_(?:read (\d+)|absent)$", re.MULTILINE)
_MOST_SECONDS = 60


class OutsideHeaders(NamedTuple):
    text: bytes
    """Their declarations with macros expanded, and their #define lines."""
    unread: Sequence[str]
    """Those that are neither in the tree nor on this machine."""


def read_outside_headers(root: Path, files: Mapping[str, bytes], language: str) -> OutsideHeaders:
    endings = {path.split("/", n)[-1] for path in files for n in range(path.count("/") + 1)}
    others = CPP_SUFFIXES if language == "c" else {".c"}
    wanted: dict[str, bool] = {}
    for path in (path for path in files if suffix_of(path) not in others):
        for bracket, written in INCLUDE.findall(files[path]):
            name = os.fsdecode(written)
            beside = posixpath.normpath(posixpath.join(posixpath.dirname(path), name))
            is_own = re.sub(r"^(\.\.?/)+", "", name) in endings or beside in endings
            if posixpath.basename(name) == HEADER or (is_own and bracket == b'"'):
                continue
            if bracket == b'"' and os.path.isfile(root / beside):
                wanted[str(root / beside)] = is_own
            # Any other path could lead to a device.
            elif re.fullmatch(r"(?!/)[\w+./ -]+", name) and ".." not in name.split("/"):
                wanted[name] = is_own
    folders = (f for command in read_compile_commands(root) or () for f in command.include_folders)
    flags = [*_FLAGS[language], *dict.fromkeys(f"-I{folder}" for folder in folders)]
    compiler = next(filter(None, map(shutil.which, _COMPILERS[language])), None)
    names, text, read, done = list(wanted), b"", set[str](), 0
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
    return OutsideHeaders(mask(text), [n for n in names if not wanted[n] and n not in read])
