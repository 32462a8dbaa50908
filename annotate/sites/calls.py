"""The calls behind one frame: its own, the tail calls after it, and the inlined ones before."""

import shlex
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from itertools import pairwise

from annotate.sites.recorded import RecordedBinaries, RecordedBinary
from annotate.sites.system_code import is_system_header
from avxkit.binary.native import CallInstruction, demangle, source_name
from avxkit.binary.source_lines import Position
from avxprof.profile.model import Frame, Function, Object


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


class CallDecoder:
    def __init__(self, binaries: RecordedBinaries) -> None:
        self._binaries = binaries
        self.calls = cache(self._calls)

    def _calls(self, frame: Frame, reached: Function, uncertain: bool) -> list[RecordedCall]:
        """How `frame` led to the function of the next frame, innermost call first."""
        calls = self._decode(frame, reached, uncertain)
        # A jump to a function's own cold part is no call.
        return [call for call in calls if not call.is_tail_call or call.caller != call.callee]

    def inlined_calls(self, leaf: Frame, *, intrinsics: bool = False) -> list[RecordedCall]:
        """The calls by which a sampled instruction was inlined, innermost first."""
        binary = self._binaries.open(leaf.function.object)
        if binary is None:
            return []
        positions = binary.debug.positions(leaf.address)
        while not intrinsics and positions and is_system_header(positions[0].path):
            positions = positions[1:]
        return list(_inlined(binary, positions))

    def _decode(self, frame: Frame, reached: Function, uncertain: bool) -> Iterator[RecordedCall]:
        function = frame.function
        binary = self._binaries.open(function.object)
        instruction = binary.code.call_ending_at(frame.address + 1) if binary else None
        if binary is None or instruction is None:
            yield RecordedCall(
                function.object,
                name_of(function),
                name_of(reached),
                symbol=reached.symbol if reached.object != function.object else None,
                target_symbol=reached.symbol,
                agrees=binary is None and not uncertain,
            )
            return
        files = self._binaries.at_hand
        home = next((i for i, file in enumerate(files) if file.object == reached.object), None)
        goal = (home, reached.address, reached.symbol)
        route = binary.code.route(instruction, [file.code for file in files], goal)
        if route is None or (uncertain and not route.proven):
            yield from (replace(c, agrees=False) for c in _calls_at(binary, instruction, reached))
            return
        for holder, jump in reversed(route.tail_calls):
            calls = _calls_at(files[holder], jump, reached)
            yield from (replace(c, is_tail_call=True) for c in calls)
        yield from _calls_at(binary, instruction, reached)


def name_of(function: Function) -> str | None:
    return source_name(function.name) if function.symbol else None


def call_flag(name: str) -> str:
    """For a message that suggests it."""
    return f"--call {shlex.quote(name)}"


def _calls_at(
    binary: RecordedBinary, instruction: CallInstruction, reached: Function
) -> Iterator[RecordedCall]:
    if instruction.symbol is not None:
        callee: str | None = source_name(demangle(instruction.symbol))
        symbol: str | None = instruction.symbol
    elif instruction.target is not None:
        callee, symbol = _name_and_symbol(binary, instruction.target)
    else:
        # A pointer to an imported function comes from the GOT, which is where --wrap takes hold.
        callee, symbol = name_of(reached), reached.symbol
    imported = symbol if instruction.target is None and symbol in binary.code.imports else None
    positions = binary.debug.positions(instruction.address)
    position = positions[0] if positions else None
    caller = (position and position.function) or _name_and_symbol(binary, instruction.address)[0]
    yield RecordedCall(binary.object, caller, callee, position, instruction, imported, symbol)
    yield from _inlined(binary, positions)


def _inlined(binary: RecordedBinary, positions: tuple[Position, ...]) -> Iterator[RecordedCall]:
    for inner, outer in pairwise(positions):
        yield RecordedCall(binary.object, outer.function, inner.function, outer)


def _name_and_symbol(binary: RecordedBinary, address: int) -> tuple[str | None, str | None]:
    function = binary.code.function_at(address)
    if function and function.symbol:
        return source_name(function.name), function.symbol
    positions = binary.debug.positions(address)
    return (positions[-1].function if positions else None), None
