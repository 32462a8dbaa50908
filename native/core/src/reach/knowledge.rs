//! Follows the answers of CPU checks through a file: into variables, results and arguments.
//!
//! Only the functions that can see an answer are walked. Each round walks those for which the
//! last one changed something.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use rayon::prelude::*;

use super::branch::Ways;
use super::cells::{Cell, Cells};
use super::context::{Context, Knowledge, STRUCTURE_BYTES, holds_answer};
use super::cpus::{self, ALL, Cpus};
use super::effects::Effects;
use super::index::{Field, How, THREAD_LOCAL};
use super::value::{Value, mask};
use super::walk::walk;

const MOST_ROUNDS: usize = 24;
/// Walking is some 20 times slower than decoding. Past this much code, and this part of the file's,
/// what a function leads to is left unknown.
const WALKED_BYTES: u64 = 2 << 20;
const WALKED_PART: u64 = 64;
const WRAPPER_BYTES: u64 = 96;
/// A function that leads to no feature matters only if it hands an answer on, and those are small.
const RELAY_BYTES: u64 = 512;

/// By function. None for one that could not be walked to the end.
pub(super) type Walked = BTreeMap<usize, Option<Effects>>;

impl Context<'_> {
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
                if self.hands_answer_on(f) {
                    return true;
                }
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

    /// A small function that sets a flag from another. Were it left out, the flag would pass for data.
    fn hands_answer_on(&self, function: usize) -> bool {
        let mentions = || self.index.outlines[function].mentions.iter();
        self.size(function) <= RELAY_BYTES
            && mentions().any(|&(_, how)| how == How::Store)
            && mentions().any(|&(at, how)| how == How::Load && self.is_answer(at, 1))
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
            // Some other store, as for a setting, has blotted out a flag that a check sets.
            let is_flag = |cell: &&Cell| {
                (cell.value.lanes().is_some() || cell.written & cpus::OLDEST == 0)
                    && cpus::each(ALL).all(|cpu| cell.value.on(cpu).low(bytes).most() <= 1)
            };
            let value = if value.lanes().is_none() && same.iter().any(is_flag) {
                Value::Doubtful
            } else {
                value
            };
            if value.may_tell_cpu() && self.layout.is_variable(address) {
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
        // A getter is walked as part of each caller, and may give each another of the flags.
        let getters = affected
            .iter()
            .filter(|&f| new.exits.contains_key(f) && self.size(*f) <= WRAPPER_BYTES);
        let callers = getters.flat_map(|&f| self.index.users_of(functions[f].start, How::Call));
        let callers: Vec<_> = callers.filter(|&f| self.matters(f)).collect();
        affected.extend(callers);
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
}

fn give_up(walked: &mut Walked, function: usize) {
    if let Some(effects) = walked.entry(function).or_default() {
        effects.is_stale = true;
    }
}
