"""The instructions around a call site, read with Capstone."""

from collections.abc import Iterator

import capstone
from capstone import x86

from avxkit.binary.code_map import CallInstruction, CodeMap

_LONGEST_INSTRUCTION = 15
_TIGHT_LOOP_INSTRUCTIONS = 24
_DEAD_ENDS = ("ret", "ud2", "hlt", "int3")


def is_in_tight_loop(code: CodeMap, call: CallInstruction) -> bool:
    """Whether a few instructions, with no call to another function, lead back to this call."""
    function = code.function_at(call.address)
    body = range(function.address, function.address + function.size) if function else range(0)
    decoder = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
    decoder.detail = True

    def successors(address: int) -> Iterator[int]:
        encoding = code.code_between(address, address + _LONGEST_INSTRUCTION)
        for instruction in decoder.disasm(encoding, address, 1):
            end = address + instruction.size
            other = code.call_ending_at(end) if instruction.id == x86.X86_INS_CALL else None
            # An unrolled loop repeats the same call.
            if other and (other.target, other.symbol) != (call.target, call.symbol):
                return
            if instruction.group(capstone.CS_GRP_JUMP):
                yield from (op.imm for op in instruction.operands if op.type == x86.X86_OP_IMM)
            if instruction.id != x86.X86_INS_JMP and not instruction.mnemonic.endswith(_DEAD_ENDS):
                yield end

    reached = {call.end}
    for _ in range(_TIGHT_LOOP_INSTRUCTIONS):
        reached = {after for address in reached if address in body for after in successors(address)}
        if call.address in reached:
            return True
    return False
