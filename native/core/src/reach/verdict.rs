//! Whether each use of a feature is guarded, with the path to it and the reason.

use std::cmp::Reverse;

use rayon::prelude::*;

use super::context::Exchange;
use super::conventions::{CODE_FROM_DATA, Entry};
use super::cpus::{ALL, Cpus, Lineup, OLDEST, has_level};
use super::edges::Need;
use super::exchange::{Links, exchange, scopes};
use super::join::{Joined, Place, Source, Unit};
use super::obstacle::Obstacle;
use super::summary::{FEW_FUNCTIONS, Summary};

use crate::names::demangle;

/// A longer path keeps its two ends.
const LONGEST_PATH: usize = 64;
/// The feature of `lzcnt`, which a CPU without it runs as `bsr`.
const LZCNT: &str = "abm";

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
    /// For an unknown, what could not be followed. That is the same for all the code behind it.
    pub why: String,
}

#[derive(Clone, Debug, Default)]
pub struct Judgment {
    /// The lowest level whose CPUs all have what the unguarded code needs.
    pub needs: u8,
    /// Most of its vector code is unguarded AVX, as when one flag applies to all of a file.
    pub is_throughout: bool,
    pub verdicts: Vec<Verdict>,
}

/// For each file, the verdicts on the features in `asked`. `summarize` goes through a file again,
/// with the answers that it gets from others.
pub(crate) fn judge(
    lineup: &Lineup,
    files: &[(&[Summary], &Links)],
    asked: &[String],
    summarize: impl Fn(usize, &Exchange) -> Option<Vec<Summary>> + Sync,
) -> Vec<Judgment> {
    let scopes = scopes(files);
    let renewed = exchange(files, &scopes, summarize);
    let mut units = Vec::new();
    for (file, &(first, links)) in files.iter().enumerate() {
        for summary in renewed.get(&file).map_or(first, |new| new) {
            units.push(Unit {
                file,
                summary,
                links,
            });
        }
    }
    let joined = Joined::new(lineup, &units, &scopes);
    let judge = |unit| joined.judgment(unit, asked);
    let parts: Vec<_> = (0..units.len()).into_par_iter().map(judge).collect();
    let mut judgments = vec![Judgment::default(); files.len()];
    judgments.iter_mut().for_each(|whole| whole.needs = 1);
    for (unit, mut part) in units.iter().zip(parts) {
        let whole = &mut judgments[unit.file];
        whole.needs = whole.needs.max(part.needs);
        whole.is_throughout = part.is_throughout && !unit.summary.is_unlinked;
        whole.verdicts.append(&mut part.verdicts);
    }
    judgments
}

