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


class Outcome:
    def __init__(
        self, cpu: Cpu, unavailable: Sequence[str], traced: Traced, allowances: AllowanceIndex
    ) -> None:
        self.cpu, self.status, found = cpu, traced.status, traced.findings
        self.unavailable = unavailable
        """The CPU's features that this machine lacks, and so could not show."""
        self.seconds, self.processes = found["seconds"], found["processes"]
        """The time is the command's wall time, less what it waited for scans and traps."""
        unchecked = found["unchecked"].items()
        self.unchecked = [(f"{what} ({pid})", cause) for (what, cause), pid in unchecked]
        objects = {number: Object(**row) for number, row in found["objects"].items()}
        reached = {}
        for (number, at), row in found["reached"].items():
            about = row["name"], hex(at), row["fingerprint"], sorted(row["features"])
            reached[number, at] = Reached(objects[number], *about)
        self.objects, self.reached = list(objects.values()), list(reached.values())
        self.crashes, self.allowed, self.lzcnt, self.probes = (list[Use]() for _ in range(4))
        """A probe is a use for which the program got SIGILL, and its handler recovered."""
        file_of = cache(lambda number: _File(objects[number].path, cpu))
        for row in found["lacking"]:
            at, feature, is_probe = row["address"], row["feature"], row["is_probe"]
            stack = [file_of(number).name_at(*frame) for number, *frame in row["stack"]]
            kind = self.probes if is_probe else self.lzcnt if feature == _LZCNT else self.crashes
            use = Use(GENERATED, GENERATED, None, None, hex(at), feature, [GENERATED, *stack])
            lines = allowances.for_path(GENERATED)
            if function := reached.get(key := row["function"]):
                file, path, name = file_of(key[0]), function.object.path, [*stack, function.name][0]
                who = path, name, function.function, function.fingerprint
                level = file.level if kind is self.crashes else None
                use = Use(*who, hex(at), feature, stack, file.debug_info.source(at), level)
                names = SimpleNamespace(member=None, **found["reached"][key])
                lines = allowances.for_function(path, file.soname, names)
            is_allowed = not is_probe and any(line.excuses(feature) for line in lines)
            (self.allowed if is_allowed else kind).append(use)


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
