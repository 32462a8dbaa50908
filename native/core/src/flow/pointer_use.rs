//! What a function does with an address that it takes. Assembly keeps tables among its code, and
//! only their use tells them from functions.

use iced_x86::{
    FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};

/// Far enough to leave a loop's preamble, and near enough to keep a long function linear.
const REACH: usize = 64;
const ARGUMENTS: [Register; 6] = {
    use Register::*;
    [RDI, RSI, RDX, RCX, R8, R9]
};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PointerUse {
    /// Memory is read at this distance from it.
    Read(u64),
    /// It is only handed to another function, which may read it or call it.
    Passed,
    /// It is called, returned, or stored as dispatch tables are filled.
    Kept,
}

/// A register, or a distance from one on the stack.
type Holder = (Register, Option<u64>);

/// Follows the address that the first instruction takes, through the next ones in address order.
pub(crate) fn pointer_use(instructions: &[Instruction]) -> PointerUse {
    let mut holders: Vec<_> = holder(&instructions[0], 0).into_iter().collect();
    let mut info = InstructionInfoFactory::new();
    let (mut is_passed, mut is_kept) = (false, holders.is_empty());
    for instruction in instructions.iter().skip(1).take(REACH) {
        let holds = |register: Register| holders.contains(&(register.full_register(), None));
        let is_held = |operand| holder(instruction, operand).is_some_and(|h| holders.contains(&h));
        let is_base = holds(instruction.memory_base()) || holds(instruction.memory_index());
        let mnemonic = instruction.mnemonic();
        if is_base && !matches!(mnemonic, Mnemonic::Lea | Mnemonic::Nop) {
            return PointerUse::Read(instruction.memory_displacement64());
        }
        let flow = instruction.flow_control();
        let is_copied = is_base || (mnemonic != Mnemonic::Cmp && is_held(1));
        let is_moved_along = matches!(mnemonic, Mnemonic::Add | Mnemonic::Inc) && is_held(0);
        let target = holder(instruction, 0);
        match flow {
            FlowControl::IndirectCall | FlowControl::IndirectBranch if is_held(0) => is_kept = true,
            FlowControl::Return => break,
            FlowControl::Next | FlowControl::ConditionalBranch => {}
            _ => is_passed |= ARGUMENTS.into_iter().any(holds),
        }
        is_kept |= is_copied && target.is_none();
        for used in info.info(instruction).used_registers() {
            if matches!(used.access(), OpAccess::Write | OpAccess::ReadWrite) {
                holders.retain(|&held| held != (used.register().full_register(), None));
            }
        }
        if mnemonic == Mnemonic::Call {
            let is_clobbered =
                |register| register == Register::RAX || ARGUMENTS.contains(&register);
            holders.retain(|&(register, _)| !is_clobbered(register));
        }
        holders.extend(target.filter(|_| is_copied || is_moved_along));
    }
    match is_passed && !is_kept {
        true => PointerUse::Passed,
        false => PointerUse::Kept,
    }
}

fn holder(instruction: &Instruction, operand: u32) -> Option<Holder> {
    let (register, base) = (instruction.op_register(operand), instruction.memory_base());
    match instruction.op_kind(operand) {
        OpKind::Register if register.is_gpr() => Some((register.full_register(), None)),
        OpKind::Memory if matches!(base, Register::RSP | Register::RBP) => {
            Some((base, Some(instruction.memory_displacement64())))
        }
        _ => None,
    }
}