impl Joined<'_> {
    /// Of the CPUs that cannot run an instruction, those that are sure to try, and those that may.
    fn reaching(&self, unit: usize, need: &Need) -> (Cpus, Cpus) {
        let (reached, ways) = (self.at((unit, need.node)), need.passage.ways);
        let lacking = !self.lineup.running(need.feature);
        let may_be_harmless = matches!(need.feature, LZCNT | CODE_FROM_DATA);
        let sure = if may_be_harmless { 0 } else { reached.sure };
        (
            sure & ways.sure & lacking,
            reached.possible & ways.possible & lacking,
        )
    }

    /// The verdict, and the CPUs that it is about.
    fn reach(&self, unit: usize, need: &Need) -> (Reach, Cpus) {
        // Every model of a level may have a feature, such as aes, which the level does not promise.
        // Then it is judged on all CPUs.
        let is_lacked = self.lineup.asked & !self.lineup.running(need.feature) != 0;
        let asked = if is_lacked { self.lineup.asked } else { ALL };
        match self.reaching(unit, need) {
            (sure, _) if sure & asked != 0 => (Reach::Unguarded, sure & asked),
            (_, possible) if possible & asked != 0 => (Reach::Unknown, possible & asked),
            _ => (Reach::Guarded, 0),
        }
    }

    fn judgment(&self, unit: usize, asked: &[String]) -> Judgment {
        let summary = self.units[unit].summary;
        let is_asked = |name: &str| name == CODE_FROM_DATA || asked.iter().any(|a| a == name);
        let (mut crashing, mut with_avx, mut reported) = (0, 0, Vec::new());
        for needs in summary.graph.needs.chunk_by(|a, b| a.node == b.node) {
            let of_level = needs.iter().filter(|need| has_level(need.feature));
            let sure = of_level.fold(0, |cpus, need| cpus | self.reaching(unit, need).0);
            crashing |= sure;
            with_avx += usize::from(sure != 0 && self.node((unit, needs[0].node)).has_vex);
            let needs = needs.iter().filter(|need| is_asked(need.feature));
            let mut judged: Vec<_> = needs.map(|need| (self.reach(unit, need), need)).collect();
            judged.sort_by_key(|&((reach, _), need)| (need.feature, Reverse(reach), need.address));
            judged.dedup_by_key(|(_, need)| need.feature);
            reported.append(&mut judged);
        }
        let verdict = |((reach, victims), need)| self.verdict(unit, need, reach, victims);
        let level = (1..4).find(|&level| self.lineup.of_level(level) & crashing == 0);
        Judgment {
            needs: level.unwrap_or(4),
            is_throughout: with_avx > summary.legacy_sse_functions.max(FEW_FUNCTIONS),
            verdicts: reported.into_par_iter().map(verdict).collect(),
        }
    }

    /// `victims` lack the feature, and get to it.
    fn verdict(&self, unit: usize, need: &Need, reach: Reach, victims: Cpus) -> Verdict {
        let (place, feature) = ((unit, need.node), need.feature);
        let cpu = victims & victims.wrapping_neg();
        let (steps, model) = (self.trace(place, cpu), self.lineup.name(cpu));
        let loaded_on = self.loaded_on[unit];
        let is_for_all = self.at(place).sure & need.passage.ways.sure == loaded_on;
        let loaded_lacking = loaded_on & self.lineup.asked & !self.lineup.running(feature);
        let why = match (reach, steps[0].1) {
            (Reach::Unguarded, Source::Entry(entry, _)) if is_for_all => {
                format!(
                    "It is reached from {} with no CPU check.",
                    entry.description()
                )
            }
            (Reach::Unguarded, _) if self.reaching(unit, need).0 & OLDEST != 0 => format!(
                "It is on the fallback side of a CPU check, which {model} takes without having {feature}."
            ),
            (Reach::Unguarded, _) => format!(
                "The CPU check before it asks for too little: {model} passes it, but lacks {feature}."
            ),
            (Reach::Guarded, _) if loaded_on != ALL && loaded_lacking == 0 => {
                let level = self.units[unit].links.lowest_level;
                format!("The loader picks this file only on CPUs of x86-64-v{level} or more.")
            }
            (Reach::Guarded, Source::Entry(Entry::Export, _))
                if self.at(steps[0].0).possible == 0 =>
            {
                "Only an export leads to it, and nothing that was scanned uses that.".into()
            }
            (Reach::Guarded, Source::Nowhere) if self.at(place).possible == 0 => {
                "Nothing in the file calls it or takes its address, other than dead code.".into()
            }
            (Reach::Guarded, _) => {
                format!("Every way to it passes a CPU check that ensures {feature}.")
            }
            (Reach::Unknown, _) => self.cause(place, need, &steps, cpu),
        };
        let mut path: Vec<_> = steps.iter().map(|step| step.0).collect();
        path.retain(|&step| !self.node(step).is_import && !self.node(step).is_data);
        if path.len() > LONGEST_PATH {
            path.drain(LONGEST_PATH / 2..path.len() - LONGEST_PATH / 2);
        }
        Verdict {
            member: self.units[unit].summary.member.clone(),
            section: self.node(place).section.as_deref().map(Into::into),
            function: self.node(place).address,
            feature,
            address: need.address,
            reach,
            path: path.into_iter().map(|step| self.name(step)).collect(),
            why,
        }
    }

    /// The first thing on a path that keeps a CPU from being sure to take it.
    fn cause(&self, last: Place, need: &Need, steps: &[(Place, Source)], cpu: Cpus) -> String {
        let first_unsure = steps.iter().find(|step| self.at(step.0).sure & cpu == 0);
        let (from, obstacle) = match first_unsure.map(|step| step.1) {
            _ if need.feature == CODE_FROM_DATA => (last, Obstacle::MapsCode),
            None if need.feature == LZCNT && need.passage.ways.sure & cpu != 0 => {
                (last, Obstacle::Harmless)
            }
            None => (last, need.passage.obstacle),
            Some(Source::From(from, obstacle)) => (from, obstacle),
            Some(Source::Entry(_, obstacle)) => (last, obstacle),
            Some(Source::Nowhere) => (last, Obstacle::NoWay),
        };
        obstacle.explain(&self.name(from))
    }

    /// The way by which one CPU gets to a place, or with none the first way. Each step has its
    /// source.
    fn trace(&self, place: Place, cpu: Cpus) -> Vec<(Place, Source)> {
        let step = |place| {
            let arrivals = &self.at(place).arrivals;
            let arrival = arrivals
                .iter()
                .find(|(cpus, _)| cpu == 0 || cpu & cpus != 0);
            (place, arrival.map_or(Source::Nowhere, |arrival| arrival.1))
        };
        let mut steps = vec![step(place)];
        while let Some(&(_, Source::From(from, _))) = steps.last() {
            steps.push(step(from));
        }
        steps.reverse();
        steps
    }

    fn name(&self, place: Place) -> String {
        let node = self.node(place);
        match node.symbol.as_deref() {
            Some(symbol) => demangle(symbol),
            None if node.is_data => format!("the table at {:#x}", node.address),
            None => format!("sub_{:x}", node.address),
        }
    }
}
