//! Whether each use of a feature is guarded, with the path to it and the reason.

use rayon::prelude::*;

use super::conventions::names_a_variant;
use super::cpus::{self, ALL, Cpus, OLDEST};
use super::join::{Joined, Place, Source, Unit};
use super::summary::{Link, MANY, Need};
use crate::decode::FEATURES;
use crate::names::demangle;

/// A longer path keeps its two ends.
const LONGEST_PATH: usize = 64;
/// A compiler that may use AVX encodes every vector instruction with VEX. Libraries that are linked
/// in, such as a language's own, account for the rest.
const VEX_PERCENT: usize = 80;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Reach {
    Guarded,
    Unknown,
    Unguarded,
}

#[derive(Clone, Debug)]
pub struct Verdict {
    pub member: Option<String>,
    /// Only in a file that is yet to be linked, where addresses count from each section's start.
    pub section: Option<String>,
    pub function: u64,
    pub feature: &'static str,
    /// The first instruction that the verdict is about.
    pub address: u64,
    pub reach: Reach,
    pub path: Vec<String>,
    pub why: String,
}

#[derive(Clone, Debug)]
pub struct Judgment {
    /// The lowest level whose CPUs all have what the unguarded code needs.
    pub needs: u8,
    /// The level that all of the file was compiled for, if that shows.
    pub throughout: Option<u8>,
    pub verdicts: Vec<Verdict>,
}

/// For each unit, the verdicts on the features in `asked`, for CPUs of `level` or more.
pub fn judge(units: &[Unit], asked: &[String], level: u8) -> Vec<Judgment> {
    let joined = Joined::new(units);
    let levels = [1, 2, 3, 4].map(cpus::of_level);
    let judge = |unit| {
        let mut judge = Judge {
            joined: &joined,
            unit,
            levels,
            throughout: None,
        };
        judge.throughout = judge.compiled_level();
        judge.judgment(asked, levels[usize::from(level.clamp(1, 4)) - 1])
    };
    (0..units.len()).into_par_iter().map(judge).collect()
}

fn level_of(feature: &str) -> Option<u8> {
    match feature {
        "ymm" => Some(3),
        "zmm" => Some(4),
        _ => FEATURES.iter().find(|f| f.name == feature)?.level,
    }
}

struct Judge<'j> {
    joined: &'j Joined<'j>,
    unit: usize,
    /// The CPUs of each level or more.
    levels: [Cpus; 4],
    throughout: Option<u8>,
}

