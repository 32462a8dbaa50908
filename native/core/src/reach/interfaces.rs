//! The ways in which a program can ask about the CPU, and what each CPU answers.

use super::cpus::{ALL, Cpus, Lineup};
use super::value::{Bits, Value};
use crate::cpu::{CPUID_BITS, Cpu, FeatureRegister, XCR0_BITS};

/// An imported function or variable that tells of features. No other name counts as a check.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Interface {
    /// The first argument picks an entry of Linux's auxiliary vector, which is the result.
    AuxiliaryVector,
    /// The first argument is one of `WINDOWS_FEATURES`, and the result is 0 or 1.
    WindowsFeature,
    /// The result is as `xgetbv` gives it.
    WindowsRegisters,
    /// The first argument is a name, such as one of `MAC_FEATURES`. The second points to the
    /// answer.
    Sysctl,
    /// The first argument picks one of `GLIBC_LEAVES`. The result points to its four registers,
    /// which four more follow that show only the features that can be used.
    GlibcLeaf,
    /// A variable that a runtime library fills, in a layout that changes between its versions.
    Variable,
}

pub(super) fn interface(name: &str) -> Option<Interface> {
    Some(match name {
        "getauxval" | "__getauxval" => Interface::AuxiliaryVector,
        "IsProcessorFeaturePresent" => Interface::WindowsFeature,
        "GetEnabledXStateFeatures" => Interface::WindowsRegisters,
        "sysctlbyname" => Interface::Sysctl,
        "__x86_get_cpuid_feature_leaf" => Interface::GlibcLeaf,
        "_rtld_global_ro" | "__cpu_model" | "__cpu_features2" | "__isa_available" => {
            Interface::Variable
        }
        _ => return None,
    })
}

/// The `PF_` constants of winnt.h.
#[rustfmt::skip]
const WINDOWS_FEATURES: [(u64, &str); 15] = [
    (7, "3dnow"), (13, "pni"), (14, "cx16"), (17, "xsave"), (22, "fsgsbase"), (28, "rdrand"),
    (32, "rdtscp"), (33, "rdpid"), (36, "ssse3"), (37, "sse4_1"), (38, "sse4_2"), (39, "avx"),
    (40, "avx2"), (41, "avx512f"), (60, "bmi2"),
];
/// The names under `hw.optional.` that differ from ours.
const MAC_FEATURES: [(&str, &str); 4] = [
    ("sse3", "pni"),
    ("supplementalsse3", "ssse3"),
    ("avx1_0", "avx"),
    ("avx2_0", "avx2"),
];
/// A leaf and a subleaf for each `CPUID_INDEX_` of glibc's bits/platform/x86.h.
#[rustfmt::skip]
const GLIBC_LEAVES: [(u64, u64); 9] = [
    (1, 0), (7, 0), (0x8000_0001, 0), (0xd, 1), (0x8000_0007, 0), (0x8000_0008, 0), (7, 1),
    (0x19, 0), (0x14, 0),
];
/// It tells of `fsgsbase` in bit 1. `AT_HWCAP` holds only baseline features.
const AT_HWCAP2: u64 = 26;

/// These tell of caches, topology, power and names, so a branch on them guards nothing.
fn tells_no_features(leaf: u64) -> bool {
    matches!(leaf, 2..=6 | 0xa | 0xb | 0x15 | 0x16 | 0x18 | 0x1f | 0x8000_0002..=0x8000_0007)
        || matches!(leaf, 0x8000_001d | 0x8000_001e | 0x4000_0000..=0x4fff_ffff)
}

fn row_of(leaf: Option<u64>, subleaf: u64, index: usize) -> Option<&'static FeatureRegister> {
    let key = |row: &FeatureRegister| (Some(row.leaf.into()), row.subleaf.into(), row.register);
    (CPUID_BITS.iter()).find(|row| key(row) == (leaf, subleaf, index))
}

impl Lineup {
    fn number(&self, ask: impl Fn(&Cpu) -> u32) -> Value {
        Value::of_parts(self.grouped(|cpu| Bits::exactly(ask(cpu).into())))
    }

