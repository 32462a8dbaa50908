//! An instruction's operands, and the addresses that they refer to.

use std::cell::RefCell;

use iced_x86::{Instruction, InstructionInfo, InstructionInfoFactory as Factory};
use iced_x86::{Mnemonic, OpAccess, OpKind, Register};

use crate::formats::Image;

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
    use OpAccess::{NoMemAccess, None, Write};
    !matches!(access, None | Write | NoMemAccess)
}

pub fn is_write(access: OpAccess) -> bool {
    use OpAccess::{CondWrite, ReadCondWrite, ReadWrite, Write};
    matches!(access, Write | CondWrite | ReadWrite | ReadCondWrite)
}

/// Lends the details of an instruction. A new factory for each would slow the lint by a tenth.
pub(crate) fn with_info<T>(of: &Instruction, ask: impl FnOnce(&InstructionInfo) -> T) -> T {
    thread_local!(static FACTORY: RefCell<Factory> = RefCell::new(Factory::new()));
    FACTORY.with_borrow_mut(|factory| ask(factory.info(of)))
}

/// The implicit ones too.
pub fn written_registers(info: &InstructionInfo) -> impl Iterator<Item = Register> {
    let written = (info.used_registers().iter()).filter(|used| is_write(used.access()));
    written.map(|used| used.register())
}

/// How one place in a file mentions another. From the weakest sign of code to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Use {
    Load,
    Store,
    /// It holds the target of a call or a jump.
    Through,
    /// A local label, a case of a jump table, or a number that may be an address.
    Label,
    /// Its address is taken, so it is a function or a table.
    Address,
    /// A global symbol with no type.
    Export,
    Jump,
    /// Called, or declared to be a function.
    Call,
}

impl Use {
    /// Of its branch target or its memory operand.
    pub fn of(instruction: &Instruction) -> Option<Use> {
        use Mnemonic::{Call, Cmp, Jmp, Lea, Nop, Prefetchit0, Prefetchit1, Push, Test};
        Some(match (instruction.mnemonic(), instruction.op0_kind()) {
            (Call, OpKind::NearBranch64) => Use::Call,
            (_, OpKind::NearBranch64) => Use::Jump,
            (Nop | Prefetchit0 | Prefetchit1, _) => return None,
            (Lea, _) => Use::Address,
            _ if instruction.memory_index() != Register::None => Use::Address,
            (Call | Jmp, _) => Use::Through,
            (Cmp | Test | Push, _) => Use::Load,
            (_, OpKind::Memory) => Use::Store,
            _ => Use::Load,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Reference {
    pub target: u64,
    pub how: Use,
}

impl Reference {
    pub fn new(target: u64, how: Use) -> Self {
        Reference { target, how }
    }

    #[inline]
    pub fn made_by(instruction: &Instruction) -> Option<Self> {
        let target = match (instruction.op0_kind(), instruction.op1_kind()) {
            (OpKind::NearBranch64, _) => instruction.near_branch64(),
            _ if instruction.is_ip_rel_memory_operand() => instruction.ip_rel_memory_address(),
            (_, OpKind::Immediate32 | OpKind::Immediate32to64) => {
                let label = Reference::new(instruction.immediate32().into(), Use::Label);
                return (instruction.mnemonic() == Mnemonic::Mov).then_some(label);
            }
            _ => return None,
        };
        Some(Reference::new(target, Use::of(instruction)?))
    }

    /// Its target, if it takes that as a pointer.
    pub fn taken_address(self, image: &Image) -> Option<u64> {
        let is_fixed = self.how == Use::Label && image.is_position_dependent();
        (is_fixed || self.how == Use::Address).then_some(self.target)
    }
}
