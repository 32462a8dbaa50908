//! Where an instruction takes its inputs from and puts its results. The analyses that follow values
//! through a function share this, and differ only in what they know about a value.

use iced_x86::Register::{self, R8, R9, R10, R11, RAX, RCX, RDI, RDX, RSI, RSP};
use iced_x86::{Instruction, InstructionInfo, Mnemonic, OpAccess, OpKind};

use crate::decode::operand::{Address, is_read, is_write, with_info};

pub(crate) const ARGUMENTS: [Register; 6] = [RDI, RSI, RDX, RCX, R8, R9];
/// What a callee need not preserve.
pub(crate) const SCRATCH: [Register; 9] = [RAX, RCX, RDX, RSI, RDI, R8, R9, R10, R11];

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Place {
    /// At its full width.
    Register(Register),
    Flags,
    Stack(Address),
}

/// rsp is left out unless it is copied. Between prologue and epilogue only offsets from it matter.
#[derive(Default)]
pub(crate) struct Transfer {
    /// Without the registers that only form an address.
    pub reads: Vec<Place>,
    pub writes: Vec<Place>,
    /// What it does with a memory operand that is not on the stack.
    pub memory: Option<OpAccess>,
}

impl Transfer {
    /// `slot` is its memory operand, if the caller knows that to be on the stack.
    pub fn of(i: &Instruction, slot: Option<Address>) -> Self {
        with_info(i, |info| Transfer::from_info(i, info, slot))
    }

    fn from_info(i: &Instruction, info: &InstructionInfo, slot: Option<Address>) -> Self {
        let mut transfer = Transfer::default();
        let mut note = |place, reads: bool, writes: bool| {
            transfer.reads.extend(reads.then_some(place));
            transfer.writes.extend(writes.then_some(place));
        };
        let operand = i.op_kinds().position(|kind| kind == OpKind::Memory);
        let memory = operand.map(|operand| info.op_access(operand as u32));
        let memory = memory.filter(|&access| is_read(access) || is_write(access));
        for used in info.used_registers() {
            let (register, access) = (used.register().full_register(), used.access());
            let is_it =
                |n| is_read(info.op_access(n)) && i.op_register(n).full_register() == register;
            let forms_address = memory.is_some()
                && [i.memory_base(), i.memory_index()].contains(&register)
                && !(0..i.op_count()).any(is_it);
            if register != RSP || i.mnemonic() == Mnemonic::Mov {
                let reads = is_read(access) && !forms_address;
                note(Place::Register(register), reads, is_write(access));
            }
        }
        note(Place::Flags, i.rflags_read() != 0, i.rflags_modified() != 0);
        match slot.zip(memory) {
            Some((slot, access)) => note(Place::Stack(slot), is_read(access), is_write(access)),
            None => transfer.memory = memory,
        }
        transfer
    }
}
