//! All that the walk of a function can ask about the rest of the file.

use std::collections::{BTreeSet, HashMap};

use super::branch::Ways;
use super::cells::{Cell, Cells, VECTORS};
use super::conventions;
use super::index::{Field, How, Index};
use super::layout::Layout;
use super::state::{RAX, RBX, RDI, RSP, State};
use super::value::Value;

pub(super) const STACK_ARGUMENTS: u64 = 10;
/// How far into a structure or an array an answer may lie, from the address that the code names.
pub(super) const STRUCTURE_BYTES: u64 = 256;

/// What the walks so far have found out.
#[derive(Default)]
pub(super) struct Knowledge {
    /// The variables that hold an answer.
    pub variables: Cells,
    /// Where a lost answer may have gone: from each address, for `STRUCTURE_BYTES`.
    pub doubtful: BTreeSet<u64>,
    pub fields: BTreeSet<Field>,
    /// The small functions that make a check, and so may hand its answer back through a pointer.
    pub relays: BTreeSet<usize>,
    /// A function whose result is an answer may be called through a pointer.
    pub answers_by_pointer: bool,
    pub exits: HashMap<usize, (Ways, Value)>,
    pub arguments: HashMap<usize, Vec<(usize, Value)>>,
}

pub(super) struct Context<'c> {
    pub layout: &'c Layout<'c>,
    pub index: &'c Index,
    /// By function: see `Nodes::distances`.
    pub distances: &'c [u8],
    /// The functions that ask the CPU, and their callers.
    pub near_check: BTreeSet<usize>,
    /// `cpuid` is called through a pointer, so its answer may be in any variable.
    pub loses_answers: bool,
    pub is_go: bool,
    pub known: Knowledge,
}

impl<'c> Context<'c> {
    pub fn new(layout: &'c Layout<'c>, index: &'c Index, distances: &'c [u8], is_go: bool) -> Self {
        let functions = &layout.program.functions;
        let mut near_check: BTreeSet<_> = (0..functions.len())
            .filter(|&f| index.outlines[f].asks_cpu)
            .collect();
        let asking = near_check.clone();
        let callers = |&f: &usize| index.users_of(functions[f].start, How::Call);
        near_check.extend(asking.iter().flat_map(callers));
        // Go's functions have wrappers for its other calling convention, which are their pointers.
        let is_bare = |&&f: &&usize| {
            let extent = &functions[f];
            let is_wrapper = is_go && extent.end - extent.start < 128;
            is_wrapper
                && layout
                    .name_at(extent.start)
                    .to_lowercase()
                    .contains("cpuid")
                || asking.contains(&f) && !index.outlines[f].has_branch
        };
        let bare: BTreeSet<_> = (near_check
            .iter()
            .filter(is_bare)
            .map(|&f| functions[f].start))
        .collect();
        let is_stored = |&(place, to): &(u64, u64)| {
            bare.contains(&to) && index.users_of(place, How::Address).next().is_some()
        };
        Context {
            layout,
            index,
            distances,
            near_check,
            loses_answers: !bare.is_empty() && layout.pointers.iter().any(is_stored),
            is_go,
            known: Knowledge::default(),
        }
    }

    pub fn matters(&self, function: usize) -> bool {
        self.distances[function] != u8::MAX
    }

    /// An answer that is kept in a structure takes ways that are not all followed. So in such a
    /// file, any argument of a function that calls code past the baseline may be one.
    pub fn may_be_told(&self, function: usize) -> bool {
        !self.known.fields.is_empty() && self.may_dispatch(function)
    }

    pub fn may_dispatch(&self, function: usize) -> bool {
        let start = self.layout.program.functions[function].start;
        self.distances[function] == 1
            && self.index.outlines[function].has_branch
            && self.index.users_of(start, How::Call).next().is_some()
    }

    pub fn load(&self, state: &State, address: u64, bytes: usize) -> Value {
        let layout = self.layout;
        let initial = || layout.initial(address, bytes);
        let known = || self.known.variables.load(address, bytes, initial);
        if address >= VECTORS {
            let stored = state.memory.load(address, bytes, || Value::UNKNOWN);
            return stored.unwrap_or(Value::UNKNOWN);
        }
        let stored = state
            .memory
            .load(address, bytes, || known().unwrap_or_else(initial));
        stored.or_else(known).unwrap_or_else(|| match () {
            () if layout.tells_cpu(address) => Value::unreadable(),
            () if !layout.is_variable(address) => initial(),
            () if self.loses_answers || self.is_doubtful(address, bytes) => Value::Doubtful,
            () => Value::Variable(address),
        })
    }

