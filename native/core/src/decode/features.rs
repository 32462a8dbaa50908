//! CPU features past baseline x86-64.

use iced_x86::CpuidFeature::{self, *};
use iced_x86::{Instruction, Mnemonic};

use super::newer;

pub struct Feature {
    /// As in /proc/cpuinfo. The few that Linux does not list are spelled in the same style.
    pub name: &'static str,
    /// The microarchitecture level of the x86-64 psABI that brings it in.
    pub level: Option<u8>,
    cpuid: &'static [CpuidFeature],
}

const fn feature(name: &'static str, level: Option<u8>, cpuid: &'static [CpuidFeature]) -> Feature {
    Feature { name, level, cpuid }
}

/// Left out are what only a kernel can use, and the extensions that older CPUs run as `nop`:
/// CET's `endbr64`, MPX, HLE, `cldemote`, `prefetchw` and the instruction prefetches.
pub const FEATURES: &[Feature] = &[
    feature("lahf_lm", Some(2), &[]),
    feature("apx_f", None, &[]),
    feature("avx10_2", None, &[]),
    feature("cx16", Some(2), &[CMPXCHG16B]),
    feature("popcnt", Some(2), &[POPCNT]),
    feature("pni", Some(2), &[SSE3]),
    feature("ssse3", Some(2), &[SSSE3]),
    feature("sse4_1", Some(2), &[SSE4_1]),
    feature("sse4_2", Some(2), &[SSE4_2]),
    feature("avx", Some(3), &[AVX]),
    feature("avx2", Some(3), &[AVX2]),
    feature("bmi1", Some(3), &[BMI1]),
    feature("bmi2", Some(3), &[BMI2]),
    feature("f16c", Some(3), &[F16C]),
    feature("fma", Some(3), &[FMA]),
    feature("abm", Some(3), &[LZCNT]),
    feature("movbe", Some(3), &[MOVBE]),
    feature("xsave", Some(3), &[XSAVE]),
    feature("avx512f", Some(4), &[AVX512F]),
    feature("avx512bw", Some(4), &[AVX512BW]),
    feature("avx512cd", Some(4), &[AVX512CD]),
    feature("avx512dq", Some(4), &[AVX512DQ]),
    feature("avx512vl", Some(4), &[AVX512VL]),
    feature("avx512_4fmaps", None, &[AVX512_4FMAPS]),
    feature("avx512_4vnniw", None, &[AVX512_4VNNIW]),
    feature("avx512_bf16", None, &[AVX512_BF16]),
    feature("avx512_bitalg", None, &[AVX512_BITALG]),
    feature("avx512_fp16", None, &[AVX512_FP16]),
    feature("avx512ifma", None, &[AVX512_IFMA]),
    feature("avx512vbmi", None, &[AVX512_VBMI]),
    feature("avx512_vbmi2", None, &[AVX512_VBMI2]),
    feature("avx512_vnni", None, &[AVX512_VNNI]),
    feature("avx512_vp2intersect", None, &[AVX512_VP2INTERSECT]),
    feature("avx512_vpopcntdq", None, &[AVX512_VPOPCNTDQ]),
    feature("avx512er", None, &[AVX512ER]),
    feature("avx512pf", None, &[AVX512PF]),
    feature("amx_bf16", None, &[AMX_BF16]),
    feature("amx_complex", None, &[AMX_COMPLEX]),
    feature("amx_fp16", None, &[AMX_FP16]),
    feature("amx_int8", None, &[AMX_INT8]),
    feature("amx_tile", None, &[AMX_TILE]),
    feature("avx_ifma", None, &[AVX_IFMA]),
    feature("avx_ne_convert", None, &[AVX_NE_CONVERT]),
    feature("avx_vnni", None, &[AVX_VNNI]),
    feature("avx_vnni_int8", None, &[AVX_VNNI_INT8]),
    feature("avx_vnni_int16", None, &[AVX_VNNI_INT16]),
    feature("aes", None, &[AES]),
    feature("gfni", None, &[GFNI]),
    feature("pclmulqdq", None, &[PCLMULQDQ]),
    feature("sha_ni", None, &[SHA]),
    feature("sha512", None, &[SHA512]),
    feature("sm3", None, &[SM3]),
    feature("sm4", None, &[SM4]),
    feature("vaes", None, &[VAES]),
    feature("vpclmulqdq", None, &[VPCLMULQDQ]),
    feature("keylocker", None, &[KL]),
    feature("aeskle", None, &[AESKLE]),
    feature("wide_kl", None, &[WIDE_KL]),
    feature("adx", None, &[ADX]),
    feature("user_shstk", None, &[CET_SS]),
    feature("clflushopt", None, &[CLFLUSHOPT]),
    feature("clwb", None, &[CLWB]),
    feature("clzero", None, &[CLZERO]),
    feature("cmpccxadd", None, &[CMPCCXADD]),
    feature("enqcmd", None, &[ENQCMD]),
    feature("fsgsbase", None, &[FSGSBASE]),
    feature("monitor", None, &[MONITOR]),
    feature("mwaitx", None, &[MONITORX]),
    feature("movdir64b", None, &[MOVDIR64B]),
    feature("movdiri", None, &[MOVDIRI]),
    feature("pku", None, &[PKU]),
    feature("prefetchwt1", None, &[PREFETCHWT1]),
    feature("ptwrite", None, &[PTWRITE]),
    feature("rao_int", None, &[RAO_INT]),
    feature("rdpid", None, &[RDPID]),
    feature("rdpru", None, &[RDPRU]),
    feature("rdrand", None, &[RDRAND]),
    feature("rdseed", None, &[RDSEED]),
    feature("rdtscp", None, &[RDTSCP]),
    feature("rtm", None, &[RTM, HLE_or_RTM]),
    feature("serialize", None, &[SERIALIZE]),
    feature("tsxldtrk", None, &[TSXLDTRK]),
    feature("uintr", None, &[UINTR]),
    feature("waitpkg", None, &[WAITPKG]),
    feature("xsavec", None, &[XSAVEC]),
    feature("xsaveopt", None, &[XSAVEOPT]),
    feature("xsaves", None, &[XSAVES]),
    feature("3dnow", None, &[D3NOW]),
    feature("3dnowext", None, &[D3NOWEXT]),
    feature("fma4", None, &[FMA4]),
    feature("lwp", None, &[LWP]),
    feature("sse4a", None, &[SSE4A]),
    feature("tbm", None, &[TBM]),
    feature("xop", None, &[XOP]),
    feature("ace", None, &[PADLOCK_ACE]),
    feature("phe", None, &[PADLOCK_PHE]),
    feature("pmm", None, &[PADLOCK_PMM]),
    feature("rng", None, &[PADLOCK_RNG]),
];

