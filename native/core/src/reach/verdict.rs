//! Whether each use of a feature is guarded, with the path to it and the reason.

use rayon::prelude::*;

use super::context::Exchange;
use super::conventions::Entry;
use super::cpus::{ALL, Cpus, Lineup, OLDEST};
use super::edges::{Need, Obstacle};
use super::exchange::{Links, exchange, scopes};
use super::join::{Condition, Joined, Place, Source, Unit};
use super::summary::{FEW_FUNCTIONS, Summary};
use super::walk::CODE_FROM_DATA;
use crate::decode::FEATURES;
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
        let summaries = renewed[file].as_deref().unwrap_or(first).iter();
        units.extend(summaries.map(|summary| Unit {
            file,
            summary,
            links,
        }));
    }
    let joined = &Joined::new(lineup, &units, &scopes);
    let judge = |unit| {
        Judge {
            lineup,
            joined,
            unit,
        }
        .judgment(asked)
    };
    let parts: Vec<_> = (0..units.len()).into_par_iter().map(judge).collect();
    let mut judgments = vec![
        Judgment {
            needs: 1,
            ..Judgment::default()
        };
        files.len()
    ];
    for (unit, mut part) in units.iter().zip(parts) {
        let whole = &mut judgments[unit.file];
        whole.needs = whole.needs.max(part.needs);
        whole.is_throughout = part.is_throughout && !unit.summary.is_unlinked;
        whole.verdicts.append(&mut part.verdicts);
    }
    judgments
}

fn has_level(feature: &str) -> bool {
    matches!(feature, "ymm" | "zmm")
        || FEATURES
            .iter()
            .any(|f| f.name == feature && f.level.is_some())
}

struct Judge<'j> {
    lineup: &'j Lineup,
    joined: &'j Joined<'j>,
    unit: usize,
}

