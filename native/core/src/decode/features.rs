//! CPU features past baseline x86-64.

use std::collections::HashMap;
use std::sync::LazyLock;

use iced_x86::CpuidFeature::{self, *};
use iced_x86::{Instruction, Mnemonic};

use super::newer;

pub struct Feature {
    /// As in /proc/cpuinfo. The few that Linux does not list are spelled in the same style.
    pub name: &'static str,
    /// The microarchitecture level of the x86-64 psABI that brings it in.
    pub level: Option<u8>,
}

/// Left out are what only a kernel can use, and the extensions that older CPUs run as `nop`:
/// CET's `endbr64`, MPX, HLE, `cldemote`, `prefetchw` and the instruction prefetches.
#[rustfmt::skip]
const BY_LEVEL: &[(Option<u8>, &str)] = &[
    (Some(2), "lahf_lm"),
    (None, "apx_f avx10_2"),
    (Some(2), "cx16 popcnt pni ssse3 sse4_1 sse4_2"),
    (Some(3), "avx avx2 bmi1 bmi2 f16c fma abm movbe xsave"),
    (Some(4), "avx512f avx512bw avx512cd avx512dq avx512vl"),
    (None, "avx512_4fmaps avx512_4vnniw avx512_bf16 avx512_bitalg avx512_fp16 avx512ifma \
        avx512vbmi avx512_vbmi2 avx512_vnni avx512_vp2intersect avx512_vpopcntdq avx512er avx512pf"),
    (None, "amx_bf16 amx_complex amx_fp16 amx_int8 amx_tile"),
    (None, "avx_ifma avx_ne_convert avx_vnni avx_vnni_int8 avx_vnni_int16"),
    (None, "aes gfni pclmulqdq sha_ni sha512 sm3 sm4 vaes vpclmulqdq keylocker aeskle wide_kl"),
    (None, "adx user_shstk clflushopt clwb clzero cmpccxadd enqcmd fsgsbase monitor mwaitx \
        movdir64b movdiri pku prefetchwt1 ptwrite rao_int rdpid rdpru rdrand rdseed rdtscp rtm \
        serialize tsxldtrk uintr waitpkg xsavec xsaveopt xsaves"),
    (None, "3dnow 3dnowext fma4 lwp sse4a tbm xop"),
    (None, "ace phe pmm rng"),
];

/// Where the decoder's name differs from Linux's in more than case and underscores.
const RENAMED: [(&str, CpuidFeature); 13] = [
    ("cx16", CMPXCHG16B),
    ("pni", SSE3),
    ("abm", LZCNT),
    ("sha_ni", SHA),
    ("keylocker", KL),
    ("user_shstk", CET_SS),
    ("mwaitx", MONITORX),
    ("3dnow", D3NOW),
    ("3dnowext", D3NOWEXT),
    ("ace", PADLOCK_ACE),
    ("phe", PADLOCK_PHE),
    ("pmm", PADLOCK_PMM),
    ("rng", PADLOCK_RNG),
];

pub static FEATURES: LazyLock<Vec<Feature>> = LazyLock::new(|| {
    let row = |&(level, names): &(_, &'static str)| {
        names.split(' ').map(move |name| Feature { name, level })
    };
    BY_LEVEL.iter().flat_map(row).collect()
});

/// The decoder takes `lahf` and `sahf` for 8086 instructions, but the first 64-bit CPUs lack them.
const LAHF_LM: FeatureSet = FeatureSet(1);
/// APX and AVX10.2 come next in `FEATURES`, in the order of a stand-in's marks.
const NEWER_SHIFT: u32 = 1;

static BY_CPUID: LazyLock<[u128; 256]> = LazyLock::new(|| {
    let plain = |name: &str| name.to_ascii_lowercase().replace('_', "");
    let spelled = CpuidFeature::values().map(|flag| (plain(&format!("{flag:?}")), flag));
    let mut flags: HashMap<_, _> = spelled.collect();
    flags.extend(RENAMED.map(|(name, flag)| (plain(name), flag)));
    let mut sets = [0; 256];
    // The decoder has no flag for the first three.
    for (index, feature) in FEATURES.iter().enumerate().skip(3) {
        sets[flags[&plain(feature.name)] as usize] = 1 << index;
    }
    sets[HLE_or_RTM as usize] = sets[RTM as usize];
    sets
});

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
