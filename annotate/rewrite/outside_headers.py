"""The headers that a tree includes but does not hold, as the user's preprocessor shows them."""

import os
import posixpath
import re
import shutil
import subprocess
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from annotate.rewrite.files import HEADER
from annotate.rewrite.source import mask

_COMPILERS = {"c": ("cc", "gcc", "clang"), "c++": ("c++", "g++", "clang++")}
# The settings under which the most names are macros, or are constexpr.
_FLAGS = {"c": ("-O2", "-D_GNU_SOURCE"), "c++": ("-O2", "-std=gnu++2a")}
_INCLUDE = re.compile(rb'#[ \t]*include[ \t]*(["<])([\w+./ -]+)[">]')
_PROBE = '#if __has_include("{0}")\n#include "{0}"\navxkit_read {1}\n#else\navxkit_absent\n#endif\n'
_PROGRESS = re.compile(rb"^avxkit_(?:read (\d+)|absent)$", re.MULTILINE)
_MOST_SECONDS = 60


@dataclass(frozen=True)
class OutsideHeaders:
    text: bytes
    """Their declarations with macros expanded, and their #define lines."""
    unread: tuple[str, ...]
    """Those that are neither in the tree nor on this machine."""


def read_outside_headers(
    root: Path,
    includers: Iterable[tuple[str, bytes]],
    own: Collection[str],
    language: str,
    folders: Sequence[Path],
) -> OutsideHeaders:
    """`own` lists the tree's files, and `folders` adds to the compiler's include path."""
    endings = {path.split("/", n)[-1] for path in own for n in range(path.count("/") + 1)}
    wanted: dict[str, bool] = {}
    for path, data in includers:
        for bracket, written in _INCLUDE.findall(data):
            name = written.decode()
            beside = posixpath.normpath(posixpath.join(posixpath.dirname(path), name))
            is_own = re.sub(r"^(\.\.?/)+", "", name) in endings or beside in endings
            if posixpath.basename(name) == HEADER or (is_own and bracket == b'"'):
                continue
            if bracket == b'"' and (root / beside).is_file():
                wanted[str(root / beside)] = is_own
            # Such a path could lead to a device.
            elif not name.startswith("/") and ".." not in name.split("/"):
                wanted[name] = is_own
    text, read = _preprocess(tuple(wanted), language, tuple(folders))
    unread = (name for name, is_own in wanted.items() if not is_own and name not in read)
    return OutsideHeaders(mask(text), tuple(unread))


def _preprocess(
    names: tuple[str, ...], language: str, folders: tuple[Path, ...]
) -> tuple[bytes, set[str]]:
    compiler = _compiler(language)
    text, read, done = b"", set[str](), 0
    while compiler and done < len(names):
        probes = "".join(_PROBE.format(names[n], n) for n in range(done, len(names)))
        command = [compiler, "-x", language, "-E", "-dD", "-P", "-w", *_FLAGS[language], "-"]
        try:
            output = subprocess.run(
                [*command, *(f"-I{folder}" for folder in folders)],
                input=os.fsencode(probes),
                capture_output=True,
                timeout=_MOST_SECONDS,
            ).stdout
        except subprocess.TimeoutExpired:
            break
        progress = _PROGRESS.findall(output)
        text += _PROGRESS.sub(b";", output)
        read |= {names[int(number)] for number in progress if number}
        # The compiler stops at a header that includes a missing one. Go on with the next.
        done += len(progress) + 1
    return text, read


@cache
def _compiler(language: str) -> str | None:
    return next(filter(None, map(shutil.which, _COMPILERS[language])), None)
