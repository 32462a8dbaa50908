//! What kind of work a vector instruction does, by the start of its mnemonic in Intel's SDM.
//!
//! This tells heavy code from light, and packed 128-bit code from scalar arithmetic and plain
//! moves, which use the same registers.

use std::sync::LazyLock;

use iced_x86::{EncodingKind, Instruction, Mnemonic, OpKind};

#[derive(Clone, Copy, PartialEq)]
enum Work {
    /// Arithmetic on every lane.
    Packed,
    /// Logic or a shuffle. Scalar code uses these too, for `fabs`, negation and selection.
    Bitwise,
    /// Floating-point arithmetic on the lowest lane.
    Scalar,
    /// A move, comparison or conversion of one floating-point number.
    ScalarMove,
    /// A copy, or the building and taking apart of a vector.
    Move,
}

/// Floating-point arithmetic and integer multiplication draw the most current when wide. Moves,
/// shuffles, logic, comparisons and conversions are light, whatever their element type.
#[rustfmt::skip]
const HEAVY: &[&str] = &[
    // Floating point: the basic operations, and fused and dot products.
    "vadd", "vsub", "vhadd", "vhsub", "vmul", "vdiv", "vsqrt", "vmin", "vmax",
    "vfmadd", "vfmsub", "vfnmadd", "vfnmsub", "vfmulc", "vfcmadd", "vfcmul", "v4f",
    "vdpp", "vdpbf16",
    // Floating point: approximation, rounding and scaling.
    "vrcp", "vrsqrt", "vexp2", "vround", "vrndscale", "vreduce", "vrange", "vscalef",
    "vgetexp", "vgetmant", "vfrcz",
    // Integer multiplication, with or without accumulation.
    "vpmul", "vpmadd", "vpdp", "vp4dp",
];
/// Selects bit fields, despite its name.
const NOT_HEAVY: Mnemonic = Mnemonic::Vpmultishiftqb;

/// From here on, without the `v` of their VEX forms.
#[rustfmt::skip]
const MOVES: &[&str] = &[
    "mov", "lddqu", "broadcast", "pbroadcast", "insert", "pinsr", "extract", "pextr", "pshufd",
    "pshufl", "shufp", "permil", "unpck", "punpckldq", "punpcklqdq", "punpcklbw", "punpcklwd",
];
const SCALAR_MOVES: &[&str] = &["mov", "cvt", "comi", "ucomi", "cmp", "broadcast"];
#[rustfmt::skip]
const BITWISE: &[&str] = &[
    "and", "or", "xor", "blend", "pand", "por", "pxor", "pternlog", "cvtps2pd", "cvtpd2ps", "cvtdq2",
];

static WORK: LazyLock<Vec<Work>> = LazyLock::new(|| {
    by_mnemonic(|name| {
        let name = name.strip_prefix('v').unwrap_or(name);
        let starts = |starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
        let has_one_lane = ["ss", "sd", "sh"].iter().any(|kind| {
            (name.ends_with(kind) && !name.starts_with('p')) || name.contains(&format!("{kind}2"))
        });
        match has_one_lane {
            true if starts(SCALAR_MOVES) => Work::ScalarMove,
            true => Work::Scalar,
            false if starts(MOVES) => Work::Move,
            false if starts(BITWISE) => Work::Bitwise,
            false => Work::Packed,
        }
    })
});

fn by_mnemonic<T>(classify: impl Fn(&str) -> T) -> Vec<T> {
    let names = Mnemonic::values().map(|mnemonic| format!("{mnemonic:?}").to_ascii_lowercase());
    names.map(|name| classify(&name)).collect()
}

/// Whether the instruction is heavy if it is wide.
pub fn is_heavy_operation(instruction: &Instruction) -> bool {
    static IS_HEAVY: LazyLock<Vec<bool>> =
        LazyLock::new(|| by_mnemonic(|name| HEAVY.iter().any(|start| name.starts_with(start))));
    IS_HEAVY[instruction.mnemonic() as usize] && instruction.mnemonic() != NOT_HEAVY
}

fn uses_xmm(instruction: &Instruction) -> bool {
    (0..2).any(|operand| instruction.op_register(operand).is_xmm())
}

fn work(instruction: &Instruction) -> Option<Work> {
    let work = uses_xmm(instruction).then(|| WORK[instruction.mnemonic() as usize])?;
    // `pxor xmm0, xmm0` and `pcmpeqd xmm0, xmm0` only make a constant.
    let (last, mnemonic) = (instruction.op_count() - 1, instruction.mnemonic());
    let makes_constant = instruction.op_kind(last) == OpKind::Register
        && instruction.op_register(last) == instruction.op_register(last.saturating_sub(1))
        && (work == Work::Bitwise || matches!(mnemonic, Mnemonic::Pcmpeqd | Mnemonic::Vpcmpeqd));
    Some(if makes_constant { Work::Move } else { work })
}

/// Whether a block with no wider registers works on whole xmm registers, rather than on one lane.
pub fn is_packed(block: &[Instruction]) -> bool {
    let count = |kind| block.iter().filter(|i| work(i) == Some(kind)).count();
    match count(Work::Packed) {
        0 => count(Work::Bitwise) > 0 && count(Work::Scalar) + count(Work::ScalarMove) == 0,
        packed => packed >= count(Work::Scalar),
    }
}

pub(crate) fn is_scalar_arithmetic(instruction: &Instruction) -> bool {
    work(instruction) == Some(Work::Scalar)
}

/// SSE in its encoding from before AVX, which leaves the upper halves of the registers alone.
pub(crate) fn is_legacy_sse(instruction: &Instruction) -> bool {
    instruction.encoding() == EncodingKind::Legacy && uses_xmm(instruction)
}
