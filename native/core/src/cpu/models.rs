//! The table of CPU models.
//!
//! Names and features are those of gcc's `-march` and LLVM's `target-cpu`, and a test holds them
//! against both. Where the two differ, or leave out what the chips have (AES before Skylake,
//! `rdtscp`), the table follows the chips. Signatures are from Linux's `intel-family.h` and AMD's
//! revision guides. The names in capitals are QEMU's.

use Vendor::*;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Vendor {
    Intel,
    Amd,
    Centaur,
}

impl Vendor {
    /// As leaf 0 spells it, in ebx, edx and ecx.
    pub fn id(self) -> &'static str {
        match self {
            Intel => "GenuineIntel",
            Amd => "AuthenticAMD",
            Centaur => "CentaurHauls",
        }
    }

    /// Hygon's CPUs are AMD's design, and all others' follow Intel's.
    pub fn with_id(id: &str) -> Self {
        match id {
            "AuthenticAMD" | "HygonGenuine" => Amd,
            "CentaurHauls" => Centaur,
            _ => Intel,
        }
    }
}

/// The names, of which the first is shown; the vendor; the signature; the earlier model that it
/// builds on; and the features that it adds, or with a minus sign drops.
#[rustfmt::skip]
pub(super) const MODELS: &[(&str, Vendor, u32, &str, &str)] = &[
    // A CPU with just a level's features goes by the first Intel model of that level.
    ("x86-64-v1 x86-64 v1", Intel, 0xf41, "", ""),
    ("x86-64-v2 v2", Intel, 0x106a5, "", "pni ssse3 sse4_1 sse4_2 popcnt cx16 lahf_lm"),
    ("x86-64-v3 v3", Intel, 0x306c3, "v2", "xsave avx avx2 bmi1 bmi2 f16c fma abm movbe"),
    ("x86-64-v4 v4", Intel, 0x50654, "v3", "avx512f avx512bw avx512cd avx512dq avx512vl"),
    ("kvm64", Intel, 0xf61, "", "pni cx16"),
    ("qemu64", Amd, 0x60fb1, "kvm64", "lahf_lm"),

    ("nocona", Intel, 0xf41, "", "pni cx16 monitor"),
    ("core2 core_2_duo_ssse3 Conroe core2duo", Intel, 0x6f6, "nocona", "ssse3 lahf_lm"),
    ("penryn core_2_duo_sse4_1", Intel, 0x10676, "core2", "sse4_1"),
    ("nehalem corei7 core_i7_sse4_2", Intel, 0x106a5, "penryn", "sse4_2 popcnt rdtscp"),
    ("westmere core_aes_pclmulqdq", Intel, 0x206c2, "nehalem", "aes pclmulqdq"),
    ("sandybridge corei7-avx core_2nd_gen_avx", Intel, 0x206a7, "westmere",
        "avx xsave xsaveopt"),
    ("ivybridge core-avx-i core_3rd_gen_avx", Intel, 0x306a9, "sandybridge",
        "f16c rdrand fsgsbase"),
    ("haswell core-avx2 core_4th_gen_avx core_4th_gen_avx_tsx", Intel, 0x306c3, "ivybridge",
        "avx2 fma bmi1 bmi2 abm movbe"),
    ("broadwell core_5th_gen_avx core_5th_gen_avx_tsx", Intel, 0x406f1, "haswell",
        "adx rdseed"),
    ("skylake Skylake-Client", Intel, 0x506e3, "broadwell", "clflushopt xsavec xsaves"),
    ("skylake-avx512 skx Skylake-Server", Intel, 0x50654, "skylake",
        "avx512f avx512cd avx512bw avx512dq avx512vl clwb pku"),
    ("cascadelake Cascadelake-Server", Intel, 0x50657, "skylake-avx512", "avx512_vnni"),
    ("cooperlake", Intel, 0x5065b, "cascadelake", "avx512_bf16"),
    ("cannonlake", Intel, 0x60663, "skylake",
        "avx512f avx512cd avx512bw avx512dq avx512vl avx512ifma avx512vbmi pku sha_ni"),
    ("icelake-client", Intel, 0x706e5, "cannonlake",
        "avx512_vnni avx512_vbmi2 avx512_bitalg avx512_vpopcntdq gfni vaes vpclmulqdq rdpid"),
    ("rocketlake", Intel, 0xa0671, "icelake-client", ""),
    ("icelake-server", Intel, 0x606a6, "icelake-client", "clwb"),
    ("tigerlake", Intel, 0x806c1, "icelake-server",
        "avx512_vp2intersect movdiri movdir64b keylocker aeskle wide_kl user_shstk"),
    ("sapphirerapids", Intel, 0x806f8, "icelake-server",
        "avx512_bf16 avx512_fp16 avx_vnni amx_tile amx_int8 amx_bf16 movdiri movdir64b serialize \
         waitpkg enqcmd rtm tsxldtrk uintr ptwrite user_shstk"),
    ("emeraldrapids", Intel, 0xc06f2, "sapphirerapids", ""),
    ("graniterapids", Intel, 0xa06d1, "sapphirerapids", "amx_fp16 avx10_1"),
    ("graniterapids-d", Intel, 0xa06e1, "graniterapids", "amx_complex"),
    ("diamondrapids", Intel, 0x400f10, "graniterapids-d",
        "apx_f avx10_2 avx_ifma avx_ne_convert avx_vnni_int8 avx_vnni_int16 cmpccxadd sha512 sm3 \
         sm4"),
    ("knl mic_avx512", Intel, 0x50671, "broadwell",
        "avx512f avx512cd avx512er avx512pf prefetchwt1"),
    ("knm KnightsMill", Intel, 0x80650, "knl", "avx512_4fmaps avx512_4vnniw avx512_vpopcntdq"),

    ("bonnell atom", Intel, 0x106ca, "core2", "movbe"),
    ("silvermont slm atom_sse4_2", Intel, 0x30678, "nehalem", "movbe pclmulqdq rdrand"),
    ("goldmont atom_sse4_2_movbe Denverton", Intel, 0x506c9, "silvermont",
        "aes rdseed sha_ni fsgsbase clflushopt xsave xsaveopt xsavec xsaves"),
    ("goldmont-plus", Intel, 0x706a1, "goldmont", "ptwrite rdpid"),
    ("tremont Snowridge", Intel, 0x80665, "goldmont-plus",
        "gfni clwb movdiri movdir64b waitpkg"),
    ("gracemont", Intel, 0xb06e0, "tremont",
        "avx avx2 f16c fma bmi1 bmi2 abm adx vaes vpclmulqdq avx_vnni pku serialize keylocker \
         aeskle wide_kl user_shstk"),
    ("alderlake", Intel, 0x90672, "gracemont", ""),
    ("raptorlake", Intel, 0xb0671, "gracemont", ""),
    ("meteorlake", Intel, 0xa06a4, "gracemont", ""),
    ("arrowlake", Intel, 0xc0652, "gracemont",
        "avx_ifma avx_ne_convert avx_vnni_int8 cmpccxadd enqcmd uintr"),
    ("sierraforest", Intel, 0xa06f3, "arrowlake", ""),
    ("grandridge", Intel, 0xb0664, "arrowlake", ""),
    ("arrowlake-s", Intel, 0xc0662, "arrowlake", "avx_vnni_int16 sha512 sm3 sm4"),
    ("lunarlake", Intel, 0xb06d1, "arrowlake-s", ""),
    ("pantherlake", Intel, 0xc06c2, "arrowlake-s", "-keylocker"),
    ("wildcatlake", Intel, 0xd0651, "pantherlake", ""),
    ("clearwaterforest", Intel, 0xd06d1, "pantherlake", ""),
    ("novalake", Intel, 0x300f10, "pantherlake", "apx_f avx10_2"),

    ("k8 opteron athlon64 athlon-fx Opteron_G1", Amd, 0xf48, "", "3dnow 3dnowext"),
    ("k8-sse3 opteron-sse3 athlon64-sse3", Amd, 0x20f12, "k8", "pni"),
    ("Opteron_G2", Amd, 0x40f12, "k8-sse3", "cx16 lahf_lm rdtscp"),
    ("amdfam10 barcelona Opteron_G3 phenom", Amd, 0x100f23, "Opteron_G2",
        "abm popcnt sse4a monitor"),
    ("btver1", Amd, 0x500f20, "amdfam10", "ssse3 -3dnow"),
    ("btver2", Amd, 0x700f01, "btver1",
        "sse4_1 sse4_2 aes pclmulqdq avx xsave xsaveopt bmi1 f16c movbe"),
    ("bdver1 Opteron_G4", Amd, 0x600f12, "btver1",
        "sse4_1 sse4_2 aes pclmulqdq avx xsave fma4 xop lwp"),
    ("bdver2 Opteron_G5", Amd, 0x600f20, "bdver1", "bmi1 f16c fma tbm"),
    ("bdver3", Amd, 0x630f01, "bdver2", "fsgsbase xsaveopt"),
    ("bdver4", Amd, 0x660f01, "bdver3", "avx2 bmi2 movbe rdrand mwaitx"),
    ("znver1 EPYC Dhyana", Amd, 0x800f12, "btver2",
        "avx2 bmi2 fma fsgsbase rdrand rdseed adx sha_ni clflushopt clzero mwaitx xsavec xsaves"),
    ("znver2 EPYC-Rome", Amd, 0x830f10, "znver1", "clwb rdpid rdpru"),
    ("znver3 EPYC-Milan", Amd, 0xa00f11, "znver2", "vaes vpclmulqdq pku user_shstk"),
    ("znver4 EPYC-Genoa", Amd, 0xa10f11, "znver3",
        "avx512f avx512cd avx512bw avx512dq avx512vl avx512ifma avx512vbmi avx512_vbmi2 \
         avx512_vnni avx512_bitalg avx512_vpopcntdq avx512_bf16 gfni"),
    ("znver5 EPYC-Turin", Amd, 0xb00f21, "znver4",
        "avx512_vp2intersect avx_vnni movdiri movdir64b"),

    ("eden-x2", Centaur, 0x6fa, "", "pni lahf_lm"),
    ("nano nano-1000 nano-2000", Centaur, 0x6f2, "eden-x2", "ssse3"),
    ("nano-3000 nano-x2 nano-x4 eden-x4", Centaur, 0x6f8, "nano", "sse4_1"),
];

