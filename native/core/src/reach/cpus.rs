//! The CPUs on which the analysis tries the code, all at once, and sets of them.

use std::sync::{Mutex, OnceLock};

use rustc_hash::FxHashMap;

use crate::cpu::{Cpu, Vendor};
use crate::decode::FEATURES;

/// A bit for each CPU of a `Lineup`.
pub(super) type Cpus = u128;
pub(super) const ALL: Cpus = !0;
/// It has nothing past baseline x86-64.
pub(super) const OLDEST: Cpus = 1;
/// It has every feature, so that no check fails on all CPUs.
pub(super) const NEWEST: Cpus = 1 << (Cpus::BITS - 1);

/// Different values, each with the CPUs that have it.
pub(super) type Groups<T> = Vec<(Cpus, T)>;

/// The CPUs that get to a place. Each set lies within the one before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Ways {
    /// Those that no check is known to keep out.
    pub possible: Cpus,
    /// Those that pass no branch which is likely to be a check, but could not be read.
    pub steady: Cpus,
    /// Those that pass no branch which even might be such a check.
    pub sure: Cpus,
    /// Those that also pass no branch on what could be a flag, even one that seems to be no answer.
    pub plain: Cpus,
}

impl Ways {
    pub const ALL: Ways = Ways::of(ALL);

    pub const fn of(cpus: Cpus) -> Ways {
        Ways {
            possible: cpus,
            steady: cpus,
            sure: cpus,
            plain: cpus,
        }
    }

    /// The same CPUs may get there, but none is sure to.
    pub const fn unsure(self) -> Ways {
        Ways {
            sure: 0,
            plain: 0,
            ..self
        }
    }

    /// Past a branch or an index that may depend on a flag.
    pub fn past_flag(self, is_flag: bool) -> Ways {
        let plain = if is_flag { 0 } else { self.plain };
        Ways { plain, ..self }
    }

    pub fn and(self, other: Ways) -> Ways {
        self.zip(other, |a, b| a & b)
    }

    pub fn or(self, other: Ways) -> Ways {
        self.zip(other, |a, b| a | b)
    }

    fn zip(self, other: Ways, join: fn(Cpus, Cpus) -> Cpus) -> Ways {
        Ways {
            possible: join(self.possible, other.possible),
            steady: join(self.steady, other.steady),
            sure: join(self.sure, other.sure),
            plain: join(self.plain, other.plain),
        }
    }
}

/// The CPUs that the user asked about, among all known models. The models show which branches
/// depend on the CPU, even where those that were asked about all take one side.
pub struct Lineup {
    /// The last one stands for all the remaining bits of `Cpus`.
    cpus: Vec<Cpu>,
    pub(super) asked: Cpus,
    /// By index in `FEATURES`, the CPUs that run it.
    running: Vec<OnceLock<Cpus>>,
    /// The values that `interfaces` has found for each register of `cpuid`.
    pub(super) registers: Mutex<FxHashMap<[u32; 4], Groups<u32>>>,
}

impl Lineup {
    pub fn new(asked: &[Cpu]) -> Self {
        let is_same = |a: &Cpu, b: &Cpu| (a.signature, &a.flags) == (b.signature, &b.flags);
        let mut cpus = vec![Cpu::new("x86-64", Vendor::Amd, 0xf48, vec![])];
        let mut asked_bits = 0;
        let models = Cpu::models().iter().map(|(_, model)| model);
        for (number, cpu) in asked.iter().chain(models).enumerate() {
            let lane = cpus.iter().position(|known| is_same(known, cpu));
            let lane = lane.unwrap_or_else(|| {
                cpus.push(cpu.clone());
                cpus.len() - 1
            });
            if number < asked.len() {
                asked_bits |= Cpus::checked_shl(1, lane as u32).unwrap_or(0);
            }
        }
        cpus.truncate(Cpus::BITS as usize - 1);
        let mut newest = Cpu::new("a CPU with every feature", Vendor::Intel, 0xa06d0, vec![]);
        FEATURES.iter().for_each(|feature| newest.add(feature.name));
        cpus.push(newest);
        Lineup {
            cpus,
            asked: asked_bits,
            running: vec![OnceLock::new(); FEATURES.len()],
            registers: Mutex::default(),
        }
    }

    /// Each different answer to a question, with the CPUs that give it.
    pub(super) fn grouped<T: PartialEq>(&self, ask: impl Fn(&Cpu) -> T) -> Groups<T> {
        let last = self.cpus.len() - 1;
        let bits = |lane: usize| if lane == last { ALL << lane } else { 1 << lane };
        let answers = self.cpus.iter().enumerate();
        group(answers.map(|(lane, cpu)| (bits(lane), ask(cpu))))
    }

    /// The CPUs that run a feature's instructions, or those of a register width.
    pub(super) fn running(&self, feature: &str) -> Cpus {
        let name = match feature {
            "ymm" => "avx",
            "zmm" => "avx512f",
            _ => feature,
        };
        let Some(index) = FEATURES.iter().position(|known| known.name == name) else {
            return 0;
        };
        *self.running[index].get_or_init(|| {
            let groups = self.grouped(|cpu| cpu.runs(name)).into_iter();
            groups.filter(|group| group.1).map(|group| group.0).sum()
        })
    }

    /// The CPUs of an x86-64 level or above.
    pub(super) fn of_level(&self, level: u8) -> Cpus {
        let needed = (FEATURES.iter()).filter(|f| f.level.is_some_and(|l| l <= level));
        needed.fold(ALL, |cpus, feature| cpus & self.running(feature.name))
    }

    /// The name of the first of these CPUs.
    pub(super) fn name(&self, cpus: Cpus) -> &str {
        &self.cpus[(cpus.trailing_zeros() as usize).min(self.cpus.len() - 1)].name
    }
}

/// Whether a feature or a width is part of some x86-64 level.
pub(super) fn has_level(feature: &str) -> bool {
    let mut in_levels = FEATURES.iter().filter(|known| known.level.is_some());
    matches!(feature, "ymm" | "zmm") || in_levels.any(|known| known.name == feature)
}

/// Join the sets of CPUs that have equal values, and drop the empty ones.
pub(super) fn group<T: PartialEq>(parts: impl IntoIterator<Item = (Cpus, T)>) -> Groups<T> {
    let mut groups: Groups<T> = Vec::new();
    for (cpus, value) in parts.into_iter().filter(|part| part.0 != 0) {
        match groups.iter_mut().find(|group| group.1 == value) {
            Some(group) => group.0 |= cpus,
            None => groups.push((cpus, value)),
        }
    }
    groups
}
