//! Links the summaries of all scanned files, and finds which CPUs get to each node, and how.

use std::collections::{BTreeSet, VecDeque};

use rustc_hash::FxHashMap;

use super::conventions::Entry;
use super::cpus::{ALL, Cpus, Lineup, OLDEST, Ways, has_level};
use super::edges::Passage;
use super::exchange::Links;
use super::nodes::Node;
use super::obstacle::Obstacle;
use super::summary::Summary;

/// A file, or a member of an archive.
pub(super) struct Unit<'u> {
    pub file: usize,
    pub summary: &'u Summary,
    pub links: &'u Links,
}

/// A unit, and one of its nodes.
pub(super) type Place = (usize, u32);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    Entry(Entry, Obstacle),
    /// Nothing that was found leads to it. It may be dead, or be called in a way that was missed.
    Nowhere,
    From(Place, Obstacle),
}

#[derive(Clone, Default)]
pub(super) struct Reached {
    pub sure: Cpus,
    pub possible: Cpus,
    /// Each set of CPUs that may get here, as it first did, and where it came from.
    pub arrivals: Vec<(Cpus, Source)>,
    /// It needs a feature before any check of its own, or a check leads to it.
    is_variant: bool,
    /// It needs a feature before any check of its own.
    is_extended: bool,
    /// It needs a feature so, or is a table, an import or a wrapper that leads straight to such code.
    is_option: bool,
    /// Like `is_option`, for a feature such as aes that is in no x86-64 level.
    is_deliberate: bool,
    /// A check leads straight to it.
    is_chosen: bool,
    has_source: bool,
}

pub(super) struct Joined<'u> {
    pub lineup: &'u Lineup,
    pub units: &'u [Unit<'u>],
    reached: Vec<Vec<Reached>>,
    /// The definitions of each import.
    bindings: FxHashMap<Place, Vec<Place>>,
    /// By unit.
    pub loaded_on: Vec<Cpus>,
    /// By unit, whether any branch in it might be on an answer that was not followed there.
    may_hide_checks: Vec<bool>,
    pending: VecDeque<Place>,
}

fn files_where(units: &[Unit], wanted: fn(&Summary) -> bool) -> BTreeSet<usize> {
    let units = units.iter().filter(|unit| wanted(unit.summary));
    units.map(|unit| unit.file).collect()
}

/// Answers are followed well within a program that keeps them in variables. They are often missed
/// between files and in structures, and a library's callers can pass it their own.
fn may_hide_checks(units: &[Unit], scopes: &[BTreeSet<usize>]) -> Vec<bool> {
    let asking = files_where(units, |summary| summary.asks_cpu);
    let may_hide = |&Unit { file, summary, .. }: &Unit| {
        let is_library = !summary.is_program && !summary.is_module;
        summary.asks_cpu && (summary.loses_answers || is_library)
            || !scopes[file].is_disjoint(&asking)
    };
    units.iter().map(may_hide).collect()
}

impl<'u> Joined<'u> {
    /// `scopes` are by file.
    pub fn new(lineup: &'u Lineup, units: &'u [Unit<'u>], scopes: &[BTreeSet<usize>]) -> Self {
        let unreached = |unit: &Unit| vec![Reached::default(); unit.summary.nodes.len()];
        let levels = [1, 2, 3, 4].map(|level| lineup.of_level(level));
        let loaded_on = |unit: &Unit| levels[usize::from(unit.links.lowest_level.clamp(1, 4)) - 1];
        let mut joined = Joined {
            lineup,
            units,
            reached: units.iter().map(unreached).collect(),
            bindings: FxHashMap::default(),
            loaded_on: units.iter().map(loaded_on).collect(),
            may_hide_checks: may_hide_checks(units, scopes),
            pending: VecDeque::new(),
        };
        joined.bind(scopes);
        joined.mark_variants();
        let entries = joined.entries(scopes);
        // Spread the sure ways first, so that a reported path has as few doubtful steps as it can.
        for (place, sure, _, source) in entries.iter().filter(|entry| entry.1 != 0) {
            joined.arrive(*place, *sure, *sure, *source);
        }
        joined.spread(true);
        joined.pending = (joined.places().filter(|&place| joined.at(place).sure != 0)).collect();
        joined.spread(false);
        for (place, _, possible, source) in entries {
            joined.arrive(place, 0, possible, source);
        }
        joined.spread(false);
        // What no entry leads to may still run by a way that was missed. Start from the nodes that
        // nothing refers to, and then from circles of functions that call each other. Dead code
        // goes last, or it would pass for the only way into such a circle.
        let is_dead = |node: &Node| node.is_import || node.has_no_hidden_way;
        let mut rest: Vec<_> = joined.places().collect();
        rest.sort_by_key(|&place| (is_dead(joined.node(place)), joined.at(place).has_source));
        for place in rest {
            if joined.at(place).arrivals.is_empty() {
                let possible = if is_dead(joined.node(place)) { 0 } else { ALL };
                joined.arrive(place, 0, possible, Source::Nowhere);
                joined.spread(false);
            }
        }
        joined
    }

    pub fn node(&self, (unit, node): Place) -> &'u Node {
        &self.units[unit].summary.nodes[node as usize]
    }

