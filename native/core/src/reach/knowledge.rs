//! Follows the answers of CPU checks through a file: into variables, results and arguments.
//!
//! Only the functions that can see an answer are walked. Each round walks those for which the
//! last one changed something.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use rayon::prelude::*;

use super::branch::Ways;
use super::cells::{Cell, Cells, VECTORS};
use super::conventions;
use super::cpus::{ALL, Cpus};
use super::effects::Effects;
use super::index::{Field, How, Index, THREAD_LOCAL};
use super::layout::Layout;
use super::state::{RAX, RBX, RDI, RSP, State};
use super::value::{Value, mask};
use super::walk::walk;

const MOST_ROUNDS: usize = 24;
/// Walking is some 20 times slower than decoding. Past this much code, and this part of the file's,
/// what a function leads to is left unknown.
const WALKED_BYTES: u64 = 2 << 20;
const WALKED_PART: u64 = 64;
pub(super) const STACK_ARGUMENTS: u64 = 10;
const WRAPPER_BYTES: u64 = 96;
/// A function that leads to no feature matters only if it hands an answer on, and those are small.
const RELAY_BYTES: u64 = 512;
/// How far into a structure or an array an answer may lie, from the address that the code names.
const STRUCTURE_BYTES: u64 = 256;

#[derive(Default)]
struct Knowledge {
    /// The variables that hold an answer.
    variables: Cells,
    /// Where a lost answer may have gone: from each address, for `STRUCTURE_BYTES`.
    doubtful: BTreeSet<u64>,
    fields: BTreeSet<Field>,
    /// The small functions that make a check, and so may hand its answer back through a pointer.
    relays: BTreeSet<usize>,
    /// A function whose result is an answer may be called through a pointer.
    answers_by_pointer: bool,
    exits: HashMap<usize, (Ways, Value)>,
    arguments: HashMap<usize, Vec<(usize, Value)>>,
}

/// All that the walk of a function can ask about the rest of the file.
pub(super) struct Context<'c> {
    pub layout: &'c Layout<'c>,
    pub index: &'c Index,
    /// By function: see `Nodes::distances`.
    distances: &'c [u8],
    /// The functions that ask the CPU, and their callers.
    near_check: BTreeSet<usize>,
    /// `cpuid` is called through a pointer, so its answer may be in any variable.
    pub loses_answers: bool,
    pub is_go: bool,
    known: Knowledge,
}

