//! The CPUs on which the analysis tries the code, and what `cpuid` answers on each.
//!
//! Bit positions are from the Intel SDM, vol. 2A, and the AMD APM, vol. 3. Features by generation
//! are as gcc's `-march` lists them.

use std::sync::LazyLock;

use super::value::{Bits, Value};
use crate::decode::FEATURES;

/// A bit for each entry of `MODELS`.
pub(super) type Cpus = u32;
pub(super) const COUNT: usize = MODELS.len();
pub(super) const ALL: Cpus = (1 << COUNT) - 1;
/// It has nothing past baseline x86-64.
pub(super) const OLDEST: Cpus = 1;
/// It has every feature, so that no check fails on all models. Its vendor and family are open.
pub(super) const FUTURE: Cpus = 1 << (COUNT - 1);

/// The name, the signature in leaf 1, the model that it builds on, and the features that it adds.
#[rustfmt::skip]
const MODELS: [(&str, u32, &str, &str); 19] = [
    ("AMD K8", 0xf48, "", "fpu tsc cx8 cmov clflush mmx fxsr sse sse2 syscall lm"),
    ("Core 2", 0x6f6, "AMD K8", "pni ssse3 cx16 lahf_lm monitor"),
    ("Penryn", 0x10676, "Core 2", "sse4_1"),
    ("Nehalem", 0x106a5, "Penryn", "sse4_2 popcnt rdtscp"),
    ("Westmere", 0x206c2, "Nehalem", "aes pclmulqdq"),
    ("Sandy Bridge", 0x206a7, "Westmere", "avx xsave osxsave xsaveopt"),
    ("Ivy Bridge", 0x306a9, "Sandy Bridge", "f16c rdrand fsgsbase"),
    ("AMD Piledriver", 0x600f20, "Sandy Bridge", "f16c fma fma4 xop abm bmi1 tbm sse4a lwp"),
    ("Goldmont", 0x506c9, "Westmere",
        "movbe rdrand rdseed sha_ni fsgsbase clflushopt xsave osxsave xsaveopt xsavec xsaves"),
    ("Haswell", 0x306c3, "Ivy Bridge", "avx2 fma bmi1 bmi2 abm movbe"),
    ("Broadwell", 0x406f1, "Haswell", "adx rdseed rtm"),
    ("AMD Zen 2", 0x830f10, "Haswell",
        "adx rdseed sha_ni sse4a clflushopt clwb clzero mwaitx rdpid rdpru xsavec xsaves"),
    ("Skylake-SP", 0x50654, "Broadwell",
        "avx512f avx512cd avx512bw avx512dq avx512vl clflushopt clwb pku xsavec xsaves"),
    ("Cascade Lake", 0x50657, "Skylake-SP", "avx512_vnni"),
    ("Alder Lake", 0x90672, "Haswell",
        "adx rdseed sha_ni gfni vaes vpclmulqdq avx_vnni clflushopt clwb pku rdpid xsavec xsaves \
         movdiri movdir64b serialize waitpkg ptwrite user_shstk"),
    ("Ice Lake", 0x606a6, "Cascade Lake",
        "avx512ifma avx512vbmi avx512_vbmi2 avx512_bitalg avx512_vpopcntdq gfni vaes vpclmulqdq \
         sha_ni rdpid"),
    ("Sapphire Rapids", 0x806f8, "Ice Lake",
        "avx512_bf16 avx512_fp16 avx_vnni amx_tile amx_int8 amx_bf16 movdiri movdir64b serialize \
         waitpkg enqcmd tsxldtrk uintr ptwrite user_shstk"),
    ("AMD Zen 3", 0xa00f11, "AMD Zen 2", "vaes vpclmulqdq pku user_shstk"),
    ("a future CPU", 0, "Sapphire Rapids", ""),
];

/// A leaf, a subleaf, a register (eax, ebx, ecx, edx), and the bit of each feature in it.
#[rustfmt::skip]
const BITS: [(u64, u64, usize, &str); 10] = [
    (1, 0, 2, "0:pni 1:pclmulqdq 3:monitor 9:ssse3 12:fma 13:cx16 19:sse4_1 20:sse4_2 22:movbe \
        23:popcnt 25:aes 26:xsave 27:osxsave 28:avx 29:f16c 30:rdrand"),
    (1, 0, 3, "0:fpu 4:tsc 8:cx8 15:cmov 19:clflush 23:mmx 24:fxsr 25:sse 26:sse2"),
    (7, 0, 1, "0:fsgsbase 3:bmi1 5:avx2 8:bmi2 11:rtm 16:avx512f 17:avx512dq 18:rdseed 19:adx \
        21:avx512ifma 23:clflushopt 24:clwb 26:avx512pf 27:avx512er 28:avx512cd 29:sha_ni \
        30:avx512bw 31:avx512vl"),
    (7, 0, 2, "0:prefetchwt1 1:avx512vbmi 3:pku 4:pku 5:waitpkg 6:avx512_vbmi2 7:user_shstk 8:gfni \
        9:vaes 10:vpclmulqdq 11:avx512_vnni 12:avx512_bitalg 14:avx512_vpopcntdq 22:rdpid \
        23:keylocker 27:movdiri 28:movdir64b 29:enqcmd"),
    (7, 0, 3, "2:avx512_4vnniw 3:avx512_4fmaps 5:uintr 8:avx512_vp2intersect 14:serialize \
        16:tsxldtrk 22:amx_bf16 23:avx512_fp16 24:amx_tile 25:amx_int8"),
    (7, 1, 0, "0:sha512 1:sm3 2:sm4 3:rao_int 4:avx_vnni 5:avx512_bf16 7:cmpccxadd 21:amx_fp16 \
        23:avx_ifma"),
    (7, 1, 3, "4:avx_vnni_int8 5:avx_ne_convert 8:amx_complex 10:avx_vnni_int16"),
    (0xd, 1, 0, "0:xsaveopt 1:xsavec 3:xsaves"),
    (0x8000_0001, 0, 2, "0:lahf_lm 5:abm 6:sse4a 11:xop 15:lwp 16:fma4 21:tbm 29:mwaitx"),
    (0x8000_0001, 0, 3, "11:syscall 27:rdtscp 29:lm 30:3dnowext 31:3dnow"),
];
/// The register state that the system saves, which `xgetbv` reads.
const XCR0: &str = "0:fpu 1:sse 2:avx 5:avx512f 6:avx512f 7:avx512f 17:amx_tile 18:amx_tile";
/// These tell of caches, topology, power and names, so a branch on them guards nothing.
fn tells_no_features(leaf: u64) -> bool {
    matches!(leaf, 2..=6 | 0xa | 0xb | 0x15 | 0x16 | 0x18 | 0x1f | 0x8000_0002..=0x8000_0007)
        || matches!(leaf, 0x8000_001d | 0x8000_001e | 0x4000_0000..=0x4fff_ffff)
}

