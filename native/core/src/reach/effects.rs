//! The notes that the walk of one function takes.

use std::collections::{BTreeMap, BTreeSet};

use iced_x86::Instruction;

use super::branch::Ways;
use super::cells::{Cell, VECTORS};
use super::conventions;
use super::cpus::ALL;
use super::index::{self, Field, How};
use super::layout::Layout;
use super::state::{RDI, State};
use super::value::Value;
use crate::decode::FeatureSet;
use crate::flow::Graph;

/// What becomes of an address, from the weakest sign that its code will run to the strongest.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Pointer {
    /// It is passed on, or is one of two to choose from.
    Held,
    Stored,
    Called,
}

#[derive(Default)]
pub(super) struct Effects {
    /// What its instructions refer to, and the CPUs that get to them.
    pub mentions: BTreeMap<(u64, How), Ways>,
    /// Where an address is used. The `lea` that makes it may well come before the check.
    pub pointers: BTreeMap<(u64, Pointer), Ways>,
    /// Each variable that it sets to a function, and that function.
    pub assigned: BTreeSet<(u64, u64)>,
    /// A feature or a width, the first instruction that needs it, and the CPUs that get there.
    pub needs: Vec<(&'static str, u64, Ways)>,
    seen: Vec<(Ways, (FeatureSet, [bool; 3]))>,
    /// What it leaves in variables.
    pub variables: Vec<Cell>,
    /// The fields in which it stores the answer of a check.
    pub fields: BTreeSet<Field>,
    /// A callee, a register, and what one call passes in it. Only calls that pass an answer.
    pub arguments: Vec<(usize, usize, Value)>,
    /// The callee of each call that was seen.
    pub callees: Vec<usize>,
    /// The CPUs on which it returns, and its result.
    pub exit: Option<(Ways, Value)>,
    /// It was walked before all that it depends on was known.
    pub is_stale: bool,
    pub leaves_midway: bool,
    /// It puts an answer where that cannot be followed, as on the heap or in a loop over an array.
    pub loses_answer: bool,
    /// It stores an address that it chose by a check.
    stores_choice: bool,
    pub has_check: bool,
}

fn add<K: Ord>(map: &mut BTreeMap<K, Ways>, key: K, ways: Ways) {
    let known = map.entry(key).or_default();
    *known = known.or(ways);
}

impl Effects {
    pub fn note(&mut self, layout: &Layout, graph: &Graph, instruction: &Instruction, ways: Ways) {
        index::mentions(layout, instruction, |address, how| {
            if how != How::Call || graph.index_at(address).is_none() {
                add(
                    &mut self.mentions,
                    index::resolve(layout, (address, how)),
                    ways,
                );
            }
        });
        // Past this many kinds of place in one function, the search for the same one is not linear.
        let mut recent = self.seen.iter().rev().take(16);
        let back = recent
            .position(|(known, _)| *known == ways)
            .unwrap_or_else(|| {
                self.seen.push((ways, Default::default()));
                0
            });
        let at = self.seen.len() - 1 - back;
        let needs = index::new_needs(instruction, &mut self.seen[at].1);
        (self.needs).extend(needs.map(|need| (need, instruction.ip(), ways)));
    }

    pub fn use_pointer(&mut self, layout: &Layout, value: &Value, ways: Ways, how: Pointer) {
        match *value {
            Value::Variable(address) if how == Pointer::Called => {
                add(&mut self.mentions, (address, How::Call), ways);
            }
            Value::Element(table) => add(&mut self.pointers, (table, how), ways),
            _ => {}
        }
        for (number, cpus) in value.numbers(ways.possible) {
            let target = layout.past_stub(number);
            if layout.is_target(target) {
                add(&mut self.pointers, (target, how), ways.and(Ways::of(cpus)));
            }
        }
    }

    /// A function with no result may leave in `rax` one of the addresses that it chose between.
    pub fn note_result(&mut self, layout: &Layout, value: &Value, ways: Ways) {
        if let Value::Element(table) = *value {
            add(&mut self.pointers, (table, Pointer::Stored), ways);
        }
        for (number, cpus) in value.numbers(ways.possible) {
            let target = layout.past_stub(number);
            let is_leftover =
                self.stores_choice && self.pointers.contains_key(&(target, Pointer::Held));
            if layout.is_target(target) && !is_leftover {
                add(
                    &mut self.pointers,
                    (target, Pointer::Stored),
                    ways.and(Ways::of(cpus)),
                );
            }
        }
    }

    pub fn note_store(
        &mut self,
        layout: &Layout,
        instruction: &Instruction,
        address: Option<u64>,
        value: &Value,
        ways: Ways,
    ) {
        self.use_pointer(layout, value, ways, Pointer::Stored);
        let numbers = value
            .numbers(ways.possible)
            .into_iter()
            .map(|(number, _)| number);
        let targets: Vec<_> = numbers
            .filter(|&number| layout.is_target(layout.past_stub(number)))
            .collect();
        self.stores_choice |= value.varying() != 0 && !targets.is_empty();
        match address {
            Some(address) => self
                .assigned
                .extend(targets.iter().map(|&to| (address, to))),
            None if value.tells_real_cpus_apart() && targets.is_empty() => {
                self.loses_answer = true;
                self.fields.extend(index::field_of(instruction));
            }
            // Doubt spreads only to fields that few other structures have.
            None if *value == Value::Doubtful => {
                (self.fields).extend(index::field_of(instruction).filter(|f| f.0 >= 256));
            }
            None => {}
        }
    }

    pub fn note_call(
        &mut self,
        layout: &Layout,
        name: &str,
        callee: Option<usize>,
        arguments: &[(usize, Value)],
        state: &State,
    ) {
        let how = if conventions::calls_back(name) {
            Pointer::Called
        } else {
            Pointer::Held
        };
        let is_function = |value: &Value| {
            let mut numbers = value.numbers(state.ways.possible).into_iter();
            numbers.any(|(number, _)| layout.function_starting(number).is_some())
        };
        for (register, value) in arguments {
            let how = if is_function(value) {
                how
            } else {
                Pointer::Held
            };
            self.use_pointer(layout, value, state.ways, how);
            if let Some(callee) =
                callee.filter(|_| value.varying() != 0 || *value == Value::Doubtful)
            {
                self.arguments.push((callee, *register, value.clone()));
            }
        }
        self.callees.extend(callee);
        if how == Pointer::Called && arguments.iter().any(|(_, value)| value.is_flags()) {
            // The answer may be what the callback is given.
            let numbers = arguments.iter().filter_map(|(_, value)| value.exact());
            for callback in numbers.filter_map(|number| layout.function_starting(number)) {
                self.arguments.push((callback, RDI, Value::Doubtful));
                self.callees.push(callback);
            }
        }
        if conventions::takes_method_table(name) {
            for cell in state.memory.starting_in(VECTORS..u64::MAX) {
                if is_function(&cell.value) {
                    self.use_pointer(layout, &cell.value, state.ways, how);
                }
            }
        }
    }

    /// Note the variables that have been set: all of them, or those that hold no CPU's answer.
    pub fn note_variables(&mut self, state: &State, all: bool) {
        let cells = state.memory.starting_in(0..VECTORS).iter();
        let cells = cells.filter(|cell| all || cell.written == ALL && !cell.value.may_tell_cpu());
        self.variables.extend(cells.cloned());
    }
}
