//! Links the summaries of all scanned files, and finds which CPUs get to each node, and how.

use std::collections::{HashMap, HashSet, VecDeque};

use super::conventions::{Entry, names_a_variant};
use super::cpus::{self, ALL, Cpus, OLDEST};
use super::summary::{Edge, Link, Node, Summary};

/// One summary, and its place among the others.
pub struct Unit<'u> {
    pub summary: &'u Summary,
    /// The units in which its imports are looked up, with theirs after them.
    pub libraries: Vec<usize>,
    /// It was scanned for its own sake, so callers that were not scanned may use its exports.
    pub is_target: bool,
    /// The loader picks it only on CPUs of this level or more.
    pub lowest_level: u8,
}

/// A unit, and one of its nodes.
pub(super) type Place = (usize, u32);

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Source {
    Entry(Entry),
    /// Nothing that was found leads to it.
    Nowhere,
    From(Place, Link),
}

/// Some CPUs that get to a node for the first time, and where they come from.
#[derive(Clone, Copy)]
pub(super) struct Arrival {
    pub sure: Cpus,
    pub open: Cpus,
    pub source: Source,
}

#[derive(Clone, Default)]
pub(super) struct Reached {
    /// The CPUs that can run it, and those that no check is known to keep from it.
    pub sure: Cpus,
    pub open: Cpus,
    pub arrivals: Vec<Arrival>,
    /// It gets the answer of a check from another file, and what it does with that is not known.
    pub is_advised: bool,
    is_variant: bool,
    /// A table that a function named for one instruction set hands out, such as its methods.
    is_variant_table: bool,
    has_source: bool,
}

pub(super) struct Joined<'u> {
    pub units: &'u [Unit<'u>],
    pub reached: Vec<Vec<Reached>>,
    /// The definitions of each import.
    bindings: HashMap<Place, Vec<Place>>,
    loaded_on: Vec<Cpus>,
    /// Whether a unit is a Python module or a library of one, whose exports few others will call.
    serves_module: Vec<bool>,
    pending: VecDeque<Place>,
}