impl Judge<'_> {
    fn summary(&self) -> &Summary {
        self.joined.units[self.unit].summary
    }

    /// Of the CPUs that cannot run an instruction, those that are sure to try, and those that may.
    fn reaching(&self, need: &Need) -> (Cpus, Cpus) {
        let reached = self.joined.at((self.unit, need.node));
        let ways = self.summary().graph.passages[need.passage as usize].ways;
        let lacking = !self.lineup.running(need.feature);
        let sure = if matches!(need.feature, LZCNT | CODE_FROM_DATA) {
            0
        } else {
            reached.sure & ways.sure
        };
        (sure & lacking, reached.possible & ways.possible & lacking)
    }

    /// The verdict, and the CPUs that it is about.
    fn reach(&self, need: &Need) -> (Reach, Cpus) {
        // Every model of a level may have a feature, such as aes, which the level does not promise.
        // Then it is judged on all CPUs.
        let is_lacked = self.lineup.asked & !self.lineup.running(need.feature) != 0;
        let asked = if is_lacked { self.lineup.asked } else { ALL };
        match self.reaching(need) {
            (sure, _) if sure & asked != 0 => (Reach::Unguarded, sure & asked),
            (_, possible) if possible & asked != 0 => (Reach::Unknown, possible & asked),
            _ => (Reach::Guarded, 0),
        }
    }

    fn judgment(&self, asked: &[String]) -> Judgment {
        let levels = [1, 2, 3, 4].map(|level| self.lineup.of_level(level));
        let (mut crashing, mut with_avx, mut reported) = (0, 0, Vec::new());
        for needs in self.summary().graph.needs.chunk_by(|a, b| a.node == b.node) {
            let of_level = needs.iter().filter(|need| has_level(need.feature));
            let sure = of_level.fold(0, |cpus, need| cpus | self.reaching(need).0);
            crashing |= sure;
            with_avx +=
                usize::from(sure != 0 && self.joined.node((self.unit, needs[0].node)).has_vex);
            let is_asked = |need: &&Need| {
                need.feature == CODE_FROM_DATA || asked.iter().any(|name| name == need.feature)
            };
            let mut judged: Vec<_> = needs
                .iter()
                .filter(is_asked)
                .map(|need| (self.reach(need), need))
                .collect();
            judged.sort_by_key(|&((reach, _), need)| {
                (need.feature, std::cmp::Reverse(reach), need.address)
            });
            judged.dedup_by_key(|(_, need)| need.feature);
            reported.append(&mut judged);
        }
        let verdict = |((reach, cpus), need)| self.verdict(reach, cpus, need);
        Judgment {
            needs: levels
                .iter()
                .position(|cpus| cpus & crashing == 0)
                .unwrap_or(3) as u8
                + 1,
            is_throughout: with_avx > self.summary().legacy_sse_functions.max(FEW_FUNCTIONS),
            verdicts: reported.into_par_iter().map(verdict).collect(),
        }
    }

    /// `victims` lack the feature, and get to it.
    fn verdict(&self, reach: Reach, victims: Cpus, need: &Need) -> Verdict {
        let (place, feature) = ((self.unit, need.node), need.feature);
        let cpu = victims & victims.wrapping_neg();
        let steps = self.trace(place, cpu);
        let (model, lacking) = (self.lineup.name(cpu), !self.lineup.running(feature));
        let (loaded_on, ways) = (
            self.joined.loaded_on[self.unit],
            self.summary().graph.passages[need.passage as usize].ways,
        );
        let is_for_all = self.joined.at(place).sure & ways.sure == loaded_on;
        let why = match (reach, steps[0].1) {
            (Reach::Unguarded, Source::Entry(entry, _)) if is_for_all => {
                format!(
                    "It is reached from {} with no CPU check.",
                    entry.description()
                )
            }
            (Reach::Unguarded, _) if self.reaching(need).0 & OLDEST != 0 => {
                format!(
                    "It is on the fallback side of a CPU check, which {model} takes without having {feature}."
                )
            }
            (Reach::Unguarded, _) => {
                format!(
                    "The CPU check before it asks for too little: {model} passes it, but lacks {feature}."
                )
            }
            (Reach::Guarded, _)
                if loaded_on != ALL && loaded_on & lacking & self.lineup.asked == 0 =>
            {
                let level = self.joined.units[self.unit].links.lowest_level;
                format!("The loader picks this file only on CPUs of x86-64-v{level} or more.")
            }
            (Reach::Guarded, Source::Entry(Entry::Export, _))
                if self.joined.at(steps[0].0).possible == 0 =>
            {
                "Only an export leads to it, and nothing that was scanned uses that.".into()
            }
            (Reach::Guarded, Source::Nowhere) if self.joined.at(place).possible == 0 => {
                "Nothing in the file calls it or takes its address, other than dead code.".into()
            }
            (Reach::Guarded, _) => {
                format!("Every way to it passes a CPU check that ensures {feature}.")
            }
            (Reach::Unknown, _) => self.cause(&steps, cpu, need),
        };
        let named = steps.iter().map(|step| step.0);
        let named = named
            .filter(|&step| !self.joined.node(step).is_import && !self.joined.node(step).is_data);
        let mut path: Vec<_> = named.collect();
        if path.len() > LONGEST_PATH {
            path.drain(LONGEST_PATH / 2..path.len() - LONGEST_PATH / 2);
        }
        let node = self.joined.node(place);
        Verdict {
            member: self.summary().member.clone(),
            section: node.section.as_deref().map(Into::into),
            function: node.address,
            feature,
            address: need.address,
            reach,
            path: path.into_iter().map(|step| self.name(step)).collect(),
            why,
        }
    }

    /// The first thing on a path that keeps a CPU from being sure to take it.
    fn cause(&self, steps: &[(Place, Source)], cpu: Cpus, need: &Need) -> String {
        let (last, own) = (
            (self.unit, need.node),
            self.summary().graph.passages[need.passage as usize],
        );
        let first_unsure = steps
            .iter()
            .find(|step| self.joined.at(step.0).sure & cpu == 0);
        let (from, obstacle) = match first_unsure
            .map_or(Source::From(last, own.obstacle), |step| step.1)
        {
            _ if need.feature == CODE_FROM_DATA => {
                return format!(
                    "{} makes data executable, and what runs there was not scanned.",
                    self.name(last)
                );
            }
            _ if need.feature == LZCNT && first_unsure.is_none() && own.ways.sure & cpu != 0 => {
                return "A CPU without abm runs lzcnt as bsr, which does not crash but gives another result.".into();
            }
            Source::From(from, obstacle) => (from, obstacle),
            Source::Nowhere => {
                return "No way to it from an entry was found, so it may be unused.".into();
            }
            Source::Entry(_, condition) => return explain(condition).into(),
        };
        let name = self.name(from);
        match obstacle {
            Obstacle::Branch => {
                format!("A branch in {name} may be a CPU check, but could not be read.")
            }
            Obstacle::CheckedCall => {
                format!("A CPU check may decide whether a pointer in {name} is called.")
            }
            Obstacle::Search(at) => format!(
                "The function at {at:#x} may pick among objects by a CPU check, which could not be read."
            ),
            Obstacle::HostChooses => explain(Condition::CallersAreTold).into(),
            Obstacle::LostPointer => {
                format!("{name} has a CPU check, and a pointer in it could not be followed.")
            }
            Obstacle::Compared => {
                format!("{name} compares a pointer with a function, and may never call it.")
            }
            Obstacle::Neighbor => format!(
                "A word in or after {name} leads to it, but may never be used as a pointer."
            ),
            Obstacle::Unwalked => {
                "A CPU check's answer gets to more code than avxscan follows.".into()
            }
            Obstacle::UnseenChoice => format!(
                "{name} may choose among variants, by a CPU check that was not followed there."
            ),
            Obstacle::Midway => format!("{name} runs on into the middle of another function."),
        }
    }

    /// The way by which one CPU gets to a place, or with none the first way. Each step has its
    /// source.
    fn trace(&self, mut place: Place, cpu: Cpus) -> Vec<(Place, Source)> {
        let mut steps = Vec::new();
        loop {
            let arrivals = &self.joined.at(place).arrivals;
            let arrival = arrivals.iter().find(|a| cpu == 0 || cpu & a.possible != 0);
            let source = arrival.map_or(Source::Nowhere, |arrival| arrival.source);
            steps.push((place, source));
            match source {
                Source::From(from, _) => place = from,
                _ => break,
            }
        }
        steps.reverse();
        steps
    }

    fn name(&self, place: Place) -> String {
        let node = self.joined.node(place);
        match node.symbol.as_deref() {
            Some(symbol) => demangle(symbol),
            None if node.is_data => format!("the table at {:#x}", node.address),
            None => format!("sub_{:x}", node.address),
        }
    }
}

fn explain(condition: Condition) -> &'static str {
    match condition {
        Condition::CallersChoose => {
            "It is reached from an export that may be a variant, whose callers may check the CPU."
        }
        Condition::CallersAreTold => {
            "The file tells its callers about the CPU, and what they do with that was not seen."
        }
        Condition::MayBeUnused => {
            "It is reached from an export that nothing scanned uses, but that a plug-in may."
        }
        Condition::Refusal => {
            "The program checks the CPU as it starts, and may end before it gets here."
        }
    }
}
