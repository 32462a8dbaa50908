//! Turns what each function refers to, and what its walk found, into a graph.
//!
//! Taking a function's address counts as calling it, unless a check may control the call.

use std::collections::BTreeSet;

use rustc_hash::FxHashMap;

use super::cells::{Cell, span};
use super::context::{Context, FEW_USERS};
use super::conventions::{MethodTables, is_go_module_data};
use super::cpus::{ALL, NEWEST, OLDEST, Ways};
use super::effects::{Call, Effects, Use};
use super::index::{How, Outline};
use super::knowledge::{Walked, finished};
use super::obstacle::Obstacle;
use super::state::STRUCTURE_BYTES;
use super::value::{Slot, Value};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) struct Passage {
    pub ways: Ways,
    pub obstacle: Obstacle,
}

impl Passage {
    pub const FREE: Passage = Passage::new(Ways::ALL);
    const CLOSED: Passage = Passage::new(Ways::of(0));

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
    pub passage: Passage,
}

#[derive(Debug, Default)]
pub(super) struct Edges {
    pub edges: Vec<Edge>,
    /// Sorted by node.
    pub needs: Vec<Need>,
    pub passages: Vec<Passage>,
}

pub(super) fn build(context: &Context, walked: &Walked) -> Edges {
    let all = finished(walked);
    let checked = all
        .clone()
        .flat_map(|(_, e)| e.checked_calls.iter().copied());
    let early = context.known.early.iter().map(|&at| Slot::Variable(at));
    let may_withdraw = all.clone().any(|(_, e)| may_withdraw(context, e));
    let search = all.clone().find(|(_, effects)| effects.selects);
    let uses = all.flat_map(|(_, effects)| &effects.uses);
    let picked = uses.filter(|((how, _), ways)| matches!(how, Use::Kept(_)) && ways.steady != ALL);
    let mut builder = Builder {
        context,
        node: 0,
        checked_slots: checked.chain(early).collect(),
        may_withdraw,
        picked: (picked.filter_map(|(&(_, at), _)| context.nodes.table_holding(at))).collect(),
        search: search.map(|(function, _)| Obstacle::Search(context.layout.start_of(function))),
        numbers: FxHashMap::default(),
        graph: Edges::default(),
    };
    let starters = starters(context);
    for (function, outline) in context.index.outlines.iter().enumerate() {
        builder.node = function;
        match walked.get(&function) {
            _ if starters.contains(&function) => builder.add_outline(outline, None, true),
            Some(Some(effects)) if !effects.is_stale => builder.add_walked(effects),
            given_up => builder.add_outline(outline, given_up.map(|_| Obstacle::Unwalked), false),
        }
        if let Some(next) = outline.runs_into {
            builder.add_edge(next, Passage::FREE.unless(Some(Obstacle::Midway)));
        }
    }
    builder.add_tables();
    builder.graph
}

/// Whether a function may undo a registration on the CPUs that fail a check, as in
/// `if (!has_avx2) hooks[1] = NULL`.
fn may_withdraw(context: &Context, effects: &Effects) -> bool {
    let (layout, index, nodes) = (context.layout, context.index, context.nodes);
    let steers_calls = |at: u64| {
        let array = (index.taken(at.saturating_sub(STRUCTURE_BYTES)..at + 1)).next_back();
        let mut users = array
            .into_iter()
            .chain([at])
            .flat_map(|at| index.users(span(at, 1)));
        // The branches on a known answer are checks, and are read as such.
        let is_read = |cell: &Cell| cell.value.is_answer();
        nodes.table_holding(at).is_some()
            || !context.known.variables.at(at).is_some_and(is_read)
                && users.any(|(f, how)| how != How::Store && index.outlines[f].has_indirect_call)
    };
    let edits_hooks = |callee: &Outline| {
        // It may also unlink an entry from a list, whose head it only reads.
        let writes_pointers = callee.written_fields.iter().any(|field| field.1 == 8);
        let is_list = |at| writes_pointers && index.users(span(at, 1)).nth(FEW_USERS).is_none();
        let mut variables = callee.mentions.iter().filter(|m| layout.is_variable(m.0));
        variables.any(|&(at, how)| {
            how != How::Call && (how != How::Load || is_list(at)) && steers_calls(at)
        })
    };
    // If the check's other side stores there too, or makes the same call, this is only a choice.
    let is_other_side = |ways: &Ways| ways.possible & NEWEST != 0 && ways.steady != ALL;
    let by_store = |&slot: &Slot| {
        let mut kept = (effects.uses).range((Use::Kept(slot), 0)..=(Use::Kept(slot), u64::MAX));
        let matters = !matches!(slot, Slot::Variable(at) if !steers_calls(at));
        matters && !kept.any(|(_, ways)| is_other_side(ways))
    };
    let newer = effects
        .calls
        .iter()
        .filter(|call| is_other_side(&call.ways));
    let newer = BTreeSet::from_iter(newer.map(|call| call.target));
    let mut older = (effects.calls.iter()).filter(|call| call.ways.possible & NEWEST == 0);
    let by_call = |call: &Call| {
        let callee = layout.function_starting(call.target);

        (call.arguments.iter()).any(|(_, value)| value.is_exactly(|at| layout.is_function(at)))
            || callee.is_some_and(|callee| edits_hooks(&index.outlines[callee]))
    };
    effects.fallback_stores.iter().any(by_store)
        || older.any(|call| !newer.contains(&call.target) && by_call(call))
}

