//! The state of the upper halves of ymm0-15, and how an instruction changes it.
//!
//! Registers 16 to 31 are out of SSE's reach, so they never make the state dirty.

use iced_x86::{
    EncodingKind, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};

/// A bit for each of the vector registers 0 to 15.
pub(super) type Registers = u16;
pub(super) const ARGUMENT_REGISTERS: Registers = 0xff;
pub(super) const RETURN_REGISTER: Registers = 1;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Upper {
    /// On some path, a wide write has had no `vzeroupper` after it.
    pub dirty: bool,
    /// On every dirty path, these hold a vector that nothing has read: it must be for someone else.
    pub unread: Registers,
    /// The others still hold what the caller left in them.
    pub written: Registers,
    /// ymm0 was last written by a plain load from memory.
    pub is_loaded: bool,
    /// A vector has been stored outside the stack, which is then what the function is for.
    pub has_stored: bool,
}

impl Upper {
    pub const ON_ENTRY: Upper = Upper {
        written: 0,
        ..Upper::CLEAN
    };
    pub const CLEAN: Upper = Upper {
        dirty: false,
        unread: 0,
        written: Registers::MAX,
        is_loaded: false,
        has_stored: false,
    };

    pub fn merge(self, other: Upper) -> Upper {
        let unread = match (self.dirty, other.dirty) {
            (true, false) => self.unread,
            (false, true) => other.unread,
            _ => self.unread & other.unread,
        };
        Upper {
            dirty: self.dirty || other.dirty,
            unread,
            written: self.written | other.written,
            is_loaded: self.is_loaded || other.is_loaded,
            has_stored: self.has_stored || other.has_stored,
        }
    }

    pub fn after(self, usage: &Usage) -> Upper {
        if usage.cleans {
            return Upper::CLEAN;
        }
        Upper {
            dirty: self.dirty || usage.writes_wide != 0,
            unread: self.unread & !(usage.reads | usage.writes) | usage.writes_wide | usage.zeroes,
            written: self.written | usage.writes,
            is_loaded: match usage.writes & RETURN_REGISTER {
                0 => self.is_loaded,
                _ => usage.loads,
            },
            has_stored: self.has_stored || usage.stores,
        }
    }

    /// Whether ymm0 holds a result, as opposed to a load that turned out not to be needed.
    pub fn returns_vector(self) -> bool {
        self.unread & RETURN_REGISTER != 0 && !(self.is_loaded && self.has_stored)
    }
}

/// What one instruction does with the vector registers.
#[derive(Default)]
pub(super) struct Usage {
    pub reads: Registers,
    pub reads_wide: Registers,
    pub writes: Registers,
    pub writes_wide: Registers,
    /// Compilers make a zero vector of any width with an xmm instruction.
    pub zeroes: Registers,
    pub cleans: bool,
    pub loads: bool,
    pub stores: bool,
    pub is_legacy_sse: bool,
}

impl Usage {
    pub fn of(instruction: &Instruction, factory: &mut InstructionInfoFactory) -> Usage {
        let mut usage = Usage {
            cleans: cleans(instruction),
            reads: bit(instruction.memory_index()),
            ..Usage::default()
        };
        let info = factory.info(instruction);
        let is_legacy = instruction.encoding() == EncodingKind::Legacy;
        let ignores_inputs = makes_constant(instruction) || instruction.is_vsib();
        for operand in 0..instruction.op_count() {
            let register = instruction.op_register(operand);
            let access = info.op_access(operand);
            let (any, wide) = (bit(register), bit(register) * u16::from(!register.is_xmm()));
            usage.is_legacy_sse |= is_legacy && register.is_xmm();
            if !matches!(access, OpAccess::Write | OpAccess::None) {
                usage.reads |= any;
                usage.reads_wide |= if ignores_inputs { 0 } else { wide };
            }
            if !matches!(access, OpAccess::Read | OpAccess::CondRead | OpAccess::None) {
                usage.writes |= any;
                // A gather writes its mask register too, but only to clear it.
                usage.writes_wide |= if operand == 0 { wide } else { 0 };
            }
        }
        usage.loads = instruction.op_count() == 2 && instruction.op1_kind() == OpKind::Memory;
        usage.stores = instruction.op0_kind() == OpKind::Memory
            && usage.reads_wide != 0
            && !matches!(instruction.memory_base(), Register::RSP | Register::RBP);
        if !is_legacy && is_xor(instruction) && makes_constant(instruction) {
            usage.zeroes = usage.writes & RETURN_REGISTER;
        }
        usage
    }
}

pub(crate) fn cleans(instruction: &Instruction) -> bool {
    use Mnemonic::{Vzeroall, Vzeroupper};
    matches!(instruction.mnemonic(), Vzeroupper | Vzeroall)
}

fn bit(register: Register) -> Registers {
    match register.is_vector_register() {
        true => 1u16.checked_shl(register.number() as u32).unwrap_or(0),
        false => 0,
    }
}

fn is_xor(instruction: &Instruction) -> bool {
    use Mnemonic::{Vpxor, Vpxord, Vpxorq, Vxorpd, Vxorps};
    matches!(
        instruction.mnemonic(),
        Vpxor | Vpxord | Vpxorq | Vxorps | Vxorpd
    )
}

/// The idioms for all zeros and all ones, whose inputs may hold anything.
fn makes_constant(instruction: &Instruction) -> bool {
    use Mnemonic::{
        Vcmppd, Vcmpps, Vpcmpeqb, Vpcmpeqd, Vpcmpeqq, Vpcmpeqw, Vpternlogd, Vpternlogq,
    };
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
