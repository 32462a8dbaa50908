"""--write-allow: adds what fails to an allow file."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from avxkit.binary.allow_file import (
    LINE_END,
    UNDECODED,
    Allowance,
    check_size,
    parse_allowances,
    read_text,
)
from avxkit.console.files import is_stream, replacing
from avxkit.console.terminal import printable
from avxscan.model import Function, Object, Scan

_HEADER = "# OBJECT-GLOB  NAME-GLOB-OR-FINGERPRINT  [FEATURE...]\n"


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
        text = read_text(path) if exists else _HEADER
        line_end = first[0] if (first := LINE_END.search(text)) else "\n"
        if text.removeprefix("\ufeff") and not text.endswith(("\r", "\n")):
            text += line_end
        content = (text + added.replace("\n", line_end)).encode()
        check_size(path, content)
        with replacing(Path(path)) as draft:
            draft.write_bytes(content)
    return parse_allowances(path, added)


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
