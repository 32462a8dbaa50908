//! Turns what each function refers to, and what its walk found, into a graph.
//!
//! Taking a function's address counts as calling it, unless a check may control the call.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::cells::span;
use super::context::Context;
use super::conventions::{MethodTables, is_go_module_data};
use super::cpus::{ALL, Ways};
use super::effects::{Effects, Use};
use super::index::How;
use super::knowledge::Walked;
use super::state::RAX;
use super::value::Slot;

/// Why some CPUs may take an edge, but are not sure to.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Obstacle {
    Branch,
    /// The address is kept where some function calls through it after a check.
    CheckedCall,
    /// The file searches its objects for one that suits the CPU, in the function at this address.
    Search(u64),
    /// It is a module's method, and another method tells the module's user about the CPU.
    HostChooses,
    LostPointer,
    /// The address may only be compared with a pointer.
    Compared,
    /// The word may be no part of the table, or no pointer.
    Neighbor,
    Unwalked,
    /// It leads from plain code to code with a feature, where an answer may have gone unnoticed.
    UnseenChoice,
    Midway,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Passage {
    pub ways: Ways,
    pub obstacle: Obstacle,
}

impl Passage {
    pub const FREE: Passage = Passage::new(Ways::ALL);

    const fn new(ways: Ways) -> Self {
        Passage {
            ways,
            obstacle: Obstacle::Branch,
        }
    }

    fn unless(self, obstacle: Option<Obstacle>) -> Self {
        obstacle.map_or(self, |obstacle| Passage {
            ways: self.ways.unsure(),
            obstacle,
        })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Edge {
    pub from: u32,
    pub to: u32,
    /// An index in `Edges::passages`.
    pub passage: u32,
}

/// A feature or a width that a function needs, and the CPUs that get to it from the function's
/// start.
#[derive(Debug)]
pub(super) struct Need {
    pub node: u32,
    pub feature: &'static str,
    pub address: u64,
    pub passage: u32,
}

#[derive(Debug, Default)]
pub(super) struct Edges {
    pub edges: Vec<Edge>,
    /// Sorted by node.
    pub needs: Vec<Need>,
    pub passages: Vec<Passage>,
}

pub(super) fn build(context: &Context, walked: &Walked) -> Edges {
    let all = || {
        walked
            .iter()
            .filter_map(|(&function, effects)| Some((function, effects.as_ref()?)))
    };
    let checked = all().flat_map(|(_, effects)| effects.checked_calls.iter().copied());
    let search = all().find(|(_, effects)| effects.selects);
    let uses = all().flat_map(|(_, effects)| &effects.uses);
    let picked = uses.filter(|((how, _), ways)| matches!(how, Use::Kept(_)) && ways.steady != ALL);
    let mut builder = Builder {
        picked: picked
            .filter_map(|(&(_, address), _)| context.nodes.table_holding(address))
            .collect(),
        context,
        checked_slots: checked
            .chain(context.known.early.iter().map(|&at| Slot::Variable(at)))
            .collect(),
        search: search.map(|(function, _)| Obstacle::Search(context.layout.start_of(function))),
        numbers: FxHashMap::default(),
        last: 0,
        graph: Edges::default(),
    };
    let starters = starters(context);
    for (function, outline) in context.index.outlines.iter().enumerate() {
        match walked
            .get(&function)
            .filter(|_| !starters.contains(&function))
        {
            Some(Some(effects)) if !effects.is_stale => builder.add_walked(function, effects),
            other => {
                let mut passage = Passage::FREE.unless(other.map(|_| Obstacle::Unwalked));
                passage.ways.plain &= if outline.has_branch || outline.has_indirect_call {
                    0
                } else {
                    ALL
                };
                for &(address, how) in &outline.mentions {
                    let is_main = starters.contains(&function)
                        && context.layout.function_starting(address).is_some();
                    builder.add_mention(
                        function,
                        address,
                        if is_main { How::Call } else { how },
                        passage,
                    );
                }
                for &(feature, address) in &outline.first_use {
                    builder.add_need(function, feature, address, passage);
                }
            }
        }
        if let Some(next) = outline.runs_into {
            builder.add_edge(function, next, Passage::FREE.unless(Some(Obstacle::Midway)));
        }
    }
    builder.add_tables();
    builder.graph
}

/// The functions that only hand the program's own `main` to a runtime: `_start`, and Rust's `main`.
fn starters(context: &Context) -> Vec<usize> {
    let (layout, outlines) = (context.layout, &context.index.outlines);
    let first = (layout.linkage.program_entry).and_then(|entry| layout.function_holding(entry));
    let taken = first
        .iter()
        .flat_map(|&f| &outlines[f].mentions)
        .filter(|mention| mention.1 == How::Address);
    let mains = taken.filter_map(|&(address, _)| layout.function_starting(address));
    first
        .into_iter()
        .chain(mains)
        .filter(|&f| {
            !outlines[f].has_branch
                && !outlines[f].has_indirect_call
                && !outlines[f].asks_cpu
                && outlines[f]
                    .mentions
                    .iter()
                    .filter(|m| m.1 == How::Call)
                    .count()
                    == 1
        })
        .collect()
}

struct Builder<'b> {
    context: &'b Context<'b>,
    /// Where the pointers are kept that are called after a check.
    checked_slots: BTreeSet<Slot>,
    /// The objects that a check picks. Where every CPU takes one, that may only put it up for the choice.
    picked: BTreeSet<usize>,
    search: Option<Obstacle>,
    numbers: FxHashMap<Passage, u32>,
    last: u32,
    graph: Edges,
}

impl Builder<'_> {
    /// What may control the calls of a function whose address is kept in a slot.
    fn control(&self, target: u64, slot: Slot) -> Option<Obstacle> {
        let layout = self.context.layout;
        if layout.function_holding(target).is_none() && layout.import_at(target).is_none() {
            return None;
        }
        let is_checked = match slot {
            Slot::Other => !self.checked_slots.is_empty(),
            _ => self.checked_slots.contains(&slot),
        };
        self.search.or(is_checked.then_some(Obstacle::CheckedCall))
    }

