//! Turns what each function mentions, and what its walk found, into the edges of a summary.

use std::collections::{BTreeSet, HashMap};
use std::ops::Bound::{Excluded, Unbounded};

use super::branch::Ways;
use super::conventions::MethodTables;
use super::cpus::{self, ALL, Cpus, OLDEST};
use super::effects::{Effects, Pointer};
use super::index::{How, Index};
use super::knowledge::Walked;
use super::layout::Layout;
use super::nodes::Nodes;
use super::summary::{Edge, Link, Need, Summary};

/// `starters` call every function whose address they take.
pub(super) fn build(
    layout: &Layout,
    index: &Index,
    nodes: &Nodes,
    walked: &Walked,
    starters: &[usize],
) -> Summary {
    let mut builder = Builder {
        layout,
        index,
        nodes,
        summary: Summary::default(),
        assignments: HashMap::new(),
        called: BTreeSet::new(),
    };
    builder.add_all(walked, starters);
    builder.summary
}

struct Builder<'b> {
    layout: &'b Layout<'b>,
    index: &'b Index,
    nodes: &'b Nodes<'b>,
    summary: Summary,
    /// The addresses that are stored in each variable.
    assignments: HashMap<u64, BTreeSet<u64>>,
    /// The variables that walked functions call through.
    called: BTreeSet<u64>,
}

