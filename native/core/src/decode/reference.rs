//! How one place in a file mentions another.

use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use crate::formats::Image;

/// From the weakest sign of code to the strongest.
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