    fn add_tables(&mut self) {
        let (layout, nodes) = (self.context.layout, self.context.nodes);
        let methods = MethodTables::new(layout);
        let tells_host = self.context.known.exits.iter().any(|(&function, exit)| {
            exit.results
                .iter()
                .any(|(register, value)| *register == RAX && value.is_answer())
                && self.context.distance(function) == u8::MAX
                && layout
                    .places_of(layout.start_of(function))
                    .any(|at| methods.holds_method(at))
        });
        for table in nodes.tables() {
            let extent = nodes.extent(table);
            if is_go_module_data(layout, extent.start) {
                continue;
            }
            // A table that holds a check, as in `{is_supported, run}`, is used as that check says.
            let oracles = &self.context.known.oracles;
            let has_check = oracles.contains(&extent.start);
            let pointers = layout.pointers_in(extent.clone());
            let is_slot = |(place, _): &(u64, u64)| layout.program.image.slots.contains_key(place);
            // At an unaligned address there is text, and in the GOT each word stands alone. Either
            // way, the later words belong to something else.
            let runs_on = extent.start % 8 != 0 || pointers.iter().any(is_slot);
            for &(place, target) in pointers {
                let offset = (place - extent.start) as u32;
                // Objects point 16 bytes into a C++ vtable.
                let slots = [
                    Slot::Variable(place),
                    Slot::Field(offset),
                    Slot::Field(offset.wrapping_sub(16)),
                ];
                let obstacle = match () {
                    () if runs_on && offset > 0 => Some(Obstacle::Neighbor),
                    // Go's data has no relocations, and many numbers that look like addresses.
                    () if layout.is_go && nodes.table_holding(target).is_some() => {
                        Some(Obstacle::Neighbor)
                    }
                    () if oracles.contains(&target) => None,
                    () if methods.holds_method(place) => {
                        tells_host.then_some(Obstacle::HostChooses)
                    }
                    () if has_check => Some(Obstacle::CheckedCall),
                    () => slots
                        .into_iter()
                        .find_map(|slot| self.control(target, slot)),
                };
                self.add_edge(table, target, Passage::FREE.unless(obstacle));
            }
        }
    }

