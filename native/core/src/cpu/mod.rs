//! CPUs: the models, their features, and how `cpuid` tells of those.

mod bits;
mod models;

use std::collections::BTreeSet;
use std::sync::LazyLock;

pub use bits::{CPUID_BITS, FeatureRegister, XCR0_BITS};
pub use models::Vendor;
use models::{MODELS, NEEDED_BY};

const AVX10_LEAF: u32 = 0x24;

#[derive(Clone, Debug, PartialEq)]
pub struct Cpu {
    pub name: String,
    pub vendor: Vendor,
    /// Family, model and stepping, as leaf 1 gives them in eax.
    pub signature: u32,
    /// What `cpuid` shows past baseline x86-64, by the names of /proc/cpuinfo.
    pub flags: BTreeSet<String>,
}

impl Cpu {
    /// Every model, with all its names.
    pub fn models() -> &'static [(Vec<&'static str>, Cpu)] {
        static ALL: LazyLock<Vec<(Vec<&str>, Cpu)>> = LazyLock::new(|| {
            let mut all: Vec<(Vec<&str>, Cpu)> = Vec::new();
            for &(names, vendor, signature, base, added) in MODELS {
                let names: Vec<_> = names.split_whitespace().collect();
                let base = all.iter().find(|(names, _)| names.contains(&base));
                let flags = base.into_iter().flat_map(|(_, cpu)| cpu.flags.clone());
                let mut cpu = Cpu::new(names[0], vendor, signature, flags.collect());
                for feature in added.split_whitespace() {
                    match feature.strip_prefix('-') {
                        Some(dropped) => cpu.remove(dropped),
                        None => cpu.add(feature),
                    }
                }
                all.push((names, cpu));
            }
            all
        });
        &ALL
    }

    pub fn new(name: &str, vendor: Vendor, signature: u32, flags: Vec<String>) -> Self {
        Cpu {
            name: name.into(),
            vendor,
            signature,
            flags: flags.into_iter().collect(),
        }
    }

    /// This machine, as far as the system lets programs use it.
    #[cfg(target_arch = "x86_64")]
    pub fn host() -> Self {
        let has_leaf = |leaf: u32| leaf <= host_cpuid(leaf & 0x8000_0000, 0)[0];
        let (mut shown, mut hidden) = (Vec::new(), BTreeSet::new());
        for row in CPUID_BITS.iter().filter(|row| has_leaf(row.leaf)) {
            let value = host_cpuid(row.leaf, row.subleaf)[row.register];
            for (bit, feature) in row.bits().filter(|&(_, name)| !is_baseline(name)) {
                if value >> bit & 1 != 0 {
                    shown.push(feature.to_owned());
                } else if row.leaf != AVX10_LEAF {
                    hidden.insert(feature);
                }
            }
        }
        let [_, first, third, second] = host_cpuid(0, 0).map(u32::to_le_bytes);
        let vendor = Vendor::with_id(&String::from_utf8_lossy(&[first, second, third].concat()));
        let mut cpu = Cpu::new("host", vendor, host_cpuid(1, 0)[0], shown);
        cpu.flags.retain(|flag| !hidden.contains(flag.as_str()));
        if cpu.shows("xsave") {
            // SAFETY: leaf 1 says that the system has turned `xgetbv` on.
            let saved = unsafe { std::arch::x86_64::_xgetbv(0) };
            let unsaved = XCR0_BITS.bits().filter(|(bit, _)| saved >> bit & 1 == 0);
            unsaved.for_each(|(_, feature)| cpu.remove(feature));
        }
        cpu
    }

    /// Add a feature, and all that it needs.
    pub fn add(&mut self, feature: &str) {
        self.flags.insert(feature.into());
        if has_registers(feature) {
            self.flags.insert("xsave".into());
        }
        needs(feature).for_each(|needed| self.add(needed));
    }

    /// Take away a feature, and all that needs it. Without `xsave`, `cpuid` still shows AVX.
    pub fn remove(&mut self, feature: &str) {
        self.flags.remove(feature);
        let rows = NEEDED_BY.iter().filter(|row| lists(row.0, feature));
        (rows.flat_map(|row| row.1.split_whitespace())).for_each(|user| self.remove(user));
    }

    /// Whether `cpuid` shows a feature.
    pub fn shows(&self, feature: &str) -> bool {
        self.flags.contains(feature) || is_baseline(feature)
    }

    /// Whether a feature's instructions run. `ymm` and `zmm` count as features.
    pub fn runs(&self, feature: &str) -> bool {
        match feature {
            "ymm" => self.runs("avx"),
            "zmm" => self.runs("avx512f"),
            _ => self.shows(feature) && (self.shows("xsave") || !has_registers(feature)),
        }
    }

    /// A register as this CPU answers it. Bits that the row does not list are 0.
    pub fn answer(&self, row: &FeatureRegister) -> u32 {
        let shown = row.bits().filter(|(_, feature)| self.shows(feature));
        let value: u32 = shown.map(|(bit, _)| 1 << bit).sum();
        // AVX10's version is 1 or 2, never both.
        let is_avx10_2 = row.leaf == AVX10_LEAF && self.shows("avx10_2");
        value - u32::from(is_avx10_2)
    }
}

/// eax, ebx, ecx and edx of the real `cpuid`.
#[cfg(target_arch = "x86_64")]
#[allow(unused_unsafe)]
pub fn host_cpuid(leaf: u32, subleaf: u32) -> [u32; 4] {
    // SAFETY: every x86-64 CPU has `cpuid`. Only older Rust asks for the block.
    let answer = unsafe { std::arch::x86_64::__cpuid_count(leaf, subleaf) };
    [answer.eax, answer.ebx, answer.ecx, answer.edx]
}

fn lists(list: &str, feature: &str) -> bool {
    list.split_whitespace().any(|name| name == feature)
}

fn is_baseline(feature: &str) -> bool {
    lists(bits::BASELINE, feature)
}

fn needs(feature: &str) -> impl Iterator<Item = &'static str> {
    let rows = NEEDED_BY.iter().filter(move |row| lists(row.1, feature));
    rows.flat_map(|row| row.0.split_whitespace())
}

/// Whether a feature uses registers that the system can save only with `xsave`.
fn has_registers(feature: &str) -> bool {
    matches!(feature, "avx" | "amx_tile" | "apx_f" | "pku") || needs(feature).any(has_registers)
}