/// The functions that only hand the program's own `main` to a runtime: `_start`, and Rust's `main`.
fn starters(context: &Context) -> Vec<usize> {
    let (layout, outlines) = (context.layout, &context.index.outlines);
    let first = (layout.linkage.program_entry).and_then(|entry| layout.function_holding(entry));
    let taken = first.iter().flat_map(|&f| outlines[f].named(How::Address));
    let mains = taken.filter_map(|address| layout.function_starting(address));
    let is_starter = |&function: &usize| {
        let outline = &outlines[function];
        let may_choose = outline.has_branch || outline.has_indirect_call || outline.asks_cpu;
        !may_choose && outline.named(How::Call).count() == 1
    };
    mains.chain(first).filter(is_starter).collect()
}

struct Builder<'b> {
    context: &'b Context<'b>,
    /// The function or table whose edges are being added.
    node: usize,
    /// Where the pointers are kept that are called after a check.
    checked_slots: BTreeSet<Slot>,
    /// A pointer that every CPU keeps may be gone by the time that it would be called.
    may_withdraw: bool,
    /// The tables that a check picks. Code that every CPU runs may list one without using it.
    picked: BTreeSet<usize>,
    search: Option<Obstacle>,
    numbers: FxHashMap<Passage, u32>,

    graph: Edges,
}

