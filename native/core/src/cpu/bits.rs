//! Where `cpuid` and `xgetbv` tell of each feature: Intel SDM, vol. 2A, and AMD APM, vol. 3.

/// A register whose bits tell of features.
pub struct FeatureRegister {
    pub leaf: u32,
    /// Leaves that have no subleaves are listed with 0.
    pub subleaf: u32,
    /// eax, ebx, ecx and edx count from 0.
    pub register: usize,
    bits: &'static str,
}

impl FeatureRegister {
    /// Each bit's number, and its feature.
    pub fn bits(&self) -> impl Iterator<Item = (u32, &'static str)> + use<> {
        let pairs = self.bits.split_whitespace();
        pairs.filter_map(|pair| {
            let (bit, feature) = pair.split_once(':')?;
            Some((bit.parse().ok()?, feature))
        })
    }
}

const fn row(leaf: u32, subleaf: u32, register: usize, bits: &'static str) -> FeatureRegister {
    FeatureRegister {
        leaf,
        subleaf,
        register,
        bits,
    }
}

/// Every x86-64 CPU has these.
pub(super) const BASELINE: &str = "fpu tsc cx8 cmov clflush mmx fxsr sse sse2 syscall lm";

/// A feature that the system must turn on, such as `xsave`, has a second bit which says that it did.
/// AVX10's version is a number, of which 1 and 2 happen to be bits; `Cpu::answer` knows that.
#[rustfmt::skip]
pub const CPUID_BITS: &[FeatureRegister] = &[
    row(1, 0, 2, "0:pni 1:pclmulqdq 3:monitor 9:ssse3 12:fma 13:cx16 19:sse4_1 20:sse4_2 22:movbe \
        23:popcnt 25:aes 26:xsave 27:xsave 28:avx 29:f16c 30:rdrand"),
    row(1, 0, 3, "0:fpu 4:tsc 8:cx8 15:cmov 19:clflush 23:mmx 24:fxsr 25:sse 26:sse2"),
    row(7, 0, 1, "0:fsgsbase 3:bmi1 5:avx2 8:bmi2 11:rtm 16:avx512f 17:avx512dq 18:rdseed 19:adx \
        21:avx512ifma 23:clflushopt 24:clwb 26:avx512pf 27:avx512er 28:avx512cd 29:sha_ni \
        30:avx512bw 31:avx512vl"),
    row(7, 0, 2, "0:prefetchwt1 1:avx512vbmi 3:pku 4:pku 5:waitpkg 6:avx512_vbmi2 7:user_shstk \
        8:gfni 9:vaes 10:vpclmulqdq 11:avx512_vnni 12:avx512_bitalg 14:avx512_vpopcntdq 22:rdpid \
        23:keylocker 27:movdiri 28:movdir64b 29:enqcmd"),
    row(7, 0, 3, "2:avx512_4vnniw 3:avx512_4fmaps 5:uintr 8:avx512_vp2intersect 14:serialize \
        16:tsxldtrk 22:amx_bf16 23:avx512_fp16 24:amx_tile 25:amx_int8"),
    row(7, 1, 0, "0:sha512 1:sm3 2:sm4 3:rao_int 4:avx_vnni 5:avx512_bf16 7:cmpccxadd 21:amx_fp16 \
        23:avx_ifma"),
    row(7, 1, 3, "4:avx_vnni_int8 5:avx_ne_convert 8:amx_complex 10:avx_vnni_int16 19:avx10_1 \
        21:apx_f"),
    row(0xd, 1, 0, "0:xsaveopt 1:xsavec 3:xsaves"),
    row(0x14, 0, 1, "4:ptwrite"),
    row(0x19, 0, 1, "0:aeskle 2:wide_kl"),
    row(0x24, 0, 1, "0:avx10_1 1:avx10_2 16:avx10_1 17:avx10_1 18:avx10_1"),
    row(0x8000_0001, 0, 2, "0:lahf_lm 5:abm 6:sse4a 11:xop 15:lwp 16:fma4 21:tbm 29:mwaitx"),
    row(0x8000_0001, 0, 3, "11:syscall 27:rdtscp 29:lm 30:3dnowext 31:3dnow"),
    row(0x8000_0008, 0, 1, "0:clzero 4:rdpru"),
];

/// The registers that the system saves for programs: what `xgetbv` reads, and leaf 0xd repeats.
#[rustfmt::skip]
pub const XCR0_BITS: FeatureRegister = row(0xd, 0, 0,
    "0:fpu 1:sse 2:avx 5:avx512f 6:avx512f 7:avx512f 9:pku 17:amx_tile 18:amx_tile 19:apx_f");