/// By function. None for one that could not be walked to the end.
pub(super) type Walked = BTreeMap<usize, Option<Effects>>;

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

    fn size(&self, function: usize) -> u64 {
        let extent = &self.layout.program.functions[function];
        extent.end - extent.start
    }

    /// Walk these functions, those that ask the CPU, and all that their answers get to.
    pub fn follow(&mut self, mut pending: BTreeSet<usize>) -> Walked {
        let all = 0..self.index.outlines.len();
        let mut room = WALKED_BYTES + all.clone().map(|f| self.size(f)).sum::<u64>() / WALKED_PART;
        pending.extend(&self.near_check);
        if self.loses_answers {
            pending.extend(all.filter(|&f| self.matters(f)));
        }
        let mut walked = Walked::new();
        for _ in 0..MOST_ROUNDS {
            // A second try at one that was too large or too tangled would only cost as much again.
            pending.retain(|function| !matches!(walked.get(function), Some(None)));
            let mut chosen = Vec::from_iter(pending);
            chosen.sort_by_key(|&f| (!self.is_near_check(f), self.distances[f], self.size(f)));
            // Some is kept for the later rounds.
            let kept = room / 4;
            chosen.retain(|&f| {
                let fits = room - kept >= self.size(f);
                room -= if fits { self.size(f) } else { 0 };
                if !fits {
                    give_up(&mut walked, f);
                }
                fits
            });
            let results = chosen
                .par_iter()
                .with_max_len(1)
                .map(|&f| (f, walk(self, f)));
            walked.extend(results.collect::<Vec<_>>());
            let known = self.gather(&walked);
            pending = self.affected_by(&known);
            self.known = known;
            if pending.is_empty() {
                break;
            }
        }
        // An answer has got to these, but was not followed into them.
        for function in pending {
            give_up(&mut walked, function);
        }
        walked
    }

    fn gather(&self, walked: &Walked) -> Knowledge {
        let mut known = Knowledge::default();
        let all = || {
            walked
                .iter()
                .filter_map(|(&f, effects)| Some((f, effects.as_ref()?)))
        };
        known.variables = self.gather_variables(all().flat_map(|(_, e)| &e.variables).collect());
        let mut passed: BTreeMap<(usize, usize), (Value, usize)> = BTreeMap::new();
        let mut calls: HashMap<usize, usize> = HashMap::new();
        for (function, effects) in all() {
            let start = self.layout.program.functions[function].start;
            // What a wrapper of `cpuid` stores is followed from each of its calls instead.
            let is_wrapper = self.index.outlines[function].asks_cpu
                && self.size(function) <= WRAPPER_BYTES
                && self.index.users_of(start, How::Call).next().is_some();
            (known.fields).extend(effects.fields.iter().filter(|f| !is_wrapper || f.0 >= 16));
            if effects.loses_answer && self.is_near_check(function) {
                let places = effects.mentions.keys().filter(|&&(at, how)| {
                    matches!(how, How::Address | How::Store) && self.layout.is_variable(at)
                });
                known.doubtful.extend(places.map(|&(at, _)| at));
            }
            if effects.has_check && self.size(function) <= RELAY_BYTES {
                known.relays.insert(function);
            }
            if let Some((ways, value)) = &effects.exit {
                let ways = if effects.leaves_midway {
                    Ways::ALL
                } else {
                    *ways
                };
                let is_pointer = |at| holds_answer(&known.variables, at);
                let tells = value.varying() != 0 || value.exact().is_some_and(is_pointer);
                let is_getter =
                    *value == Value::Doubtful && !self.index.outlines[function].has_branch;
                let value = if tells || is_getter {
                    value.clone()
                } else {
                    Value::UNKNOWN
                };
                // Only a function that turns CPUs away for certain guards what follows its call.
                let ways = Ways::of(ways.possible);
                if tells || is_getter || ways != Ways::ALL {
                    known.exits.insert(function, (ways, value));
                }
            }
            for &callee in &effects.callees {
                *calls.entry(callee).or_default() += 1;
            }
            for (callee, register, value) in &effects.arguments {
                let (all, count) = passed
                    .entry((*callee, *register))
                    .or_insert((value.clone(), 0));
                (*all, *count) = (all.merge(ALL, value, ALL), *count + 1);
            }
        }
        if !known.fields.is_empty() {
            known.fields.insert(THREAD_LOCAL);
        }
        self.find_pointers_to_answers(&mut known);
        for ((callee, register), (value, count)) in passed {
            let start = self.layout.program.functions[callee].start;
            let mut users = self.index.users(start..start + 1);
            let is_always = calls[&callee] == count
                && users.all(|(user, how)| how == How::Call && walked.contains_key(&user));
            if is_always && value != Value::Doubtful && self.may_use_answer(callee)
                || self.matters(callee)
            {
                let value = if is_always { value } else { Value::Doubtful };
                known
                    .arguments
                    .entry(callee)
                    .or_default()
                    .push((register, value));
            }
        }
        known
    }

    /// On each CPU, a variable holds what any function leaves in it, or else its initial value.
    fn gather_variables(&self, mut stores: Vec<&Cell>) -> Cells {
        stores.sort_by_key(|cell| (cell.address, cell.bytes));
        let mut variables = Vec::new();
        for same in stores.chunk_by(|a, b| a.extent() == b.extent()) {
            let (address, bytes) = (same[0].address, same[0].bytes);
            let initial = self.layout.initial(address, bytes);
            let means_unset = |cell: &Cell| {
                let is_blank = matches!(cell.value.exact(), Some(n) if n == 0 || n == mask(bytes));
                cell.written == ALL && (is_blank || cell.value == initial)
            };
            let (mut value, mut written): (Value, Cpus) = (initial.clone(), 0);
            for cell in same.iter().filter(|cell| !means_unset(cell)) {
                let stored = if cell.value == Value::Doubtful {
                    &Value::UNKNOWN
                } else {
                    &cell.value
                };
                let merged = value.merge(written, stored, cell.written);
                value = (merged.with_ones_of(&value, written)).with_ones_of(stored, cell.written);
                written |= cell.written;
            }
            let value = value.merge(written, &initial, ALL & !written).low(bytes);
            if value.lanes().is_some() && self.layout.is_variable(address) {
                let value = value.marked(|lanes| lanes.stored = true);
                variables.push(Cell {
                    value,
                    written: ALL,
                    ..*same[0]
                });
            }
        }
        // A narrow store, as `|=` of one byte, is the later word on its part of a wide one.
        variables.sort_by_key(|cell| std::cmp::Reverse(cell.bytes));
        let mut cells = Cells::default();
        for mut cell in variables {
            if let Some(wide) = cells.load(cell.address, cell.bytes, || cell.value.clone()) {
                cell.value = cell.value.merge(ALL, &wide, ALL);
            }
            cells.store(cell);
        }
        cells
    }

    fn find_pointers_to_answers(&self, known: &mut Knowledge) {
        let layout = self.layout;
        let answering = known.exits.iter().filter(|(_, exit)| exit.1.is_flags());
        let starts = answering.map(|(&function, _)| layout.program.functions[function].start);
        let starts: BTreeSet<_> = starts.filter(|&at| !layout.is_resolver(at)).collect();
        let is_taken = |&at: &u64| self.index.users_of(at, How::Address).next().is_some();
        known.answers_by_pointer = starts.iter().any(is_taken);
        for &(place, target) in layout.pointers.iter().filter(|_| !starts.is_empty()) {
            if starts.contains(&target) && !layout.program.image.slots.contains_key(&place) {
                known.answers_by_pointer = true;
                // A lazy value, as Rust has it, takes the place of the function that computes it.
                known
                    .doubtful
                    .extend(layout.is_variable(place).then_some(place));
            }
        }
    }

    fn matters(&self, function: usize) -> bool {
        self.distances[function] != u8::MAX
    }

    /// An answer that is kept in a structure takes ways that are not all followed. So in such a
    /// file, any argument of a function that calls code past the baseline may be one.
    pub fn may_be_told(&self, function: usize) -> bool {
        !self.known.fields.is_empty() && self.may_dispatch(function)
    }

    fn may_dispatch(&self, function: usize) -> bool {
        let start = self.layout.program.functions[function].start;
        self.distances[function] == 1
            && self.index.outlines[function].has_branch
            && self.index.users_of(start, How::Call).next().is_some()
    }

    fn may_use_answer(&self, function: usize) -> bool {
        let mut mentions = self.index.outlines[function].mentions.iter();
        self.matters(function)
            || self.size(function) <= RELAY_BYTES
            || mentions.any(|&(_, how)| how == How::Store)
    }

    fn affected_by(&self, new: &Knowledge) -> BTreeSet<usize> {
        let (old, functions) = (&self.known, &self.layout.program.functions);
        let mut affected = BTreeSet::new();
        for &Cell { address, .. } in old.variables.all().iter().chain(new.variables.all()) {
            if old.variables.at(address) != new.variables.at(address) {
                let near = self
                    .index
                    .users(address.saturating_sub(15)..address.saturating_add(8));
                let before = self
                    .index
                    .users(address.saturating_sub(STRUCTURE_BYTES)..address);
                let users = near.chain(before.filter(|&(_, how)| how == How::Address));
                affected.extend(users.map(|(function, _)| function));
            }
        }
        for &address in new.doubtful.difference(&old.doubtful) {
            let users = self
                .index
                .users(address..address.saturating_add(STRUCTURE_BYTES));
            affected.extend(
                users
                    .map(|(function, _)| function)
                    .filter(|&f| self.may_use_answer(f)),
            );
        }
        for &relay in new.relays.difference(&old.relays) {
            let callers = self.index.users_of(functions[relay].start, How::Call);
            affected.extend(callers.filter(|&f| self.distances[f] == 1));
        }
        for function in old.exits.keys().chain(new.exits.keys()) {
            if old.exits.get(function) != new.exits.get(function) {
                let callers = self.index.users_of(functions[*function].start, How::Call);
                affected.extend(callers.filter(|&f| self.may_use_answer(f)));
            }
        }
        let callees = old.arguments.keys().chain(new.arguments.keys());
        affected.extend(callees.filter(|f| old.arguments.get(f) != new.arguments.get(f)));
        let fields: Vec<_> = new.fields.difference(&old.fields).collect();
        let has_features = self.distances.contains(&0);
        for (function, outline) in self.index.outlines.iter().enumerate() {
            let reads = |field: &&Field| {
                (self.matters(function) || has_features && u64::from(field.0) >= STRUCTURE_BYTES)
                    && outline.fields.binary_search(field).is_ok()
            };
            let is_told =
                old.fields.is_empty() && !fields.is_empty() && self.may_dispatch(function);
            let may_ask = new.answers_by_pointer
                && !old.answers_by_pointer
                && outline.has_indirect_call
                && self.distances[function] <= 2;
            affected.extend((is_told || may_ask || fields.iter().any(reads)).then_some(function));
        }
        affected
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

fn holds_answer(cells: &Cells, address: u64) -> bool {
    has_answer_within(cells, address, STRUCTURE_BYTES)
}

fn has_answer_within(cells: &Cells, address: u64, bytes: u64) -> bool {
    let inside = cells.starting_in(address..address.saturating_add(bytes));
    inside.iter().any(|cell| cell.value.varying() != 0)
}

fn give_up(walked: &mut Walked, function: usize) {
    if let Some(effects) = walked.entry(function).or_default() {
        effects.is_stale = true;
    }
}