impl Builder<'_> {
    /// What may control the calls of a function whose address some CPUs keep in a slot.
    fn control(&self, target: u64, slot: Slot, ways: Ways) -> Option<Obstacle> {
        let layout = self.context.layout;
        if layout.function_holding(target).is_none() && layout.import_at(target).is_none() {
            return None;
        }
        let is_checked = match slot {
            Slot::Other => !self.checked_slots.is_empty(),
            _ => self.checked_slots.contains(&slot),
        };
        // A pointer that only newer CPUs keep was picked by a check, and is taken to stay.
        let is_withdrawn = self.may_withdraw && ways.possible & OLDEST != 0;
        (self.search).or((is_checked || is_withdrawn).then_some(Obstacle::CheckedCall))
    }

    fn add_tables(&mut self) {
        let (layout, nodes) = (self.context.layout, self.context.nodes);
        let methods = MethodTables::new(layout);
        // A module's user may choose among its methods, if one of them tells about the CPU.
        let tells_host = self.context.known.exits.iter().any(|(&function, exit)| {
            exit.result().is_some_and(Value::is_answer)
                && !self.context.is_near_feature(function)
                && (layout.places_of(layout.start_of(function))).any(|at| methods.holds_method(at))
        });
        for table in nodes.tables() {
            self.node = table;
            let extent = nodes.extent(table);
            if is_go_module_data(layout, extent.start) {
                continue;
            }
            // A table that holds a check, as in `{is_supported, run}`, is used as that check says.
            let oracles = &self.context.known.oracles;
            let has_check = oracles.contains(&extent.start);
            let pointers = layout.pointers_in(extent.clone());

            // At an unaligned address there is text, and in the GOT each word stands alone. Either
            // way, the later words belong to something else.
            let runs_on = extent.start % 8 != 0 || pointers.iter().any(|p| layout.is_slot(p.0));
            for &(place, target) in pointers {
                let offset = (place - extent.start) as u32;
                // Objects point 16 bytes into a C++ vtable.
                let fields = [offset, offset.wrapping_sub(16)].map(Slot::Field);
                let mut slots = fields.into_iter().chain([Slot::Variable(place)]);
                let obstacle = match () {
                    () if runs_on && offset > 0 => Some(Obstacle::Neighbor),
                    // Go's data has no relocations, and many numbers that look like addresses.
                    () if layout.is_go && nodes.table_holding(target).is_some() => {
                        Some(Obstacle::Neighbor)
                    }
                    () if oracles.contains(&target) => None,
                    () if methods.holds_method(place) => {
                        tells_host.then_some(Obstacle::CallersAreTold)
                    }
                    () if has_check => Some(Obstacle::CheckedCall),
                    () if self.may_withdraw && layout.is_variable(place) => {
                        Some(Obstacle::CheckedCall)
                    }
                    () => slots.find_map(|slot| self.control(target, slot, Ways::of(0))),
                };
                self.add_edge(target, Passage::FREE.unless(obstacle));
            }
        }
    }

    /// For a function that was not walked. A starter calls each function whose address it takes.
    fn add_outline(&mut self, outline: &Outline, obstacle: Option<Obstacle>, is_starter: bool) {
        let ways = Ways::ALL.past_flag(outline.has_branch || outline.has_indirect_call);
        let passage = Passage::new(ways).unless(obstacle);
        for &(address, how) in &outline.mentions {
            let is_main = is_starter && self.context.layout.is_function(address);
            self.add_mention(address, if is_main { How::Call } else { how }, passage);
        }
        for &(feature, address) in &outline.first_use {
            self.add_need(feature, address, passage);
        }
    }

    fn add_walked(&mut self, effects: &Effects) {
        let lost = effects.has_check.then_some(Obstacle::LostPointer);
        let used: BTreeSet<_> = effects.uses.keys().map(|&(_, target)| target).collect();
        for (&(address, how), &ways) in &effects.mentions {
            match how {
                // The uses of the address get their own edges. This one, which no CPU takes, only
                // records that something refers to it.
                How::Address if used.contains(&address) => self.add_edge(address, Passage::CLOSED),
                How::Call => self.add_mention(address, how, Passage::new(ways)),
                _ => self.add_mention(address, how, Passage::new(ways).unless(lost)),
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
                Use::Kept(slot) => self.control(address, slot, ways),
                Use::Left => self.control(address, Slot::Other, ways),
                Use::Lost => lost.or(self.control(address, Slot::Other, ways)),
            };
            // An index into a table chooses just as a branch does.
            let passage = Passage::new(ways.past_flag(how == Use::Lost)).unless(obstacle);
            let row = self.row(&chosen, address).filter(|_| how != Use::Lost);
            for target in row.unwrap_or(vec![address]) {
                self.add_edge(target, passage);
            }
        }
        for &(feature, address, ways) in &effects.needs {
            self.add_need(feature, address, Passage::new(ways));
        }
    }

    /// Where a check chooses among the rows of one table, the pointers in the row at an address.
    fn row(&self, chosen: &BTreeSet<u64>, address: u64) -> Option<Vec<u64>> {
        let (layout, nodes) = (self.context.layout, self.context.nodes);
        let table = nodes.extent(nodes.table_holding(*chosen.get(&address)?)?);
        let others = chosen.range(table).filter(|&&at| at != address);
        let length = others.map(|at| at.abs_diff(address)).min()?;
        let pointers = layout.pointers_in(span(address, length as usize));
        Some(pointers.iter().map(|&(_, target)| target).collect())
    }

    fn add_mention(&mut self, address: u64, how: How, passage: Passage) {
        let (context, layout, index) = (self.context, self.context.layout, self.context.index);
        let holder = layout.function_holding(address);
        let is_compared = || index.outlines[self.node].compared.contains(&address);
        let (target, obstacle) = match (how, holder) {
            (How::Store, _) | (How::Load, Some(_)) => return,
            (How::Address, Some(_)) if is_compared() => (address, Some(Obstacle::Compared)),
            (How::Address, _) => (address, self.control(address, Slot::Other, passage.ways)),
            // A jump into the middle of a function runs only a part of it, unless that is a cold
            // part, which has no other user.
            (_, Some(holder)) => {
                let mut users = (layout.start_of(holder) != address)
                    .then(|| index.users(context.nodes.extent(holder)));
                let is_shared = users.iter_mut().flatten().any(|u| u.0 != self.node);
                (address, is_shared.then_some(Obstacle::Midway))
            }
            _ if layout.import_at(address).is_some() => (address, None),
            _ => match layout.pointer_at(address) {
                None => return,
                Some(to) if self.may_withdraw || context.known.early.contains(&address) => {
                    (to, Some(Obstacle::CheckedCall))
                }
                Some(to) if how == How::Call => (to, None),
                Some(to) => (to, self.control(to, Slot::Variable(address), passage.ways)),
            },
        };
        self.add_edge(target, passage.unless(obstacle));
    }

    fn number(&mut self, passage: Passage) -> u32 {
        *self.numbers.entry(passage).or_insert_with(|| {
            self.graph.passages.push(passage);
            self.graph.passages.len() as u32 - 1
        })
    }

    fn add_edge(&mut self, target: u64, passage: Passage) {
        if let Some(to) = (self.context.nodes.at(target)).filter(|&to| to != self.node) {
            let is_offered = passage.ways.sure == ALL && self.picked.contains(&to);
            let passage = self.number(passage.unless(is_offered.then_some(Obstacle::CheckedCall)));
            let (from, to) = (self.node as u32, to as u32);
            self.graph.edges.push(Edge { from, to, passage });
        }
    }

    fn add_need(&mut self, feature: &'static str, address: u64, passage: Passage) {
        let program = self.context.layout.program;
        (self.graph.needs).push(Need {
            node: self.node as u32,
            feature,
            address: address - program.region_of(&program.functions[self.node]).bias,
            passage,
        });
    }
}
