//! Short runs of one kind of instruction, each as dense as the core allows.

use std::arch::asm;

/// About a microsecond of work, at twelve instructions a round.
const ROUNDS: u64 = 300;

/// The name and the code of each load that this CPU can run.
pub fn supported() -> impl Iterator<Item = (&'static str, unsafe fn())> {
    let avx512 = is_x86_feature_detected!("avx512f");
    let loads: [(_, unsafe fn(), _); 5] = [
        ("scalar", scalar, true),
        ("light ymm", light_ymm, is_x86_feature_detected!("avx2")),
        ("heavy ymm", heavy_ymm, is_x86_feature_detected!("fma")),
        ("light zmm", light_zmm, avx512),
        ("heavy zmm", heavy_zmm, avx512),
    ];
    (loads.into_iter()).filter_map(|(name, code, present)| present.then_some((name, code)))
}

fn scalar() {
    // SAFETY: touches only the registers that it declares.
    unsafe {
        asm!(
            "2:",
            ".rept 3",
            "imul {value}, {value}",
            ".endr",
            "dec {rounds}",
            "jnz 2b",
            value = inout(reg) 3u64 => _,
            rounds = inout(reg) ROUNDS => _,
            options(nomem, nostack),
        );
    }
}

/// Twelve independent chains keep two units busy through a latency of up to six cycles.
/// `vzeroupper` matters: with the upper halves dirty, the license would never return.
macro_rules! vector_load {
    ($name:ident, $instruction:literal, $register:literal) => {
        unsafe fn $name() {
            // SAFETY: reads one float, and writes only registers that the C ABI lets it clobber.
            unsafe {
                asm!(
                    r".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12",
                    concat!("vbroadcastss ", $register, r"\n, dword ptr [rdi]"),
                    ".endr",
                    "2:",
                    r".irp n,0,1,2,3,4,5,6,7,8,9,10,11",
                    concat!($instruction, " ", $register, r"\n, ", $register, r"\n, ", $register, "12"),
                    ".endr",
                    "dec rcx",
                    "jnz 2b",
                    "vzeroupper",
                    in("rdi") &OPERAND,
                    inout("rcx") ROUNDS => _,
                    clobber_abi("C"),
                    options(readonly, nostack),
                );
            }
        }
    };
}

/// Small enough that repeated multiply-adds stay finite, and never denormal.
static OPERAND: f32 = 0.001;

vector_load!(light_ymm, "vpaddd", "ymm");
vector_load!(heavy_ymm, "vfmadd231ps", "ymm");
vector_load!(light_zmm, "vpaddd", "zmm");
vector_load!(heavy_zmm, "vfmadd231ps", "zmm");