impl Builder<'_> {
    fn add_all(&mut self, walked: &Walked, starters: &[usize]) {
        for effects in walked.values().flatten() {
            for &(variable, target) in &effects.assigned {
                self.assignments.entry(variable).or_default().insert(target);
            }
            let calls = effects.mentions.keys().filter(|(_, how)| *how == How::Call);
            self.called.extend(calls.map(|&(address, _)| address));
            self.summary.has_check |= effects.has_check;
        }
        for (function, outline) in self.index.outlines.iter().enumerate() {
            let ways = match walked.get(&function) {
                Some(Some(Effects { is_stale: true, .. })) => Ways::UNSURE,
                Some(Some(effects)) if !starters.contains(&function) => {
                    self.add_walked(function, effects);
                    continue;
                }
                Some(None) => Ways::UNSURE,
                _ => Ways::ALL,
            };
            for &(address, how) in &outline.mentions {
                let is_main = starters.contains(&function)
                    && self.layout.function_starting(address).is_some();
                self.add_mention(
                    function,
                    address,
                    if is_main { How::Call } else { how },
                    ways,
                    0,
                );
            }
            for &(feature, address) in &outline.first_use {
                self.add_need(function, feature, address, ways, 0);
            }
        }
        let methods = MethodTables::new(self.layout);
        let lazy = self.lazy_tables();
        for &(place, target) in &self.layout.pointers {
            let link = match self.layout.function_starting(target) {
                Some(_) if methods.holds_method(place) => Link::Chooses,
                Some(_) => Link::Calls,
                None => Link::Refers,
            };
            if let Some(table) = self.nodes.table_holding(place) {
                let is_chosen = link == Link::Calls && lazy.contains(&table);
                self.add_edge(
                    table,
                    target,
                    link,
                    if is_chosen { Ways::UNSURE } else { Ways::ALL },
                );
            }
        }
    }

    /// The tables of variants in which one entry makes the choice, and then calls through the table.
    fn lazy_tables(&self) -> BTreeSet<usize> {
        let chooses = |&(place, target): &(u64, u64)| {
            let outline = &self.index.outlines[self.layout.function_starting(target)?];
            let table = self
                .nodes
                .table_holding(place)
                .filter(|_| outline.has_indirect_call)?;
            let mentions = || outline.mentions.iter();
            let names_table = |&(at, _): &(u64, How)| self.nodes.table_holding(at) == Some(table);
            let asks = |&(at, how): &(u64, How)| how == How::Call && self.layout.is_target(at);
            (outline.first_use.is_empty() && mentions().any(names_table) && mentions().any(asks))
                .then_some(table)
        };
        self.layout.pointers.iter().filter_map(chooses).collect()
    }

    fn add_walked(&mut self, function: usize, effects: &Effects) {
        let start = self.layout.program.functions[function].start;
        let is_resolver = self.layout.is_resolver(start);
        // A function that needs a feature from its start is a variant, chosen somewhere else.
        let own = effects
            .needs
            .iter()
            .filter(|need| need.2.open & OLDEST != 0);
        let fit = own.fold(ALL, |cpus, need| cpus & cpus::having(need.0));
        for (&(address, how), &ways) in &effects.mentions {
            let mut uses = effects
                .pointers
                .range((address, Pointer::Held)..=(address, Pointer::Called));
            match how {
                How::Address if uses.next().is_some() => {}
                How::Address if is_resolver => {
                    self.add_edge(function, address, Link::Refers, Ways::of(0))
                }
                _ => self.add_mention(function, address, how, ways, fit),
            }
        }
        let is_only_value = |variable: u64| {
            self.assignments[&variable].len() == 1
                && (self.called.contains(&variable)
                    || self.index.users_of(variable, How::Call).next().is_some())
        };
        let assigned = effects.assigned.iter().filter(|pair| is_only_value(pair.0));
        let called: BTreeSet<_> = assigned.map(|&(_, target)| target).collect();
        for (&(target, how), &ways) in &effects.pointers {
            let is_function = self.layout.function_starting(target).is_some();
            let link = match how {
                Pointer::Called => Link::Calls,
                Pointer::Stored if is_function && called.contains(&target) => Link::Calls,
                _ => Link::Refers,
            };
            let ways = if is_resolver {
                Ways::of(ways.sure())
            } else {
                ways
            };
            for target in self.row(effects, target).unwrap_or(vec![target]) {
                self.add_edge(function, target, link, ways);
                if how != Pointer::Held {
                    self.add_choice(function, target, ways, fit);
                }
            }
        }
        for &(feature, address, ways) in &effects.needs {
            self.add_need(function, feature, address, ways, fit);
        }
    }

    /// What one row points to, where a function picks among the rows of one table.
    fn row(&self, effects: &Effects, address: u64) -> Option<Vec<u64>> {
        let table = self.nodes.table_holding(address)?;
        let here = (address, Pointer::Held)..=(address, Pointer::Called);
        let before = effects.pointers.range(..here.start()).next_back();
        let after = effects
            .pointers
            .range((Excluded(here.end()), Unbounded))
            .next();
        let neighbors = before.into_iter().chain(after).map(|(&(at, _), _)| at);
        let rows = neighbors.filter(|&at| self.nodes.table_holding(at) == Some(table));
        let length = rows.map(|at| at.abs_diff(address)).min()?;
        let pointers = self
            .layout
            .pointers_in(address..address.saturating_add(length));
        Some(pointers.iter().map(|&(_, target)| target).collect())
    }

    fn add_mention(&mut self, function: usize, address: u64, how: How, ways: Ways, fit: Cpus) {
        let layout = self.layout;
        let is_data =
            layout.function_holding(address).is_none() && layout.import_at(address).is_none();
        if is_data && how != How::Address {
            let mut users = self.index.users(address..address.saturating_add(1));
            let is_call = how == How::Call
                && !self.assignments.contains_key(&address)
                && !users.any(|(_, how)| matches!(how, How::Store | How::Address));
            // A vector load copies two pointers at once.
            let length = if how == How::Load { 16 } else { 8 };
            for &(_, target) in layout.pointers_in(address..address.saturating_add(length)) {
                let link = if is_call { Link::Calls } else { Link::Refers };
                if how != How::Store {
                    self.add_edge(function, target, link, ways);
                }
            }
        } else if how == How::Call && (layout.is_target(address)) {
            self.add_edge(function, address, Link::Calls, ways);
            self.add_choice(function, address, ways, fit);
        } else if how != How::Load || layout.import_at(address).is_some() {
            self.add_edge(function, address, Link::Refers, ways);
        }
    }

    fn add_choice(&mut self, function: usize, target: u64, ways: Ways, fit: Cpus) {
        if chosen(ways, fit) != 0 {
            self.add_edge(function, target, Link::Chooses, Ways::of(chosen(ways, fit)));
        }
    }

    fn add_edge(&mut self, from: usize, target: u64, link: Link, ways: Ways) {
        if let Some(to) = self.nodes.at(target).filter(|&to| to != from) {
            self.summary.edges.push(Edge {
                from: from as u32,
                to: to as u32,
                link,
                sure: ways.sure(),
                open: ways.open,
            });
        }
    }

    fn add_need(
        &mut self,
        function: usize,
        feature: &'static str,
        address: u64,
        ways: Ways,
        fit: Cpus,
    ) {
        let program = self.layout.program;
        self.summary.needs.push(Need {
            node: function as u32,
            feature,
            address: address - program.region_of(&program.functions[function]).bias,
            sure: ways.sure(),
            open: ways.open,
            chosen: chosen(ways, fit),
        });
    }
}

/// The CPUs that get to a place by passing a check that the oldest fails.
fn chosen(ways: Ways, fit: Cpus) -> Cpus {
    if ways.possible & OLDEST == 0 {
        ways.sure() & fit
    } else {
        0
    }
}
