"""The files that a profile was recorded on, and the calls that their machine code makes."""

import re
import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise
from pathlib import Path

from annotate.sites.system_code import is_system_header
from avxkit.binary.code_map import CodeMap, open_recorded
from avxkit.binary.debug_files import find_debug_file
from avxkit.binary.native import CallInstruction, CodeFile, Line, demangle, source_name
from avxkit.binary.source_lines import DebugInfo, Position
from avxkit.console.errors import AvxkitError
from avxkit.console.terminal import warn
from avxkit.host.sysroot import Sysroot
from avxprof.profile.model import Frame, Function, Object, Profile

_TIGHT_LOOP_INSTRUCTIONS = 24
_JUMP = re.compile(r"\b(?:j|loop)\w* (0x\w+)$")
_NEVER_GOES_ON = re.compile(r"\b(?:jmp|ret|ud2|hlt|int3)\b")


@dataclass(frozen=True)
class RecordedCall:
    """One call as the source would have it. A name is None where the binary has none."""

    object: Object
    caller: str | None
    callee: str | None
    position: Position | None = None
    instruction: CallInstruction | None = None
    """None for an inlined call, and where the binary could not be read."""
    symbol: str | None = None
    """The callee's dynamic symbol, for a call into a shared library."""
    target_symbol: str | None = None
    """The symbol of the function that it enters, in whichever file that is."""
    is_tail_call: bool = False
    agrees: bool = True
    """False if its target is not known to lead to the next frame."""

    @property
    def is_indirect(self) -> bool:
        """Then `callee` is the function that it reached, whatever the source calls it."""
        call = self.instruction
        return call is not None and call.target is None and not call.symbol

    @property
    def is_to_own_nameless_function(self) -> bool:
        is_direct = self.instruction is not None and self.instruction.target is not None
        return is_direct and self.agrees and self.callee is None


def name_of(function: Function) -> str | None:
    return source_name(function.name) if function.symbol else None


def call_flag(name: str) -> str:
    """For a message that suggests it."""
    return f"--call {shlex.quote(name)}"


@dataclass(frozen=True)
class RecordedBinary:
    object: Object
    file: CodeFile
    code: CodeMap
    debug: DebugInfo

    def calls_at(self, instruction: CallInstruction, reached: Function) -> Iterator[RecordedCall]:
        """The instruction's own call, then those by which it was inlined."""
        # A pointer to an imported function comes from the GOT, which is where --wrap takes hold.
        callee, symbol = name_of(reached), reached.symbol
        if instruction.symbol is not None:
            callee, symbol = source_name(demangle(instruction.symbol)), instruction.symbol
        elif instruction.target is not None:
            callee, symbol = self._name_and_symbol(instruction.target)
        imported = symbol if instruction.target is None and symbol in self.code.imports else None
        positions = self.debug.positions(instruction.address)
        position = positions[0] if positions else None
        caller = (position and position.function) or self._name_and_symbol(instruction.address)[0]
        yield RecordedCall(self.object, caller, callee, position, instruction, imported, symbol)
        yield from self.inlined_calls(instruction.address, intrinsics=True)

    def inlined_calls(self, address: int, *, intrinsics: bool = False) -> Iterator[RecordedCall]:
        """The calls by which an instruction was inlined, innermost first."""
        positions = self.debug.positions(address)
        while not intrinsics and positions and is_system_header(positions[0].path):
            positions = positions[1:]
        for inner, outer in pairwise(positions):
            yield RecordedCall(self.object, outer.function, inner.function, outer)

    def _name_and_symbol(self, address: int) -> tuple[str | None, str | None]:
        function = self.code.function_at(address)
        if function and function.symbol:
            return source_name(function.name), function.symbol
        positions = self.debug.positions(address)
        return (positions[-1].function if positions else None), None