    pub fn at(&self, (unit, node): Place) -> &Reached {
        &self.reached[unit][node as usize]
    }

    fn at_mut(&mut self, (unit, node): Place) -> &mut Reached {
        &mut self.reached[unit][node as usize]
    }

    fn places(&self) -> impl Iterator<Item = Place> + use<'u> {
        let units = self.units.iter().enumerate();
        units.flat_map(|(at, unit)| (0..unit.summary.nodes.len() as u32).map(move |n| (at, n)))
    }

    /// Each way in, with the CPUs that are sure to take it and those that may.
    fn entries(&self, scopes: &[BTreeSet<usize>]) -> Vec<(Place, Cpus, Cpus, Source)> {
        let modules = files_where(self.units, |summary| summary.is_module);
        let serving: BTreeSet<_> = modules.iter().flat_map(|&module| &scopes[module]).collect();
        let telling = files_where(self.units, |summary| !summary.gives.results.is_empty());
        let with_fallbacks = files_where(self.units, |summary| summary.has_fallbacks);
        let mut entries = Vec::new();
        for (at, unit) in self.units.iter().enumerate() {
            let (file, summary) = (unit.file, unit.summary);
            for &(node, entry) in &summary.entries {
                let is_first = entry == Entry::Initializer && !summary.is_go;
                let sure = if is_first { ALL } else { summary.admitted };
                let source = Source::Entry(entry, Obstacle::Refusal);
                entries.push(((at, node), sure, ALL, source));
            }
            let is_way_in = unit.links.is_target && !summary.is_module;
            let may_be_unused = !is_way_in || summary.is_program || serving.contains(&file);
            for place in summary.exports.iter().map(|&(_, node)| (at, node)) {
                let is_only_kind = self.node(place).has_vex && !with_fallbacks.contains(&file);
                let is_variant = self.at(place).is_variant && !is_only_kind;
                let (sure, condition) = match () {
                    () if may_be_unused => (0, Obstacle::MayBeUnused),
                    () if telling.contains(&file) => (0, Obstacle::CallersAreTold),
                    () if self.node(place).is_data || is_variant => (0, Obstacle::CallersChoose),
                    () => (summary.admitted, Obstacle::Refusal),
                };
                let source = Source::Entry(Entry::Export, condition);
                entries.push((place, sure, if is_way_in { ALL } else { 0 }, source));
            }
        }
        entries
    }

    fn bind(&mut self, scopes: &[BTreeSet<usize>]) {
        let mut definitions: FxHashMap<&str, Vec<Place>> = FxHashMap::default();
        for (at, unit) in self.units.iter().enumerate() {
            for (name, node) in &unit.summary.exports {
                definitions.entry(name).or_default().push((at, *node));
            }
        }
        for import in self.places() {
            let (node, file) = (self.node(import), self.units[import.0].file);
            let name = node.symbol.as_deref().filter(|_| node.is_import);
            let Some(all) = name.and_then(|name| definitions.get(name)) else {
                continue;
            };
            let within = |scope: &BTreeSet<usize>| -> Vec<Place> {
                let visible = (all.iter()).filter(|to| scope.contains(&self.units[to.0].file));
                visible.copied().take(16).collect()
            };
            // A library may count on its user to load the library that defines a symbol.
            let users = scopes.iter().filter(|scope| scope.contains(&file));
            let mut found = std::iter::once(&scopes[file]).chain(users).map(within);
            let found = found.find(|found| !found.is_empty());
            self.bindings.extend(found.map(|found| (import, found)));
        }
    }

    fn edges(&self, (unit, node): Place) -> impl Iterator<Item = (Place, &'u Passage)> + use<'u> {
        let summary = self.units[unit].summary;
        let passages = &summary.graph.passages;
        let own = summary.edges_from(node).iter();
        let own = own.map(move |edge| ((unit, edge.to), &passages[edge.passage as usize]));
        let bound = self.bindings.get(&(unit, node)).cloned();
        own.chain(bound.into_iter().flatten().map(|to| (to, &Passage::FREE)))
    }

    fn mark_variants(&mut self) {
        let mut pending = Vec::new();
        for place in self.places() {
            for (to, passage) in self.edges(place) {
                self.at_mut(to).has_source = true;
                // An edge that no CPU takes is no check: it only records a reference.
                let is_checked = passage.ways.steady & OLDEST == 0 && passage.ways.possible != 0;
                self.at_mut(to).is_chosen |= is_checked;
                pending.extend(is_checked.then_some(to));
            }
        }
        while let Some(place) = pending.pop() {
            if !std::mem::replace(&mut self.at_mut(place).is_variant, true) {
                pending.extend(self.edges(place).map(|(to, _)| to));
            }
        }
        for (at, unit) in self.units.iter().enumerate() {
            for need in &unit.summary.graph.needs {
                if need.passage.ways.possible & OLDEST != 0 {
                    let node = self.at_mut((at, need.node));
                    (node.is_variant, node.is_extended, node.is_option) = (true, true, true);
                    node.is_deliberate |= !has_level(need.feature);
                }
            }
        }
        // Two passes mark two levels, as in a table of wrappers around variants.
        for place in self.places().chain(self.places()) {
            for (to, _) in (self.edges(place)).filter(|edge| edge.1.ways.plain & OLDEST != 0) {
                self.at_mut(place).is_option |= self.at(to).is_option;
                self.at_mut(place).is_deliberate |= self.at(to).is_deliberate;
            }
        }
    }

    /// Whether an edge that seems free of checks may be a choice among variants all the same: because
    /// its file may hide checks, or because a check elsewhere leads to the same target.
    fn may_be_choice(&self, from: Place, to: Place, ways: Ways) -> bool {
        let (source, target) = (self.at(from), self.at(to));
        ways.sure & !ways.plain & OLDEST != 0
            && !source.is_extended
            && target.is_option
            && (self.may_hide_checks[from.0] || target.is_chosen || self.is_asked_for(from, to))
    }

    /// Whether a library leads to a feature that no compiler uses unasked. Its author then knew of
    /// that feature, and may have the library's callers say whether the CPU has it.
    fn is_asked_for(&self, from: Place, to: Place) -> bool {
        let summary = self.units[from.0].summary;
        !summary.is_program && !summary.is_module && self.at(to).is_deliberate
    }

    fn arrive(&mut self, place: Place, sure: Cpus, possible: Cpus, source: Source) {
        let loaded_on = self.loaded_on[place.0];
        let reached = self.at_mut(place);
        let sure = sure & loaded_on & !reached.sure;
        let possible = possible & loaded_on & !reached.possible;
        if sure | possible != 0 || reached.arrivals.is_empty() {
            reached.sure |= sure;
            reached.possible |= possible;
            reached.arrivals.push((possible, source));
            self.pending.push_back(place);
        }
    }

    fn spread(&mut self, only_sure: bool) {
        while let Some(place) = self.pending.pop_front() {
            let &Reached { sure, possible, .. } = self.at(place);
            for (to, &Passage { ways, obstacle }) in self.edges(place) {
                let (sure, obstacle) = match self.may_be_choice(place, to, ways) {
                    true => (0, Obstacle::UnseenChoice),
                    false => (sure & ways.sure, obstacle),
                };
                let possible = ways.possible & if only_sure { sure } else { possible };
                if sure != 0 || !only_sure {
                    self.arrive(to, sure, possible, Source::From(place, obstacle));
                }
            }
        }
    }
}
