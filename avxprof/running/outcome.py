"""What a run as one CPU showed, from the tracer's findings and the files' debug information."""

import os
from collections.abc import Sequence
from contextlib import suppress
from functools import cache, cached_property
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

from avxkit.binary.allow_file import AllowanceIndex
from avxkit.binary.debug_files import find_debug_file
from avxkit.binary.native import CodeFile, CodeFileError, Cpu, Lineup
from avxkit.binary.source_lines import DebugInfo, Source
from avxkit.host.sysroot import HOST
from avxprof.running.launch import Traced

GENERATED = "[generated code]"
# An older CPU runs `lzcnt` as `bsr`, which gives another result but does not trap.
_LZCNT = "abm"


class Object(NamedTuple):
    """A file that was mapped as code."""

    path: str
    sha256: str | None
    newer_functions: int
    """How many of its functions use a feature past baseline x86-64."""


class Use(NamedTuple):
    """A function's first instruction with a feature that the CPU lacks."""

    object: str
    name: str
    function: str | None
    """Its address in hex. None in generated code."""
    fingerprint: str | None
    address: str
    feature: str
    stack: Sequence[str]
    """Leaf first."""
    source: Source | None = None
    compiled_for: str | None = None
    """The level that all of its file was compiled for, if that shows."""


class Reached(NamedTuple):
    """A function that came to an instruction past baseline x86-64."""

    object: Object
    name: str
    function: str
    fingerprint: str
    features: list[str]


class Outcome(NamedTuple):
    cpu: Cpu
    unavailable: Sequence[str]
    """The CPU's features that this machine lacks, and so could not show."""
    status: int
    seconds: float
    """The command's wall time, less the time that it waited for scans and traps."""
    processes: int
    objects: list[Object]
    reached: list[Reached]
    unchecked: list[tuple[str, str]]
    """What, and the cause."""
    crashes: list[Use]
    allowed: list[Use]
    lzcnt: list[Use]
    probes: list[Use]
    """The program got SIGILL for these, and its handler recovered."""


def outcome_of(
    cpu: Cpu, unavailable: Sequence[str], traced: Traced, allowances: AllowanceIndex
) -> Outcome:
    found = traced.findings
    objects = {number: Object(**row) for number, row in found["objects"].items()}
    reached = {
        (number, at): Reached(
            objects[number], row["name"], hex(at), row["fingerprint"], sorted(row["features"])
        )
        for (number, at), row in found["reached"].items()
    }
    file_of = cache(lambda number: _File(objects[number].path, cpu))
    uses: dict[str, list[Use]] = {"crashes": [], "allowed": [], "lzcnt": [], "probes": []}
    for row in found["lacking"]:
        address, feature = row["address"], row["feature"]
        stack = [file_of(number).name_at(at, name) for number, at, name in row["stack"]]
        kind = "probes" if row["is_probe"] else "lzcnt" if feature == _LZCNT else "crashes"
        use = Use(GENERATED, GENERATED, None, None, hex(address), feature, [GENERATED, *stack])
        lines = allowances.for_path(GENERATED)
        if function := reached.get(key := row["function"]):
            file, path, name = file_of(key[0]), function.object.path, [*stack, function.name][0]
            use = Use(
                path, name, function.function, function.fingerprint, hex(address), feature, stack
            )
            level = file.level if kind == "crashes" else None
            use = use._replace(source=file.debug_info.source(address), compiled_for=level)
            names = SimpleNamespace(member=None, **found["reached"][key])
            lines = allowances.for_function(path, file.soname, names)
        is_allowed = kind != "probes" and any(line.excuses(feature) for line in lines)
        uses["allowed" if is_allowed else kind].append(use)
    return Outcome(
        cpu,
        unavailable,
        traced.status,
        found["seconds"],
        found["processes"],
        list(objects.values()),
        list(reached.values()),
        [(f"{what} ({pid})", cause) for (what, cause), pid in found["unchecked"].items()],
        **uses,
    )


class _File:
    """A file on the stack of a crash. The command may have deleted it by now."""

    def __init__(self, path: str, cpu: Cpu) -> None:
        self._path, self._cpu = path, cpu
        self._code = self._named = self.soname = debug_file = None
        with suppress(CodeFileError, OSError):
            self._code = CodeFile(path)
            self.soname = self._code.soname
            if debug_file := find_debug_file(self._code, path):
                self._named = self._code.with_debug_file(debug_file)
        self.debug_info = DebugInfo(Path(debug_file or path), HOST, warns=bool(self._code))

    @cached_property
    def level(self) -> str | None:
        """What all of it was compiled for, by the gate's rule, since a run sees only a part."""
        if not self._code:
            return None
        lineup = Lineup([self._cpu])
        alone = (self._code.summaries(lineup, False), ((), False, True, 1))
        ((level, is_throughout, _),) = lineup.judge([alone], self._cpu.lacks)
        return f"x86-64-v{level}" if is_throughout else None

    def name_at(self, address: int, known: str | None) -> str:
        function = self._named.function_at(address) if self._named else None
        name = function.name if function else known
        return name or f"{os.path.basename(self._path)}+{address:#x}"