/// A feature, and those that no CPU has without it. As in LLVM's `X86.td`.
#[rustfmt::skip]
pub(super) const NEEDED_BY: &[(&str, &str)] = &[
    ("pni", "ssse3 sse4a"),
    ("ssse3", "sse4_1"),
    ("sse4_1", "sse4_2"),
    ("sse4_2", "avx"),
    ("sse4a", "fma4"),
    ("fma4", "xop"),
    ("3dnow", "3dnowext"),
    ("aes", "vaes"),
    ("pclmulqdq", "vpclmulqdq"),
    ("keylocker", "aeskle wide_kl"),
    ("xsave", "xsaveopt xsavec xsaves"),
    ("avx", "avx2 f16c fma fma4 vaes vpclmulqdq sm3"),
    ("avx2", "avx512f avx_vnni avx_vnni_int8 avx_vnni_int16 avx_ifma avx_ne_convert sha512 sm4"),
    ("f16c", "avx512f"),
    ("fma", "avx512f"),
    ("avx512f", "avx512bw avx512cd avx512dq avx512vl avx512er avx512pf avx512ifma avx512_vnni \
        avx512_vpopcntdq avx512_vp2intersect avx512_4fmaps avx512_4vnniw"),
    ("avx512bw", "avx512vbmi avx512_vbmi2 avx512_bitalg avx512_bf16 avx512_fp16"),
    ("avx512cd avx512dq avx512vl avx512ifma avx512vbmi avx512_vbmi2 avx512_vnni avx512_bitalg \
        avx512_vpopcntdq avx512_bf16 avx512_fp16", "avx10_1"),
    ("avx10_1", "avx10_2"),
    ("amx_tile", "amx_int8 amx_bf16 amx_fp16 amx_complex"),
];
