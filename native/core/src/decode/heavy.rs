//! Floating-point arithmetic and integer multiplication, which draw the most current when wide.

use std::sync::LazyLock;

use iced_x86::{Instruction, Mnemonic};

/// The starts of their mnemonics in Intel's SDM. Moves, shuffles, logic, comparisons and
/// conversions are light, whatever their element type.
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

static BY_MNEMONIC: LazyLock<Vec<bool>> = LazyLock::new(|| {
    let is_heavy = |mnemonic| {
        let name = format!("{mnemonic:?}").to_ascii_lowercase();
        mnemonic != NOT_HEAVY && HEAVY.iter().any(|start| name.starts_with(start))
    };
    Mnemonic::values().map(is_heavy).collect()
});

/// Whether the instruction is heavy if it is wide.
pub fn is_heavy_operation(instruction: &Instruction) -> bool {
    BY_MNEMONIC[instruction.mnemonic() as usize]
}
