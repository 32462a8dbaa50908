//! The state of the upper halves of ymm0-15, and how an instruction changes it.
//!
//! Registers 16 to 31 are out of SSE's reach, so they never make the state dirty.

use iced_x86::{Instruction, Mnemonic, OpKind, Register};

use crate::decode::operand::{is_read, is_write, with_info};

/// A bit for each of the vector registers 0 to 15.
pub(super) type Registers = u16;
pub(super) const ARGUMENT_REGISTERS: Registers = 0xff;
pub(super) const RETURN_REGISTER: Registers = 1;

/// The default is the state after `vzeroupper`.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub(super) struct Upper {
    /// On some path, a wide write has had no `vzeroupper` after it.
    pub dirty: bool,
    /// On every dirty path, these hold a vector that nothing has read: it must be for someone else.
    pub unread: Registers,
    /// On every path, these still hold what the caller left in them.
    pub inherited: Registers,
    /// ymm0 was last written by a plain load from memory.
    pub is_loaded: bool,
    /// A vector has been stored outside the stack, which is then what the function is for.
    pub has_stored: bool,
}

impl Upper {
    pub fn merge(self, other: Upper) -> Upper {
        let unread = match (self.dirty, other.dirty) {
            (true, false) => self.unread,
            (false, true) => other.unread,
            _ => self.unread & other.unread,
        };
        Upper {
            dirty: self.dirty || other.dirty,
            unread,
            inherited: self.inherited & other.inherited,
            is_loaded: self.is_loaded || other.is_loaded,
            has_stored: self.has_stored || other.has_stored,
        }
    }

    /// Go past an instruction. Returns the caller's vectors that it reads.
    pub fn step(&mut self, instruction: &Instruction) -> Registers {
        if cleans(instruction) {
            *self = Upper::default();
            return 0;
        }
        let accesses = with_info(instruction, |of| [0, 1, 2, 3, 4].map(|n| of.op_access(n)));
        let (mut reads, mut reads_wide, mut writes) = (bit(instruction.memory_index()), 0, 0);
        let is_constant = makes_constant(instruction);
        for (operand, access) in (0..instruction.op_count()).zip(accesses) {
            let register = instruction.op_register(operand);
            let is_input = !(register.is_xmm() || is_constant || instruction.is_vsib());
            reads |= bit(register) * u16::from(is_read(access));
            reads_wide |= bit(register) * u16::from(is_read(access) && is_input);
            writes |= bit(register) * u16::from(is_write(access));
        }
        // A gather writes its mask register too, but only to clear it.
        let first = instruction.op0_register();
        let writes_wide = bit(first) * u16::from(is_write(accesses[0]) && !first.is_xmm());
        // Compilers make a zero vector of any width with an xmm instruction.
        let zeroes = is_constant && is_xor(instruction);
        let inputs = reads_wide & self.inherited;
        self.dirty |= writes_wide != 0;
        self.unread = self.unread & !(reads | writes) | writes_wide;
        self.inherited &= !writes;
        if writes & RETURN_REGISTER != 0 {
            self.unread |= RETURN_REGISTER * u16::from(zeroes);
            self.is_loaded =
                instruction.op_count() == 2 && instruction.op1_kind() == OpKind::Memory;
        }
        self.has_stored |= instruction.op0_kind() == OpKind::Memory
            && reads_wide != 0
            && !matches!(instruction.memory_base(), Register::RSP | Register::RBP);
        inputs
    }

    /// Whether ymm0 holds a result, as opposed to a load that turned out not to be needed.
    pub fn returns_vector(self) -> bool {
        self.unread & RETURN_REGISTER != 0 && !(self.is_loaded && self.has_stored)
    }
}

pub(crate) fn cleans(instruction: &Instruction) -> bool {
    use Mnemonic::{Vzeroall, Vzeroupper};
    matches!(instruction.mnemonic(), Vzeroupper | Vzeroall)
}

fn bit(register: Register) -> Registers {
    let bit = Registers::from(register.is_vector_register());
    bit.unbounded_shl(register.number() as u32)
}

fn is_xor(instruction: &Instruction) -> bool {
    use Mnemonic::{Vpxor, Vpxord, Vpxorq, Vxorpd, Vxorps};
    [Vpxor, Vpxord, Vpxorq, Vxorps, Vxorpd].contains(&instruction.mnemonic())
}

/// The idioms for all zeros and all ones, whose inputs may hold anything.
fn makes_constant(instruction: &Instruction) -> bool {
    use Mnemonic::*;
    const ALWAYS_TRUE: u8 = 0x0f;
    let same_inputs = instruction.op2_kind() == OpKind::Register
        && instruction.op1_register() == instruction.op2_register();
    match instruction.mnemonic() {
        Vpcmpeqb | Vpcmpeqw | Vpcmpeqd | Vpcmpeqq => same_inputs,
        Vcmpps | Vcmppd => instruction.immediate8() == ALWAYS_TRUE,
        Vpternlogd | Vpternlogq => matches!(instruction.immediate8(), 0 | 0xff),
        _ => same_inputs && is_xor(instruction),
    }
}