    /// The features that a register shows, or only those that also run. Its other bits are hidden.
    fn register(&self, row: &FeatureRegister, must_run: bool) -> Value {
        let ask = |cpu: &Cpu| match must_run {
            true => (row
                .bits()
                .map(|(bit, name)| u32::from(cpu.runs(name)) << bit))
            .sum(),
            false => cpu.answer(row),
        };
        // Asking each CPU is slow, so it is done once for each register.
        let key = [row.leaf, row.subleaf, row.register as u32, must_run.into()];
        let mut known = self.registers.lock().expect("no walk panics");
        let values = known.entry(key).or_insert_with(|| self.grouped(ask));
        let listed = row.bits().fold(!0 << 32, |all, (bit, _)| all | 1 << bit);
        let part = |&(cpus, value): &(Cpus, u32)| (cpus, Bits::new(listed, value.into(), !0));
        Value::of_parts(values.iter().map(part))
    }

    /// `yes` on the CPUs that run a feature, and 0 on the rest.
    pub(super) fn flag(&self, feature: &str, yes: &Value) -> Value {
        let with = self.running(feature);
        yes.merge(with, &Value::exactly(0), ALL & !with)
    }

    /// The register that `index` counts among eax, ebx, ecx and edx.
    pub(super) fn cpuid(&self, leaf: Option<u64>, subleaf: Option<u64>, index: usize) -> Value {
        let vendor = |cpu: &Cpu| cpu.vendor.id().as_bytes().as_chunks().0[[0, 2, 1][index - 1]];
        // Code that sets no subleaf for leaf 7 means the first.
        let has_subleaves = matches!(leaf, Some(7 | 0xd));
        let subleaf = subleaf.filter(|_| has_subleaves).unwrap_or(0);
        match (leaf, index) {
            (Some(0), 0) => Value::exactly(0x24),
            (Some(0), _) => self.number(|cpu| u32::from_le_bytes(vendor(cpu))),
            (Some(1), 0) => self.number(|cpu| cpu.signature),
            (Some(1), 1) => Value::UNKNOWN,
            (Some(7), 0) if subleaf == 0 => Value::exactly(1),
            (Some(0x8000_0000), 0) => Value::exactly(0x8000_0008),
            (Some(leaf), _) if tells_no_features(leaf) => Value::UNKNOWN,
            _ => match row_of(leaf, subleaf, index) {
                Some(row) => self.register(row, false),
                None => Value::unreadable().low(4),
            },
        }
    }

    pub(super) fn xgetbv(&self) -> Value {
        self.register(&XCR0_BITS, true)
    }

    /// The 32-bit word that `word` counts in glibc's table of leaves.
    pub(super) fn glibc_word(&self, word: u64) -> Value {
        let Some(&(leaf, subleaf)) = GLIBC_LEAVES.get(word as usize / 8) else {
            return Value::unreadable().low(4);
        };
        let index = word as usize % 4;
        match row_of(Some(leaf), subleaf, index).filter(|_| word % 8 >= 4) {
            Some(row) => self.register(row, true),
            None => self.cpuid(Some(leaf), Some(subleaf), index),
        }
    }

    pub(super) fn auxiliary_vector(&self, entry: Option<u64>) -> Value {
        match entry {
            Some(AT_HWCAP2) => self.flag("fsgsbase", &Value::Plain(Bits::new(2, 2, 0))),
            _ => Value::UNKNOWN,
        }
    }

    pub(super) fn windows_feature(&self, number: Option<u64>) -> Value {
        match WINDOWS_FEATURES.iter().find(|row| Some(row.0) == number) {
            Some((_, feature)) => self.flag(feature, &Value::exactly(1)),
            None if number.is_some() => Value::UNKNOWN,
            None => Value::LIKELY,
        }
    }

    /// None if the name tells nothing of features.
    pub(super) fn sysctl(&self, name: Option<&str>) -> Option<Value> {
        let Some(feature) = name.and_then(|name| name.strip_prefix("hw.optional.")) else {
            let may_tell =
                name.is_none_or(|n| n.starts_with("machdep.cpu.") && n.contains("feature"));
            return may_tell.then_some(Value::LIKELY);
        };
        let ours = MAC_FEATURES.iter().find(|row| row.0 == feature);
        let feature = ours.map_or(feature, |row| row.1);
        (self.running(feature) != 0).then(|| self.flag(feature, &Value::exactly(1)))
    }
}