/// The decoder takes `lahf` and `sahf` for 8086 instructions, but the first 64-bit CPUs lack them.
const LAHF_LM: FeatureSet = FeatureSet(1);
/// APX and AVX10.2 come next in `FEATURES`, in the order of a stand-in's marks.
const NEWER_SHIFT: u32 = 1;

static BY_CPUID: [u128; 256] = {
    let mut sets = [0; 256];
    let mut index = 0;
    while index < FEATURES.len() {
        let mut flags = FEATURES[index].cpuid;
        while let [flag, rest @ ..] = flags {
            sets[*flag as usize] = 1 << index;
            flags = rest;
        }
        index += 1;
    }
    sets
};

/// A bit for each entry of `FEATURES`.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct FeatureSet(u128);

impl FeatureSet {
    pub fn matching(wanted: impl Fn(&str) -> bool) -> Self {
        let indexes = (0..FEATURES.len()).filter(|&index| wanted(FEATURES[index].name));
        FeatureSet(indexes.map(|index| 1 << index).sum())
    }

    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    pub fn intersects(self, other: Self) -> bool {
        self.0 & other.0 != 0
    }

    /// Add features, and return those that are new.
    pub fn add(&mut self, other: Self) -> Self {
        let new = other.0 & !self.0;
        self.0 |= new;
        FeatureSet(new)
    }

    pub fn names(mut self) -> impl Iterator<Item = &'static str> {
        std::iter::from_fn(move || {
            let feature = FEATURES.get(self.0.trailing_zeros() as usize)?;
            self.0 &= self.0 - 1;
            Some(feature.name)
        })
    }
}

pub(crate) fn features(instruction: &Instruction) -> FeatureSet {
    let marks = newer::marks(instruction);
    let newer = ((marks & (newer::APX | newer::AVX10_2)) as u128) << NEWER_SHIFT;
    let own = match instruction.mnemonic() {
        _ if marks & newer::IS_SUBSTITUTE != 0 => FeatureSet(0),
        // Compilers emit these for any x86-64: `tzcnt` runs as `bsf`, `rdssp` as `nop`, and
        // `xgetbv` is how a program asks what it may use.
        Mnemonic::Tzcnt | Mnemonic::Rdsspd | Mnemonic::Rdsspq | Mnemonic::Xgetbv => FeatureSet(0),
        Mnemonic::Lahf | Mnemonic::Sahf => LAHF_LM,
        _ => {
            let flags = instruction.cpuid_features().iter();
            FeatureSet(flags.fold(0, |set, &flag| set | BY_CPUID[flag as usize]))
        }
    };
    FeatureSet(own.0 | newer)
}
