//! How one place in a file mentions another.

use iced_x86::{Instruction, Mnemonic, OpKind};

/// From the weakest sign of code to the strongest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Use {
    /// Read or written as data.
    Load,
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

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Reference {
    pub target: u64,
    pub how: Use,
}

impl Reference {
    pub fn new(target: u64, how: Use) -> Self {
        Reference { target, how }
    }

    pub fn made_by(instruction: &Instruction) -> Option<Self> {
        let mnemonic = instruction.mnemonic();
        let (target, how) = if instruction.op0_kind() == OpKind::NearBranch64 {
            let is_call = mnemonic == Mnemonic::Call;
            let how = if is_call { Use::Call } else { Use::Jump };
            (instruction.near_branch64(), how)
        } else if instruction.is_ip_rel_memory_operand() {
            let is_lea = mnemonic == Mnemonic::Lea;
            let how = match mnemonic {
                Mnemonic::Nop | Mnemonic::Prefetchit0 | Mnemonic::Prefetchit1 => return None,
                _ if is_lea => Use::Address,
                _ => Use::Load,
            };
            (instruction.ip_rel_memory_address(), how)
        } else if mnemonic == Mnemonic::Mov
            && matches!(
                instruction.op1_kind(),
                OpKind::Immediate32 | OpKind::Immediate32to64
            )
        {
            (instruction.immediate32().into(), Use::Label)
        } else {
            return None;
        };
        Some(Reference { target, how })
    }
}