    /// An entry of a table, at an index that is not known.
    pub fn element(&self, table: u64) -> Value {
        let first = (self.known.variables).starting_in(table..table.saturating_add(16));
        match !first.is_empty() || self.layout.tells_cpu(table) {
            true => Value::unreadable(),
            false if self.is_doubtful(table, 8) => Value::Doubtful,
            false => Value::Element(table),
        }
    }

    fn is_doubtful(&self, address: u64, bytes: usize) -> bool {
        let near = address.saturating_sub(STRUCTURE_BYTES - 1)..=address;
        self.known.doubtful.range(near).next().is_some()
            && (bytes < 8 || self.layout.pointer_at(address).is_none())
    }

    /// What a call returns, where no walk tells. With no `target`, it goes through a pointer.
    pub fn result_of(
        &self,
        target: Option<u64>,
        name: &str,
        arguments: &[(usize, Value)],
        state: &State,
    ) -> Value {
        let is_import = |at| self.layout.import_at(at).is_some();
        let is_chosen_address = |(_, value): &(usize, Value)| {
            let numbers = value.numbers(state.ways.possible);
            numbers.len() > 1 && numbers.iter().all(|&(at, _)| self.layout.is_target(at))
        };
        match target {
            Some(at) if is_import(at) && conventions::points_to_answer(name) => Value::exactly(at),
            Some(at) if self.layout.tells_cpu(at) || name == "getauxval" => {
                match conventions::asks_for_features(name, state.registers[RDI].exact()) {
                    true => Value::unreadable(),
                    false => Value::UNKNOWN,
                }
            }
            // As when `strcmp` is given the name of the best instruction set.
            Some(at) if is_import(at) && arguments.iter().any(is_chosen_address) => Value::Doubtful,
            None if self.known.answers_by_pointer => Value::Doubtful,
            _ => Value::UNKNOWN,
        }
    }

    /// Whether a variable is a constant in all but its declaration.
    pub fn is_never_set(&self, address: u64) -> bool {
        let mut users = self.index.users(address..address.saturating_add(1));
        self.layout.initial(address, 4).exact() != Some(0) && users.all(|(_, how)| how == How::Load)
    }

    pub fn relays_check(&self, function: usize) -> bool {
        self.known.relays.contains(&function)
    }

    pub fn field(&self, field: Option<Field>) -> Value {
        match field.is_some_and(|field| self.loses_answers || self.known.fields.contains(&field)) {
            true => Value::Doubtful,
            false => Value::UNKNOWN,
        }
    }

    /// Whether an address is that of a structure with an answer in it.
    pub fn holds_answer(&self, state: &State, address: u64) -> bool {
        holds_answer(&self.known.variables, address) || holds_answer(&state.memory, address)
    }

    pub fn is_answer(&self, address: u64, bytes: u64) -> bool {
        has_answer_within(&self.known.variables, address, bytes)
    }

    pub fn exit(&self, function: usize) -> Option<&(Ways, Value)> {
        self.known.exits.get(&function)
    }

    pub fn arguments(&self, function: usize) -> &[(usize, Value)] {
        self.known.arguments.get(&function).map_or(&[], |all| all)
    }

    /// What a call may pass: the registers of the System V, Windows and Go conventions that were
    /// just written, and from 16 on the answers at the top of the stack.
    pub fn arguments_in(&self, state: &State, is_call: bool) -> Vec<(usize, Value)> {
        let go = [RAX, RBX].into_iter().filter(|_| self.is_go);
        let registers = [1, 2, 6, 7, 8, 9].into_iter().chain(go);
        let fresh = registers.filter(|number| state.fresh >> number & 1 != 0);
        let mut arguments: Vec<_> = fresh.map(|n| (n, state.registers[n].clone())).collect();
        if let Some(top) = state.registers[RSP].exact().filter(|&top| top >= VECTORS) {
            let top = top.saturating_add(if is_call { 0 } else { 8 });
            let cells = (state.memory).starting_in(top..top.saturating_add(8 * STACK_ARGUMENTS));
            let answers = (cells.iter()).filter(|c| c.address % 8 == 0 && c.value.may_tell_cpu());
            let number = |cell: &Cell| 16 + (cell.address - top) as usize / 8;
            arguments.extend(answers.map(|cell| (number(cell), cell.value.clone())));
        }
        arguments
    }

    pub fn is_near_check(&self, function: usize) -> bool {
        self.near_check.contains(&function)
    }
}

pub(super) fn holds_answer(cells: &Cells, address: u64) -> bool {
    has_answer_within(cells, address, STRUCTURE_BYTES)
}

fn has_answer_within(cells: &Cells, address: u64, bytes: u64) -> bool {
    let inside = cells.starting_in(address..address.saturating_add(bytes));
    inside.iter().any(|cell| cell.value.varying() != 0)
}