pub(super) fn name(cpu: usize) -> &'static str {
    MODELS[cpu].0
}

pub(super) fn each(cpus: Cpus) -> impl Iterator<Item = usize> {
    (0..COUNT).filter(move |cpu| cpus >> cpu & 1 != 0)
}

fn matching(wanted: impl Fn(usize) -> bool) -> Cpus {
    each(ALL).filter(|&cpu| wanted(cpu)).map(|c| 1 << c).sum()
}

fn has(cpu: usize, feature: &str) -> bool {
    let (_, _, base, added) = MODELS[cpu];
    let base = MODELS.iter().position(|model| model.0 == base);
    1 << cpu == FUTURE
        || added.split_whitespace().any(|name| name == feature)
        || base.is_some_and(|base| has(base, feature))
}

/// The CPUs that have a feature, or a register width.
pub(super) fn having(feature: &str) -> Cpus {
    static KNOWN: LazyLock<Vec<Cpus>> = LazyLock::new(|| {
        let all = FEATURES.iter();
        all.map(|f| matching(|cpu| has(cpu, f.name))).collect()
    });
    match feature {
        "ymm" => having("avx"),
        "zmm" => having("avx512f"),
        _ => match FEATURES.iter().position(|known| known.name == feature) {
            Some(index) => KNOWN[index],
            None => matching(|cpu| has(cpu, feature)),
        },
    }
}

/// The CPUs of an x86-64 level or above.
pub(super) fn of_level(level: u8) -> Cpus {
    let needed = FEATURES
        .iter()
        .filter(|f| f.level.is_some_and(|l| l <= level));
    needed.fold(ALL, |cpus, feature| cpus & having(feature.name))
}

/// A register whose listed bits tell of features. Its other bits are unreadable.
fn register(bits: &str) -> Value {
    let mut lanes = [Bits::HIDDEN.low(4); COUNT];
    for (bit, feature) in bits.split_whitespace().filter_map(|f| f.split_once(':')) {
        let (bit, cpus) = (1 << bit.parse::<u32>().unwrap_or(0), having(feature));
        for (cpu, lane) in lanes.iter_mut().enumerate() {
            lane.known |= bit;
            lane.hidden &= !bit;
            lane.value |= bit * u64::from(cpus >> cpu & 1);
        }
    }
    Value::by_cpu(|cpu| lanes[cpu])
}

fn by_model(answer: impl Fn(&str, u32) -> u32) -> Value {
    Value::by_cpu(|cpu| match 1 << cpu {
        FUTURE => Bits::HIDDEN.low(4),
        _ => Bits::exactly(answer(MODELS[cpu].0, MODELS[cpu].1).into()),
    })
}

/// eax, ebx, ecx and edx.
pub(super) fn cpuid(leaf: Option<u64>, subleaf: Option<u64>) -> [Value; 4] {
    static REGISTERS: LazyLock<[Value; BITS.len()]> = LazyLock::new(|| BITS.map(|b| register(b.3)));
    let vendor = |intel: &[u8; 4], amd: &[u8; 4]| {
        by_model(|name, _| u32::from_le_bytes(*if name.starts_with("AMD") { amd } else { intel }))
    };
    // Code that sets no subleaf for leaf 7 means the first.
    let subleaf = subleaf
        .filter(|_| matches!(leaf, Some(7 | 0xd)))
        .unwrap_or(0);
    std::array::from_fn(|index| match (leaf, index) {
        (Some(0), 0) => by_model(|_, _| 0xd),
        (Some(0), 1) => vendor(b"Genu", b"Auth"),
        (Some(0), 2) => vendor(b"ntel", b"cAMD"),
        (Some(0), _) => vendor(b"ineI", b"enti"),
        (Some(1), 0) => by_model(|_, signature| signature),
        (Some(1), 1) => Value::UNKNOWN,
        (Some(7), 0) if subleaf == 0 => by_model(|_, _| 1),
        (Some(0x8000_0000), 0) => by_model(|_, _| 0x8000_0008),
        (Some(leaf), _) if tells_no_features(leaf) => Value::UNKNOWN,
        _ => (BITS.iter())
            .position(|row| (Some(row.0), row.1, row.2) == (leaf, subleaf, index))
            .map_or_else(|| Value::unreadable().low(4), |row| REGISTERS[row].clone()),
    })
}

pub(super) fn xgetbv() -> Value {
    static ANSWER: LazyLock<Value> = LazyLock::new(|| register(XCR0));
    ANSWER.clone()
}