class RecordedBinaries:
    def __init__(self, profile: Profile, sysroot: Sysroot) -> None:
        self._sysroot = sysroot
        self.open_quietly, self.calls = cache(self._open), cache(self._calls)
        self._untold: dict[Object, AvxkitError] = {}
        functions = (frame.function for stack in profile.stacks for frame in stack.frames)
        self.objects = list(dict.fromkeys(function.object for function in functions))

    def open(self, recorded: Object) -> RecordedBinary | None:
        """The file, or None, with one warning, if it is not the one that was recorded."""
        binary = self.open_quietly(recorded)
        if error := self._untold.pop(recorded, None):
            warn(f"{error}. Its calls go by the names in the profile, and are not decoded.")
        return binary

    def _open(self, recorded: Object) -> RecordedBinary | None:
        if not recorded.scanned:
            return None
        try:
            code = open_recorded(recorded.path, recorded.build_id, self._sysroot)
            if code is None:
                raise AvxkitError(f"{recorded.path} is not here (--sysroot says where to look)")
            if code.build_id and not recorded.build_id:
                raise AvxkitError(
                    f"{code.path} has been rebuilt since the recording (record again)"
                )
            file = CodeFile(code.path)
            debug = find_debug_file(file, recorded.path, self._sysroot) or code.path
            return RecordedBinary(recorded, file, code, DebugInfo(Path(debug), self._sysroot))
        except AvxkitError as error:
            self._untold[recorded] = error
            return None

    def copies_of(self, program: Path) -> set[Object]:
        """The recorded files that are this program, in this build or another."""
        build_id, names = CodeMap(program).build_id, (program.name, program.resolve().name)
        same = {each for each in self.objects if build_id and each.build_id == build_id}
        same |= {each for each in self.objects if Path(each.path).name in names}
        if not same:
            advice = "Record it, or use --call NAME."
            raise AvxkitError(f"the profile has no sample of {program}. {advice}")
        return same

    def _calls(self, frame: Frame, reached: Function, uncertain: bool) -> list[RecordedCall]:
        """How `frame` led to the function of the next frame, innermost call first."""
        caller, symbol = frame.function, reached.symbol
        binary = self.open(caller.object)
        instruction = binary.code.call_ending_at(frame.address + 1) if binary else None
        if binary is None or instruction is None:
            imported = symbol if reached.object != caller.object else None
            call = RecordedCall(caller.object, name_of(caller), name_of(reached), symbol=imported)
            return [replace(call, target_symbol=symbol, agrees=not binary and not uncertain)]
        files = list(filter(None, map(self.open_quietly, self.objects)))
        home = next((i for i, file in enumerate(files) if file.object == reached.object), None)
        codes = [file.code for file in files]
        route = binary.code.route(instruction, codes, (home, reached.address, symbol))
        calls = binary.calls_at(instruction, reached)
        if route is None or (uncertain and not route.proven):
            return [replace(call, agrees=False) for call in calls]
        tail_calls = (
            replace(call, is_tail_call=True)
            for holder, jump in reversed(route.tail_calls)
            for call in files[holder].calls_at(jump, reached)
            # A jump to a function's own cold part is no call.
            if call.caller != call.callee
        )
        return [*tail_calls, *calls]

    def is_in_tight_loop(self, call: RecordedCall) -> bool:
        """Whether a few instructions, with no call to another function, lead back to this call."""
        if not (call.agrees and call.instruction and (binary := self.open(call.object))):
            return False
        start = call.instruction.address
        lines = {
            line.address: line for f in binary.file.listings(address=start) for line in f.lines
        }
        reached = {start}
        for _ in range(1 + _TIGHT_LOOP_INSTRUCTIONS):
            here = (lines[address] for address in reached & lines.keys())
            reached = {after for line in here for after in _successors(line, lines[start])}
            if start in reached:
                return True
        return False


def _successors(line: Line, call: Line) -> Iterator[int]:
    if jump := _JUMP.search(line.text):
        yield int(jump[1], 16)
    # An unrolled loop repeats the same call.
    is_other_call = "call" in line.text.split() and line.target != call.target
    if not (is_other_call or _NEVER_GOES_ON.search(line.text)):
        yield line.address + len(line.encoding)