impl Judge<'_> {
    fn needs(&self) -> &[Need] {
        &self.joined.units[self.unit].summary.needs
    }

    /// The CPUs that can run an instruction, and those that no check is known to keep from it.
    fn reaching(&self, need: &Need) -> (Cpus, Cpus) {
        let reached = self.joined.at((self.unit, need.node));
        let lowest_level = self.joined.units[self.unit].lowest_level.clamp(1, 4);
        let open = match reached.arrivals.is_empty() {
            true => self.levels[usize::from(lowest_level) - 1],
            false => reached.open,
        };
        let sure = reached.sure & need.sure | reached.open & need.chosen;
        (
            if reached.is_advised || self.may_be_noted(need, sure) {
                0
            } else {
                sure
            },
            open & need.open,
        )
    }

    /// Whether an object may keep its own note of what a check said, as each lock and each source of
    /// random numbers does. No compiler uses a feature that is in no level unless it is asked to.
    fn may_be_noted(&self, need: &Need, sure: Cpus) -> bool {
        let summary = self.joined.units[self.unit].summary;
        let is_picked = || {
            let mut arrivals = self.joined.at((self.unit, need.node)).arrivals.iter();
            arrivals.all(
                |a| matches!(a.source, Source::From(from, _) if self.joined.node(from).has_branch),
            )
        };
        summary.has_check
            && (matches!(need.feature, "rtm" | "rdrand" | "rdseed")
                || sure == ALL
                    && !summary.is_program
                    && level_of(need.feature).is_none()
                    && is_picked())
    }

    fn is_compiled_in(&self, need: &Need) -> bool {
        let level = level_of(need.feature);
        level.is_some() && level <= self.throughout
    }

    fn compiled_level(&self) -> Option<u8> {
        let summary = self.joined.units[self.unit].summary;
        let count = |wanted: &dyn Fn(&str) -> bool| {
            let functions = self.needs().chunk_by(|a, b| a.node == b.node);
            let is_open = |need: &Need| {
                wanted(need.feature) && self.reaching(need).1 & !cpus::having(need.feature) != 0
            };
            let counts = |needs: &&[Need]| {
                let node = self.joined.node((self.unit, needs[0].node));
                node.has_vex
                    && needs.iter().any(is_open)
                    && !node.symbol.as_deref().is_some_and(names_a_variant)
            };
            functions.filter(counts).count()
        };
        let vex = count(&|feature| feature.starts_with("avx"));
        let is_small_library = !(summary.has_check || summary.is_program || summary.is_unlinked)
            && 2 * vex > summary.exported_functions;
        let is_throughout = 100 * vex >= VEX_PERCENT * (vex + summary.legacy_sse_functions)
            && (vex >= MANY && !summary.is_unlinked || is_small_library);
        // Even where it may, a compiler finds a use for AVX-512 in few functions.
        let evex = count(&|feature| feature.starts_with("avx512"));
        let is_v4 = evex > 0 && 20 * evex >= vex && (evex >= MANY || !summary.has_check);
        is_throughout.then_some(if is_v4 { 4 } else { 3 })
    }

    fn judgment(&self, asked: &[String], eligible: Cpus) -> Judgment {
        let mut judgment = Judgment {
            needs: self.throughout.unwrap_or(1),
            throughout: self.throughout,
            verdicts: Vec::new(),
        };
        let mut reported = Vec::new();
        for needs in self.needs().chunk_by(|a, b| a.node == b.node) {
            let mut worst: Vec<(Reach, Cpus, &Need)> = Vec::new();
            for need in needs {
                let lacking = ALL & !cpus::having(need.feature);
                let (sure, open) = self.reaching(need);
                if level_of(need.feature).is_some() {
                    let spared = self
                        .levels
                        .iter()
                        .position(|cpus| sure & lacking & cpus == 0);
                    judgment.needs = judgment.needs.max(spared.unwrap_or(3) as u8 + 1);
                }
                // No model of the level lacks a feature such as aes, though the level does.
                let victims = Some(lacking & eligible)
                    .filter(|&c| c != 0)
                    .unwrap_or(lacking);
                let (reach, cpus) = match () {
                    () if sure & victims != 0 => (Reach::Unguarded, sure & victims),
                    () if open & victims == 0 => (Reach::Guarded, 0),
                    () if self.is_compiled_in(need) => (Reach::Unguarded, 0),
                    () => (Reach::Unknown, open & victims),
                };
                let key =
                    |(reach, cpus, need): (Reach, Cpus, &Need)| (reach, cpus != 0, !need.address);
                match worst
                    .iter_mut()
                    .find(|known| known.2.feature == need.feature)
                {
                    Some(known) if key(*known) < key((reach, cpus, need)) => {
                        *known = (reach, cpus, need)
                    }
                    Some(_) => {}
                    None => worst.push((reach, cpus, need)),
                }
            }
            worst.retain(|(_, _, need)| asked.iter().any(|name| name == need.feature));
            reported.append(&mut worst);
        }
        let verdict = |(reach, cpus, need)| self.verdict(reach, cpus, need);
        judgment.verdicts = reported.into_par_iter().map(verdict).collect();
        judgment
    }

    /// `victims` lack the feature, and get to it.
    fn verdict(&self, reach: Reach, victims: Cpus, need: &Need) -> Verdict {
        let (place, feature) = ((self.unit, need.node), need.feature);
        let cpu = victims & victims.wrapping_neg();
        let is_sure =
            reach == Reach::Unguarded && self.joined.at(place).sure & need.sure & cpu != 0;
        let (steps, source) = self.trace(place, cpu, is_sure);
        let from = match source {
            Source::Entry(entry) => entry.description(),
            _ => "a function whose callers were not found",
        };
        let model = cpus::name(cpus::each(cpu | cpus::FUTURE).next().unwrap_or(0));
        let (sure, open) = self.reaching(need);
        let lowest_level = self.joined.units[self.unit].lowest_level;
        let why = match reach {
            Reach::Unguarded if victims == 0 => {
                format!("The whole file was compiled for x86-64-v{}.", self.throughout.unwrap_or(3))
            }
            Reach::Unguarded if sure == ALL => format!("It is reached from {from} with no CPU check."),
            Reach::Unguarded if sure & OLDEST != 0 => {
                format!("It is on the fallback side of a CPU check, which {model} takes without having {feature}.")
            }
            Reach::Unguarded => {
                format!("The CPU check before it asks for too little: {model} passes it, but lacks {feature}.")
            }
            Reach::Guarded if lowest_level > 1 && level_of(feature).is_some_and(|l| l <= lowest_level) => {
                format!("The loader picks this file only on CPUs of x86-64-v{lowest_level} or more.")
            }
            Reach::Guarded if open == 0 => {
                "Every way to it that was found passes a CPU check, though not one that could be read.".into()
            }
            Reach::Guarded => {
                format!("Every way to it that was found passes a CPU check that ensures {feature}.")
            }
            Reach::Unknown => self.doubt(&steps, source).into(),
        };
        let node = self.joined.node(place);
        Verdict {
            member: self.joined.units[self.unit].summary.member.clone(),
            section: node.section.as_deref().map(Into::into),
            function: node.address,
            feature,
            address: need.address,
            reach,
            path: steps
                .iter()
                .filter_map(|&(step, _)| self.name(step))
                .collect(),
            why,
        }
    }

    fn doubt(&self, steps: &[(Place, Link)], source: Source) -> &'static str {
        let first = self.joined.at(steps[0].0);
        match source {
            _ if steps.iter().any(|step| self.joined.at(step.0).is_advised) => {
                "The way to it may hang on another file's CPU check, whose answer was not followed."
            }
            Source::Nowhere => "No way to it from an entry was found.",
            _ if first.sure == 0 => {
                "It is reached from an export, whose callers may or may not check the CPU."
            }
            _ if steps.iter().any(|step| step.1 == Link::Refers) => {
                "It is reached through a pointer, and what decides on the call was not found."
            }
            _ => "A branch on the way to it may be a CPU check, but could not be read.",
        }
    }

    /// The way by which one CPU gets to a place, or with none the first way. Each step has the link
    /// that leaves it.
    fn trace(
        &self,
        mut place: Place,
        cpu: Cpus,
        mut is_sure: bool,
    ) -> (Vec<(Place, Link)>, Source) {
        let mut steps = vec![(place, Link::Calls)];
        let source = loop {
            let mut arrivals = self.joined.at(place).arrivals.iter();
            let arrival =
                arrivals.find(|a| cpu == 0 || cpu & if is_sure { a.sure } else { a.open } != 0);
            match arrival.map_or(Source::Nowhere, |arrival| arrival.source) {
                Source::From(..) if steps.len() > 16 * LONGEST_PATH => break Source::Nowhere,
                Source::From(from, link) => {
                    let is_circle = || steps.iter().any(|step| step.0 == from);
                    is_sure &= link == Link::Calls
                        || self.joined.at(from).sure & cpu != 0
                            && steps.len() < LONGEST_PATH
                            && !is_circle();
                    steps.push((from, link));
                    place = from;
                }
                source => break source,
            }
        };
        steps.reverse();
        if steps.len() > LONGEST_PATH {
            steps.drain(LONGEST_PATH / 2..steps.len() - LONGEST_PATH / 2);
        }
        (steps, source)
    }

    fn name(&self, place: Place) -> Option<String> {
        let node = self.joined.node(place);
        let nameless = || format!("sub_{:x}", node.address);
        (!node.is_import && !node.is_data)
            .then(|| node.symbol.as_deref().map_or_else(nameless, demangle))
    }
}