    fn add_walked(&mut self, function: usize, effects: &Effects) {
        let lost = effects.has_check.then_some(Obstacle::LostPointer);
        let used: BTreeSet<_> = effects.uses.keys().map(|&(_, target)| target).collect();
        for (&(address, how), &ways) in &effects.mentions {
            match how {
                // The uses of the address get their own edges. This one, which no CPU takes, only
                // records that something refers to it.
                How::Address if used.contains(&address) => {
                    self.add_edge(function, address, Passage::new(Ways::of(0)))
                }
                How::Call => self.add_mention(function, address, how, Passage::new(ways)),
                _ => self.add_mention(function, address, how, Passage::new(ways).unless(lost)),
            }
        }
        let chosen = effects.uses.iter().filter(|((how, _), ways)| {
            *how == Use::Read && effects.has_check || *how != Use::Left && ways.steady != ALL
        });
        let chosen: BTreeSet<_> = chosen.map(|(&(_, target), _)| target).collect();
        for (&(how, address), &ways) in &effects.uses {
            let is_replaced =
                |at| ways.possible == ALL && self.context.known.variables.at(at).is_some();
            let obstacle = match how {
                Use::Read => continue,
                Use::Left if chosen.contains(&address) => continue,
                Use::Called => None,
                Use::Kept(Slot::Variable(at)) if is_replaced(at) => Some(Obstacle::CheckedCall),
                Use::Kept(slot) => self.control(address, slot),
                Use::Left => self.control(address, Slot::Other),
                Use::Lost => lost.or(self.control(address, Slot::Other)),
            };
            let mut passage = Passage::new(ways).unless(obstacle);
            // An index into a table chooses just as a branch does.
            passage.ways.plain &= if how == Use::Lost { 0 } else { ALL };
            match self.row(&chosen, address).filter(|_| how != Use::Lost) {
                Some(row) => row
                    .iter()
                    .for_each(|&(_, target)| self.add_edge(function, target, passage)),
                None => self.add_edge(function, address, passage),
            }
        }
        for &(feature, address, ways) in &effects.needs {
            self.add_need(function, feature, address, Passage::new(ways));
        }
    }

    /// Where a check chooses among the rows of one table, the pointers in the row at an address.
    fn row(&self, chosen: &BTreeSet<u64>, address: u64) -> Option<Vec<(u64, u64)>> {
        let (layout, nodes) = (self.context.layout, self.context.nodes);
        let table = nodes
            .table_holding(address)
            .filter(|_| chosen.contains(&address))?;
        let rows = chosen
            .range(nodes.extent(table))
            .filter(|&&at| at != address);
        let length = rows.map(|at| at.abs_diff(address)).min()?;
        Some(layout.pointers_in(span(address, length as usize)).to_vec())
    }

    fn add_mention(&mut self, function: usize, address: u64, how: How, passage: Passage) {
        let (layout, index) = (self.context.layout, self.context.index);
        let holder = layout.function_holding(address);
        match how {
            How::Store => {}
            How::Address
                if holder.is_some() && index.outlines[function].compared.contains(&address) =>
            {
                self.add_edge(function, address, passage.unless(Some(Obstacle::Compared)))
            }
            How::Address => self.add_edge(
                function,
                address,
                passage.unless(self.control(address, Slot::Other)),
            ),
            How::Load if holder.is_some() => {}
            _ if holder.is_some() || layout.import_at(address).is_some() => {
                // A jump into the middle of a function runs only a part of it, unless that is a
                // cold part.
                let extent = holder
                    .map(|f| self.context.nodes.extent(f))
                    .filter(|e| e.start != address);
                let is_shared =
                    extent.is_some_and(|e| index.users(e).any(|(user, _)| user != function));
                self.add_edge(
                    function,
                    address,
                    passage.unless(is_shared.then_some(Obstacle::Midway)),
                );
            }
            _ => {
                if let Some(target) = layout.pointer_at(address) {
                    let obstacle = match () {
                        () if self.context.known.early.contains(&address) => {
                            Some(Obstacle::CheckedCall)
                        }
                        () if how == How::Call => None,
                        () => self.control(target, Slot::Variable(address)),
                    };
                    self.add_edge(function, target, passage.unless(obstacle));
                }
            }
        }
    }

    fn number(&mut self, passage: Passage) -> u32 {
        // Nearly all edges of a function have the same one, which saves hashing it.
        if self.graph.passages.get(self.last as usize) == Some(&passage) {
            return self.last;
        }
        self.last = *self.numbers.entry(passage).or_insert_with(|| {
            self.graph.passages.push(passage);
            self.graph.passages.len() as u32 - 1
        });
        self.last
    }

    fn add_edge(&mut self, from: usize, target: u64, passage: Passage) {
        if let Some(to) = self.context.nodes.at(target).filter(|&to| to != from) {
            let is_offered = passage.ways.sure == ALL && self.picked.contains(&to);
            let passage = self.number(passage.unless(is_offered.then_some(Obstacle::CheckedCall)));
            (self.graph.edges).push(Edge {
                from: from as u32,
                to: to as u32,
                passage,
            });
        }
    }

    fn add_need(&mut self, function: usize, feature: &'static str, address: u64, passage: Passage) {
        let program = self.context.layout.program;
        let address = address - program.region_of(&program.functions[function]).bias;
        let passage = self.number(passage);
        (self.graph.needs).push(Need {
            node: function as u32,
            feature,
            address,
            passage,
        });
    }
}
