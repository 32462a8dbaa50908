"""--write-allow: adds what fails to an allow file."""

import os
import re
from collections import defaultdict
from pathlib import Path

from avxkit.binary import allow_file
from avxkit.console.files import is_stream, replacing
from avxkit.console.terminal import printable
from avxscan.model import Function, Object, Scan

_HEADER = "# OBJECT-GLOB  NAME-GLOB-OR-FINGERPRINT  [FEATURE...]\n"


def can_extend(path: str) -> bool:
    """Whether there are earlier lines to keep. A pipe or a device is only written to."""
    return os.path.isfile(path) and not is_stream(Path(path))


def extend_allow_file(path: str, scan: Scan, *, undecoded: bool) -> list[allow_file.Allowance]:
    """Add a line for each function that fails, to a new or existing file. Returns those lines."""
    failures = defaultdict(set)
    for finding in (finding for finding in scan.findings if finding.fails):
        failures[finding.function].add(finding.feature or finding.rule)
    for function in scan.undecoded if undecoded else ():
        failures[function].add(allow_file.UNDECODED)
    objects = {scanned.path: scanned for scanned in scan.objects}
    lines = (_line(objects[f.object], f, subjects) for f, subjects in failures.items())
    added, exists = "".join(dict.fromkeys(lines)), can_extend(path)
    if added or not exists:
        text = allow_file.read_text(path) if exists else _HEADER
        line_end = first[0] if (first := allow_file.LINE_END.search(text)) else "\n"
        if text.removeprefix("\ufeff") and not text.endswith(("\r", "\n")):
            text += line_end
        content = (text + added.replace("\n", line_end)).encode()
        allow_file.check_size(path, content)
        with replacing(Path(path)) as draft:
            draft.write_bytes(content)
    return allow_file.parse_allowances(path, added)


def _line(scanned: Object, function: Function, subjects: set[str]) -> str:
    file_name, so, _ = os.path.basename(scanned.path).partition(".so.")
    # A name outlives a rebuild, but one from a debug file is not there on every machine.
    named = function.symbol and not scanned.has_debug_file
    who = _quote(function.name) if named else function.fingerprint
    comment = "" if named else f"  # {printable(function.name)}"
    return f"{_quote(file_name, '.so*' * bool(so))}  {who}  {' '.join(sorted(subjects))}{comment}\n"


def _quote(name: str, glob_suffix: str = "") -> str:
    """One word of an allow file: a glob that matches `name`."""
    writable = "".join(c if c.isprintable() and c != '"' else "?" for c in name)
    glob = re.sub(r"[*\[]", r"[\g<0>]", writable) + glob_suffix
    return f'"{glob}"' if re.search(r"[ #']", glob) else glob
