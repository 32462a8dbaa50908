//! An instruction's operands, for the interpreters: the gate's, the linter's and the unwinder's.

use iced_x86::{Instruction, InstructionInfo, OpAccess, OpKind, Register};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Operand {
    Register(Register),
    Memory(Address),
    /// Sign-extended where the instruction does that.
    Immediate(u64),
    /// A branch target, the implicit memory of a string instruction, or no operand at all.
    Other,
}

/// A memory operand: `base + index * scale + offset`.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Address {
    /// `Register::None` for an operand that is relative to rip, whose `offset` is the address.
    pub base: Register,
    pub index: Register,
    pub scale: u32,
    pub offset: u64,
    /// It counts from fs or gs, which no interpreter knows.
    pub is_thread_local: bool,
}

impl Operand {
    pub fn of(instruction: &Instruction, number: u32) -> Operand {
        match instruction.op_kind(number) {
            _ if number >= instruction.op_count() => Operand::Other,
            OpKind::Register => Operand::Register(instruction.op_register(number)),
            OpKind::Memory => Operand::Memory(Address::of(instruction)),
            _ => (instruction.try_immediate(number)).map_or(Operand::Other, Operand::Immediate),
        }
    }
}

impl Address {
    pub fn of(instruction: &Instruction) -> Address {
        let base = instruction.memory_base();
        Address {
            base: if base.is_ip() { Register::None } else { base },
            index: instruction.memory_index(),
            scale: instruction.memory_index_scale(),
            offset: instruction.memory_displacement64(),
            is_thread_local: matches!(instruction.segment_prefix(), Register::FS | Register::GS),
        }
    }

    /// Where a register points.
    pub fn at(base: Register) -> Address {
        Address {
            base,
            index: Register::None,
            scale: 1,
            offset: 0,
            is_thread_local: false,
        }
    }

    pub fn plus(self, bytes: u64) -> Address {
        let offset = self.offset.wrapping_add(bytes);
        Address { offset, ..self }
    }

    /// Whether it is just `base + offset`.
    pub fn is_plain(self) -> bool {
        self.index == Register::None && !self.is_thread_local
    }
}

/// Whether the old value can matter. After a conditional write, it may still be there.
pub fn is_read(access: OpAccess) -> bool {
    !matches!(
        access,
        OpAccess::None | OpAccess::Write | OpAccess::NoMemAccess
    )
}

pub fn is_write(access: OpAccess) -> bool {
    use OpAccess::{CondWrite, ReadCondWrite, ReadWrite, Write};
    matches!(access, Write | CondWrite | ReadWrite | ReadCondWrite)
}

/// The implicit ones too.
pub fn written_registers(info: &InstructionInfo) -> impl Iterator<Item = Register> {
    let written = (info.used_registers().iter()).filter(|used| is_write(used.access()));
    written.map(|used| used.register())
}