impl<'u> Joined<'u> {
    pub fn new(units: &'u [Unit<'u>]) -> Self {
        let unreached = |unit: &Unit| vec![Reached::default(); unit.summary.nodes.len()];
        let mut joined = Joined {
            units,
            reached: units.iter().map(unreached).collect(),
            bindings: HashMap::new(),
            loaded_on: units
                .iter()
                .map(|u| cpus::of_level(u.lowest_level))
                .collect(),
            serves_module: vec![false; units.len()],
            pending: VecDeque::new(),
        };
        for unit in (0..units.len()).filter(|&unit| units[unit].summary.is_module) {
            for served in joined.scope(unit).into_iter().chain([unit]) {
                joined.serves_module[served] = true;
            }
        }
        joined.bind();
        joined.mark_told_by_members();
        joined.mark_variants();
        for (unit, Unit { summary, .. }) in units.iter().enumerate() {
            for &(node, entry) in &summary.entries {
                joined.arrive((unit, node), ALL, ALL, Source::Entry(entry));
            }
        }
        joined.spread();
        for is_last in [false, true] {
            for place in joined.exports() {
                let reached = joined.at(place);
                if !reached.is_variant || is_last && reached.arrivals.is_empty() {
                    let sure = if !is_last && joined.is_interface(place) {
                        ALL
                    } else {
                        0
                    };
                    joined.arrive(place, sure, ALL, Source::Entry(Entry::Export));
                }
            }
            joined.spread();
        }
        // Such a function may be dead, or be called in a way that was missed. Its checks still count.
        for place in joined.places() {
            let node = joined.node(place);
            let is_plain_code = !(node.is_extended || node.is_data || node.is_import);
            if is_plain_code && !joined.at(place).has_source && joined.at(place).arrivals.is_empty()
            {
                joined.arrive(place, 0, ALL, Source::Nowhere);
            }
        }
        joined.spread();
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

    fn exports(&self) -> impl Iterator<Item = Place> + use<'u> {
        let units = self.units.iter().enumerate();
        units.flat_map(|(at, unit)| {
            unit.summary
                .exports
                .iter()
                .map(move |export| (at, export.1))
        })
    }

    /// Whether any caller may use an export, as opposed to one that has checked the CPU.
    fn is_interface(&self, place: Place) -> bool {
        let (unit, node) = (&self.units[place.0], self.node(place));
        unit.is_target
            && !(self.serves_module[place.0]
                && (unit.summary.has_check || unit.summary.consults_library))
            && !(unit.summary.is_program || node.is_data || node.is_extended)
            && (node.has_legacy_sse || !unit.summary.exports_variants)
            && !node.symbol.as_deref().is_some_and(names_a_variant)
    }

    fn bind(&mut self) {
        let mut definitions: HashMap<&str, Vec<(usize, Option<u32>)>> = HashMap::new();
        for (at, unit) in self.units.iter().enumerate() {
            let exports = unit
                .summary
                .exports
                .iter()
                .map(|(name, node)| (name, Some(*node)));
            for (name, node) in exports.chain(unit.summary.answers.iter().map(|name| (name, None)))
            {
                definitions.entry(name).or_default().push((at, node));
            }
        }
        for (at, unit) in self.units.iter().enumerate() {
            let scope = self.scope(at);
            let is_visible = |&&(other, _): &&(usize, Option<u32>)| match unit.summary.is_unlinked {
                true => self.units[other].summary.is_unlinked,
                false => scope.contains(&other),
            };
            let mut advisers = HashSet::new();
            for (number, node) in (0..).zip(&unit.summary.nodes).filter(|(_, n)| n.is_import) {
                let all = node
                    .symbol
                    .as_deref()
                    .and_then(|name| definitions.get(name));
                for &(other, definition) in all.into_iter().flatten().filter(is_visible).take(16) {
                    match definition {
                        Some(to) => self
                            .bindings
                            .entry((at, number))
                            .or_default()
                            .push((other, to)),
                        None => drop(advisers.insert(number)),
                    }
                }
            }
            advisers.retain(|&import| {
                let name = unit.summary.nodes[import as usize].symbol.as_deref();
                !name.is_some_and(super::conventions::tells_cpu)
            });
            for edge in unit
                .summary
                .edges
                .iter()
                .filter(|e| advisers.contains(&e.to))
            {
                self.reached[at][edge.from as usize].is_advised = true;
            }
        }
    }

    /// In a static library, one member makes the check and hands the others its answer in arguments
    /// and structures.
    fn mark_told_by_members(&mut self) {
        let members = || {
            (0..)
                .zip(self.units)
                .filter(|(_, u)| u.summary.member.is_some())
        };
        let checks: Vec<_> = members()
            .filter(|(_, u)| u.summary.has_check)
            .map(|(at, _)| at)
            .collect();
        let told = members().filter(|(at, _)| checks.iter().any(|other| other != at));
        for (at, unit) in told.collect::<Vec<_>>() {
            for (node, _) in (0..)
                .zip(&unit.summary.nodes)
                .filter(|(_, n)| n.has_branch && !n.is_extended)
            {
                let picks = |(to, edge): &(Place, Edge)| {
                    let defined = self.bindings.get(to).into_iter().flatten();
                    edge.sure == ALL && defined.chain([to]).any(|&to| self.node(to).is_extended)
                };
                self.reached[at][node as usize].is_advised |=
                    self.edges((at, node)).iter().any(picks);
            }
        }
    }

    fn scope(&self, unit: usize) -> HashSet<usize> {
        let (mut scope, mut pending) = (HashSet::new(), self.units[unit].libraries.clone());
        while let Some(library) = pending.pop() {
            if scope.insert(library) {
                pending.extend(&self.units[library].libraries);
            }
        }
        scope
    }

    fn edges(&self, (unit, node): Place) -> Vec<(Place, Edge)> {
        let edges = &self.units[unit].summary.edges;
        let rest = &edges[edges.partition_point(|edge| edge.from < node)..];
        let own = rest.iter().take_while(|edge| edge.from == node);
        let bound = self
            .node((unit, node))
            .is_import
            .then(|| self.bindings.get(&(unit, node)));
        let edge = |to| Edge {
            from: node,
            to,
            link: Link::Calls,
            sure: ALL,
            open: ALL,
        };
        let bound = bound
            .flatten()
            .into_iter()
            .flatten()
            .map(|&to| (to, edge(to.1)));
        own.map(|&edge| ((unit, edge.to), edge))
            .chain(bound)
            .collect()
    }

    /// A variant is what some check leads to. Its being exported is no way around that check.
    fn mark_variants(&mut self) {
        let mut pending = Vec::new();
        for place in self.places() {
            for (to, edge) in self.edges(place) {
                self.at_mut(to).has_source = true;
                let is_checked = edge.sure & OLDEST == 0 && edge.open & OLDEST == 0;
                pending.extend(is_checked.then_some(to));
            }
        }
        while let Some(place) = pending.pop() {
            if !std::mem::replace(&mut self.at_mut(place).is_variant, true) {
                pending.extend(self.edges(place).into_iter().map(|(to, _)| to));
            }
        }
    }

    fn arrive(&mut self, place: Place, sure: Cpus, open: Cpus, source: Source) {
        let loaded_on = self.loaded_on[place.0];
        let reached = self.at_mut(place);
        let sure = sure & loaded_on & !reached.sure;
        let open = (open | sure) & loaded_on & !reached.open;
        if sure | open != 0 || reached.arrivals.is_empty() {
            reached.sure |= sure;
            reached.open |= open;
            reached.arrivals.push(Arrival { sure, open, source });
            self.pending.push_back(place);
        }
    }

    fn spread(&mut self) {
        while let Some(place) = self.pending.pop_front() {
            let &Reached {
                sure,
                open,
                is_advised,
                is_variant_table,
                ..
            } = self.at(place);
            let symbol = self.node(place).symbol.as_deref();
            let may_be_dead = self
                .at(place)
                .arrivals
                .iter()
                .all(|a| a.source == Source::Nowhere);
            let hands_out_variants = is_variant_table || symbol.is_some_and(names_a_variant);
            for (to, edge) in self.edges(place) {
                if hands_out_variants && self.node(to).is_data {
                    self.at_mut(to).is_variant_table = true;
                }
                let runs = match edge.link {
                    _ if is_advised => 0,
                    Link::Calls => sure,
                    Link::Chooses if is_variant_table || may_be_dead => 0,
                    // Methods that are handed out behind a check may be meant for fewer CPUs.
                    Link::Chooses if self.node(place).is_data && open & OLDEST == 0 => sure,
                    Link::Chooses => open,
                    Link::Refers => 0,
                };
                self.arrive(
                    to,
                    runs & edge.sure,
                    open & edge.open,
                    Source::From(place, edge.link),
                );
            }
        }
    }
}
