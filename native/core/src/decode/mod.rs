//! What an instruction asks of the CPU, how long it is, and what it refers to.

mod features;
mod fingerprint;
pub(crate) mod newer;
pub mod operand;
pub(crate) mod padding;
mod shape;
mod skim;
pub(crate) mod work;

use iced_x86::{EncodingKind, FlowControl, Instruction, Mnemonic, Register};

pub(crate) use features::features;
pub use features::{FEATURES, FeatureSet};
pub(crate) use fingerprint::Fingerprint;
pub(crate) use operand::{Reference, Use};
pub(crate) use skim::{functions_per_task, skim};
pub use work::{is_heavy_operation, is_packed};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Width {
    #[default]
    Scalar,
    Ymm,
    Zmm,
}

impl Width {
    pub fn name(self) -> &'static str {
        match self {
            Width::Scalar => "scalar",
            Width::Ymm => "ymm",
            Width::Zmm => "zmm",
        }
    }

    /// 0 unless it is wide.
    pub(crate) fn bits(self) -> u32 {
        256 * self as u32
    }
}

pub(crate) fn widest(instructions: &[Instruction]) -> Width {
    instructions.iter().map(width).max().unwrap_or_default()
}

/// By its widest vector register, the index of a gather or scatter included.
pub fn width(instruction: &Instruction) -> Width {
    if instruction.encoding() == EncodingKind::Legacy {
        return Width::Scalar;
    }
    let of = |register: Register| match register {
        _ if register.is_zmm() => Width::Zmm,
        _ if register.is_ymm() => Width::Ymm,
        _ => Width::Scalar,
    };
    let operands = (0..4).map(|operand| of(instruction.op_register(operand)));
    operands.fold(of(instruction.memory_index()), Width::max)
}

/// The license that an instruction can ask of a Skylake-SP core.
pub fn license(width: Width, heavy: bool) -> u8 {
    match (width, heavy) {
        (Width::Zmm, true) => 2,
        (Width::Zmm, false) | (Width::Ymm, true) => 1,
        _ => 0,
    }
}

/// Indirect jumps aside.
pub(crate) fn is_jump(instruction: &Instruction) -> bool {
    use FlowControl::{ConditionalBranch, UnconditionalBranch};
    let flow = instruction.flow_control();
    matches!(flow, ConditionalBranch | UnconditionalBranch)
        || instruction.mnemonic() == Mnemonic::Xbegin
}

pub(crate) fn falls_through(instruction: &Instruction) -> bool {
    use FlowControl::{Exception, IndirectBranch, Return, UnconditionalBranch};
    match instruction.flow_control() {
        UnconditionalBranch | IndirectBranch | Return | Exception => false,
        _ => !matches!(instruction.mnemonic(), Mnemonic::Int3 | Mnemonic::Hlt),
    }
}
