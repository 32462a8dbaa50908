"""What a run as one CPU showed, from the tracer's findings and the files' debug information."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from avxkit.binary.allow_file import AllowanceIndex
from avxkit.binary.debug_files import find_debug_file, with_debug_symbols
from avxkit.binary.native import CodeFile, CodeFileError, Cpu, Lineup
from avxkit.binary.source_lines import DebugInfo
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

    @property
    def is_the_systems(self) -> bool:
        folders = ("/usr/", "/lib/", "/lib64/", "/bin/", "/sbin/")
        return self.path.startswith(folders) and not self.path.startswith(
            ("/usr/local/", "/usr/src/")
        )


class Reached(NamedTuple):
    """A function that ran an instruction past baseline x86-64."""

    object: Object
    address: int
    name: str
    symbol: str | None
    aliases: Sequence[str]
    ifunc: str | None
    fingerprint: str
    features: Sequence[str]
    """Only those of the instructions that ran."""
    member: None = None


class Use(NamedTuple):
    """A function's first instruction to run with a feature that the CPU lacks."""

    function: Reached | None
    """None in generated code."""
    name: str
    address: int
    feature: str
    source: tuple[str, int] | None
    stack: Sequence[str]
    """Leaf first."""
    compiled_for: str | None
    """The level that all of its file was compiled for, if that shows."""

    @property
    def path(self) -> str:
        return self.function.object.path if self.function else GENERATED


@dataclass(frozen=True)
class Outcome:
    cpu: Cpu
    unavailable: Sequence[str]
    """The CPU's features that this machine lacks, and so could not show."""
    status: int
    seconds: float
    """The command's wall time, less the time that it waited for scans and traps."""
    processes: int
    objects: Sequence[Object]
    reached: Sequence[Reached]
    crashes: Sequence[Use]
    allowed: Sequence[Use]
    lzcnt: Sequence[Use]
    unchecked: Sequence[tuple[str, str]]
    """What, and the cause."""


def outcome_of(
    cpu: Cpu, unavailable: Sequence[str], traced: Traced, allowances: AllowanceIndex
) -> Outcome:
    found = traced.findings
    objects = [Object(str(path), digest, count) for path, digest, count in found["objects"]]
    files = [_File(scanned.path, cpu) for scanned in objects]
    reached = {(row[0], row[1]): Reached(objects[row[0]], *row[1:]) for row in found["reached"]}
    crashes: list[Use] = []
    allowed: list[Use] = []
    lzcnt: list[Use] = []
    for key, address, feature, frames in found["lacking"]:
        stack = [files[number].name_at(at, name) for number, at, name in frames]
        use = Use(None, GENERATED, address, feature, None, [GENERATED, *stack], None)
        lines = allowances.for_path(GENERATED)
        if key:
            function, file = reached[key], files[key[0]]
            name = stack[0] if stack else function.name
            level = None if feature == _LZCNT else file.level
            use = Use(function, name, address, feature, file.source(address), stack, level)
            lines = allowances.for_function(file.path, file.soname, function)
        is_allowed = any(line.excuses(feature) for line in lines)
        (allowed if is_allowed else lzcnt if feature == _LZCNT else crashes).append(use)
    return Outcome(
        cpu,
        unavailable,
        traced.status,
        max(traced.seconds - found["setup_seconds"], 0),
        found["processes"],
        objects,
        list(reached.values()),
        crashes,
        allowed,
        lzcnt,
        [(f"{what} ({pid})", cause) for (what, cause), pid in found["unchecked"]],
    )


class _File:
    """Opened only if something in it crashed. The command may have deleted it by then."""

    def __init__(self, path: str, cpu: Cpu) -> None:
        self.path, self._cpu = path, cpu

    @cached_property
    def _code(self) -> CodeFile | None:
        try:
            return CodeFile(self.path)
        except (CodeFileError, OSError):
            return None

    @cached_property
    def _debug_file(self) -> str | None:
        return find_debug_file(self._code, self.path) if self._code else None

    @cached_property
    def _named(self) -> CodeFile | None:
        return (
            with_debug_symbols(self._code, self.path) if self._code and self._debug_file else None
        )

    @cached_property
    def _debug_info(self) -> DebugInfo:
        return DebugInfo(Path(self._debug_file or self.path), HOST)

    @property
    def soname(self) -> str | None:
        return self._code.soname if self._code else None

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
        return name or f"{os.path.basename(self.path)}+{address:#x}"

    def source(self, address: int) -> tuple[str, int] | None:
        # An intrinsic's innermost line is in the compiler's header. The outermost is the user's.
        chain = self._debug_info.positions(address) if self._code else ()
        return (chain[-1].path, chain[-1].line) if chain else None
