//! Gathers from the walks of a file's functions where answers are: in variables, fields, results
//! and arguments.

use std::collections::{BTreeMap, BTreeSet};

use super::calls::SMALL_BYTES;
use super::cells::{Cell, Cells, span};
use super::context::{Context, Exit, FEW_USERS, Knowledge, Stage};
use super::cpus::{ALL, Cpus, NEWEST, OLDEST, Ways};
use super::effects::{Call, Effects, Use};
use super::index::How;
use super::state::{POINTEES, RAX, STRUCTURE_BYTES};
use super::value::{Doubt, Slot, Value, mask};

/// By function. None for one that sees an answer, but could not be walked to the end.
pub(super) type Walked = BTreeMap<usize, Option<Effects>>;

pub(super) fn finished(walked: &Walked) -> impl Iterator<Item = (usize, &Effects)> + Clone {
    (walked.iter()).filter_map(|(&function, effects)| Some((function, effects.as_ref()?)))
}

pub(super) fn all_calls(walked: &Walked) -> impl Iterator<Item = &Call> {
    finished(walked).flat_map(|(_, effects)| &effects.calls)
}

pub(super) fn gather(context: &Context, walked: &Walked) -> Knowledge {
    let mut calls: BTreeMap<usize, Vec<&Call>> = BTreeMap::new();
    for call in all_calls(walked) {
        if let Some(callee) = context.layout.function_holding(call.target) {
            calls.entry(callee).or_default().push(call);
        }
    }
    let mut gatherer = Gatherer {
        context,
        walked,
        calls,
        known: Knowledge::default(),
    };
    gatherer.add_exits();
    gatherer.add_oracles();
    gatherer.add_variables();
    gatherer.add_arguments();
    gatherer.simplify_unreadable();
    let earlier = context.known.variables.all().iter();
    let answers = earlier.filter(|cell| cell.value.may_be_answer());
    gatherer.known.flags = &context.known.flags | &answers.map(|c| (c.address, c.bytes)).collect();
    if context.stage == Stage::Doubtful {
        gatherer.add_fields();
        gatherer.keep_doubts();
    }
    gatherer.known.exits.retain(|_, exit| exit.tells());
    gatherer.known.arguments.retain(|_, list| !list.is_empty());
    gatherer.known
}

struct Gatherer<'g> {
    context: &'g Context<'g>,
    walked: &'g Walked,
    /// By callee.
    calls: BTreeMap<usize, Vec<&'g Call>>,
    known: Knowledge,
}

impl<'g> Gatherer<'g> {
    /// Whether all the calls of a function from its own file are in `calls`.
    fn has_all_calls(&self, function: usize) -> bool {
        let start = self.context.layout.start_of(function);
        let mut users = self.context.index.users(span(start, 1));
        let only_calls = |(user, how): (usize, How)| match self.walked.get(&user) {
            Some(Some(effects)) if !effects.is_stale => {
                // A function that is called often has its address put in a register first.
                let is_kept = |&(how, at): &(Use, u64)| {
                    at == start && !matches!(how, Use::Called | Use::Left)
                };
                let mut passed = effects.calls.iter().flat_map(|call| &call.arguments);
                how == How::Call
                    || effects.uses.contains_key(&(Use::Called, start))
                        && !effects.uses.keys().any(is_kept)
                        && passed.all(|(_, value)| value.exact() != Some(start))
            }
            _ => false,
        };
        users.all(only_calls) && !self.context.is_in_table(function)
    }

    /// The walks whose stores count. If a function was walked inside each of its callers, those
    /// walks knew its arguments, so its own is left out.
    fn own(&self) -> Vec<(usize, &'g Effects)> {
        let is_covered = |function: usize| {
            let calls = self.calls.get(&function);
            calls.is_some_and(|calls| calls.iter().all(|call| call.is_entered))
                && self.has_all_calls(function)
                && self.context.cached_by(function).is_empty()
        };
        (finished(self.walked).filter(|&(function, _)| !is_covered(function))).collect()
    }

    fn add_exits(&mut self) {
        let context = self.context;
        // Keep the structures of earlier rounds. Once a callee is known to get one's address, its
        // stores look like those to any variable, and would not show the structure again.
        self.known.structures = context.known.structures.clone();
        for (function, effects) in finished(self.walked) {
            let Some((ways, results)) = &effects.exit else {
                continue;
            };
            let is_small = context.layout.size_of(function) <= SMALL_BYTES;
            let is_near_check = context.near_check.contains(&function);
            // In a large function far from any check, a branch that ends the program is more likely
            // an assertion than a refusal to run on this CPU.
            let may_refuse = effects.may_refuse && (is_small || is_near_check);
            let tells = |(number, value): &&(usize, Value)| match value {
                Value::Doubtful(Doubt::Faint) => {
                    *number == RAX && !context.index.outlines[function].has_branch
                }
                _ if *number == RAX => value.is_answer() || context.points_to_answer(value),
                _ => value.is_flags() && (is_near_check || *number >= 16 || value.is_readable()),
            };
            let is_read = |(number, _): &&(usize, Value)| {
                *number >= 16 || context.results_read(function) >> number & 1 != 0
            };
            let sure = if may_refuse { ways.sure } else { ways.possible };
            let exit = Exit {
                ways: Ways::of(ways.possible).unsure().or(Ways::of(sure)),
                results: Vec::from_iter(results.iter().filter(tells).filter(is_read).cloned()),
                fills: effects.fills.clone(),
            };
            for call in self.calls.get(&function).into_iter().flatten() {
                let passed = call.arguments.iter().filter_map(|(_, value)| value.exact());
                let is_filled =
                    |&at: &u64| !exit.fills.is_empty() && context.layout.is_variable(at);
                self.known.structures.extend(passed.filter(is_filled));
            }
            (self.known.exits).extend(exit.tells().then_some((function, exit)));
        }
    }

    fn add_oracles(&mut self) {
        let (layout, nodes) = (self.context.layout, self.context.nodes);
        let answers = |e: &Exit| !e.fills.is_empty() || e.result().is_some_and(Value::is_flags);
        let exits = self.known.exits.iter().filter(|(_, exit)| answers(exit));
        let starts = exits.map(|(&function, _)| layout.start_of(function));
        let starts = starts.filter(|at| !layout.resolvers.contains(at));
        let with_tables = |at| nodes.tables_with(at).map(|table| table.start).chain([at]);
        let oracles: BTreeSet<_> = starts.flat_map(with_tables).collect();
        let is_taken = |&at: &u64| self.context.index.is_used(at, How::Address);
        self.known.has_loose_oracle = oracles.iter().any(is_taken);
        self.known.oracles = oracles;
    }

    /// The variables that get an answer by a way that is not followed exactly, with their sizes.
    fn doubtful_variables(&self) -> Vec<(u64, u64)> {
        let (layout, index) = (self.context.layout, self.context.index);
        let mut found = Vec::new();

        for &oracle in &self.known.oracles {
            // A pointer to a check, or a lazy value that starts as the function which computes it.
            found.extend(layout.places_of(oracle).map(|place| (place, 8)));
            // As with Rust's `OnceLock`: a small function hands on a check, and a place for its
            // answer.
            for taker in index.users_of(oracle, How::Address) {
                let places = index.outlines[taker].named(How::Address).map(|at| (at, 8));
                found.extend(places.filter(|_| layout.size_of(taker) <= SMALL_BYTES));
            }
        }
        // A function that only a check leads to sets its variables on some CPUs alone.
        for (&callee, calls) in &self.calls {
            let steady = calls.iter().fold(0, |cpus, call| cpus | call.ways.steady);
            let is_entered = calls.iter().any(|call| call.is_entered);
            if steady != ALL && !is_entered && self.has_all_calls(callee) {
                let is_own = |&at: &u64| index.users_of(at, How::Store).all(|f| f == callee);
                let own = index.outlines[callee].named(How::Store).filter(is_own);
                found.extend(own.map(|at| (at, 1)));
            }
        }
        found.retain(|&(at, _)| layout.is_variable(at));
        found
    }

    fn add_variables(&mut self) {
        let mut stores: Vec<_> = self.own().iter().flat_map(|(_, e)| &e.variables).collect();
        stores.sort_by_key(|cell| (cell.address, cell.bytes));
        let mut variables = Vec::new();
        for same in stores.chunk_by(|a, b| a.extent() == b.extent()) {
            let value = self.variable(same);
            let is_answer = value.is_by_cpu() || value.is_answer();
            if is_answer || self.is_oracle(&value) || self.is_fixed_flag(same) {
                variables.push(Cell::new(same[0].address, same[0].bytes, value));
            }
        }
        // A store of one byte, as by `|=`, changes only that byte of an earlier, wider store.
        variables.sort_by_key(|cell| std::cmp::Reverse(cell.bytes));
        let mut cells = Cells::default();
        for mut cell in variables {
            if let Some(wide) = cells.load(cell.address, cell.bytes, || cell.value.clone()) {
                cell.value = cell.value.merge(ALL, &wide, ALL);
            }
            cells.store(cell);
        }
        for (address, bytes) in self.doubtful_variables() {
            if cells.touching(span(address, bytes as usize)).is_empty() {
                cells.store(Cell::new(address, bytes as usize, Value::LIKELY));
            }
        }
        self.known.variables = cells;
    }

    /// Whether these are all the stores to a flag: the same constant, from Go's initializers.
    fn is_fixed_flag(&self, stores: &[&Cell]) -> bool {
        let (first, context) = (stores[0], self.context);
        let is_seen = |(function, how): (usize, How)| match how {
            How::Store => {
                context.is_go_initializer(function) && self.walked.contains_key(&function)
            }
            _ => how == How::Load,
        };
        first.bytes == 1
            && first.value.exact().is_some()
            && stores.iter().all(|cell| cell.value == first.value)
            && context.index.users(first.extent()).all(is_seen)
            && !context.layout.is_pointed_to(first.address)
    }

    /// Whether code may overwrite a variable through a pointer, as it does an option.
    fn is_exposed(&self, address: u64, bytes: usize) -> bool {
        let (context, layout, index) = (self.context, self.context.layout, self.context.index);
        // Go's runtime, x/sys/cpu and crypto list their flags only to be able to turn features off.
        let is_listed = |function| {
            context.near_check.contains(&function)
                || (layout.name_at(layout.start_of(function))).starts_with("crypto/")
        };
        if layout.is_go && index.users_of(address, How::Store).any(is_listed) {
            return false;
        }
        // The last address before it that is used may be its structure's, or another variable's. So
        // that counts only if it gets to code which writes a field of this size at this distance.
        let mut before = (address.saturating_sub(STRUCTURE_BYTES)..address).rev();
        let is_used = |&at: &u64| index.is_used(at, How::Address) || layout.is_pointed_to(at);
        let is_written_from = |base: u64| {
            let field = ((address - base) as u32, bytes as u8);
            self.may_get_pointer(base, |f| index.outlines[f].written_fields.contains(&field))
        };
        context.nodes.tables_with(address).next().is_some()
            || self.handed_on(address).next().is_some()
            || bytes < 8 && !layout.is_go && before.find(is_used).is_some_and(is_written_from)
    }

    /// Each function that stores an address or passes it to a callee, and how.
    fn handed_on(&self, address: u64) -> impl Iterator<Item = (&Effects, Use)> {
        let users = self.context.index.users(span(address, 1));
        let walks = users.filter_map(|(user, _)| self.walked.get(&user)?.as_ref());
        let uses = walks.flat_map(|effects| effects.uses.keys().map(move |&key| (effects, key)));
        uses.filter(move |(_, (how, at))| {
            *at == address && matches!(how, Use::Called | Use::Kept(_))
        })
        .map(|(effects, (how, _))| (effects, how))
    }

    /// Whether one of the `wanted` functions may get a pointer to an address: from a variable that
    /// holds it, or in a call that was not walked as a part of its caller.
    fn may_get_pointer(&self, address: u64, wanted: impl Fn(usize) -> bool) -> bool {
        let (context, layout, index) = (self.context, self.context.layout, self.context.index);
        let is_loaded = |variable| index.users_of(variable, How::Load).any(&wanted);
        let is_callback =
            |f| context.is_in_table(f) || index.is_used(layout.start_of(f), How::Address);
        let is_given = |call: &&Call| call.arguments.iter().any(|a| a.1.exact() == Some(address));
        layout.places_of(address).any(is_loaded)
            || self.handed_on(address).any(|(effects, how)| {
                let mut calls = effects.calls.iter().filter(is_given).peekable();
                match how {
                    Use::Kept(Slot::Variable(at)) => is_loaded(at),
                    _ if calls.peek().is_none() => {
                        (0..index.outlines.len()).any(|f| wanted(f) && is_callback(f))
                    }
                    _ => (calls.filter(|call| !call.is_entered))
                        .any(|call| layout.function_starting(call.target).is_some_and(&wanted)),
                }
            })
    }

    fn is_oracle(&self, value: &Value) -> bool {
        value.is_exactly(|at| self.known.oracles.contains(&at))
    }

    /// On each CPU, a variable holds what any of these stores leaves in it, or else its initial
    /// value.
    fn variable(&mut self, stores: &[&Cell]) -> Value {
        let (layout, address, bytes) = (self.context.layout, stores[0].address, stores[0].bytes);
        let initial = layout.initial(address, bytes);
        // A store of zero turns the features off, or marks the check as not yet made.
        let resets = |cell: &Cell| cell.written == ALL && cell.value.exact() == Some(0);
        let (mut value, mut written): (Value, Cpus) = (initial.clone(), 0);
        let mut has_answer = false;
        for cell in stores.iter().filter(|cell| !resets(cell)) {
            let stored = match &cell.value {
                Value::Doubtful(Doubt::Faint) => &Value::UNKNOWN,
                known => known,
            };
            let is_chosen = cell.written != ALL || stored.is_by_cpu();
            let is_flag = stored.on(NEWEST).low(bytes).most() <= 1;
            let is_setting = is_flag || stored.is_exactly(|number| !layout.is_target(number));
            has_answer |= stored.is_flags() || is_chosen && is_setting || self.is_oracle(stored);
            value = value.merge(written, stored, cell.written);
            written |= cell.written;
        }
        let value = value.merge(written, &initial, !written).low(bytes);
        if value.is_by_cpu() && self.may_be_read_early(address, bytes, &value) {
            self.known.early.insert(address);
            return Value::LIKELY;
        }
        // Some other store, as for a setting, may have blotted out the answer.
        let is_lost = has_answer && !value.is_by_cpu() && value.exact().is_none();
        let is_exposed = has_answer && value.exact().is_none() && self.is_exposed(address, bytes);
        self.known.exposed.extend(is_exposed.then_some(address));
        match is_lost || is_exposed {
            true => Value::LIKELY,
            false => value,
        }
    }

    /// Whether a variable's initial value could pass for a feature, as in `int use_avx2 = 1`. If its
    /// setter or that one's caller reads it, the value may just mean "not yet set".
    fn may_be_read_early(&self, address: u64, bytes: usize, value: &Value) -> bool {
        let (layout, index) = (self.context.layout, self.context.index);
        let initial = layout.initial(address, bytes);
        let starts_as = |cpus| value.numbers(cpus).any(|(_, n)| Some(n) == initial.exact());
        let loads = |function: usize| index.outlines[function].has(address, How::Load);
        let is_tested = |setter| loads(setter) || self.context.callers(setter).any(loads);
        let is_mark = index.users_of(address, How::Store).any(is_tested);
        let is_set = match initial.exact() {
            Some(blank) if blank == 0 || blank == mask(bytes) => starts_as(NEWEST),
            _ if is_mark || layout.has_address(&initial) => starts_as(ALL),
            _ => true,
        };
        is_set && !starts_as(OLDEST) && (value.is_flags() || value.on(OLDEST).exact().is_some())
    }

    fn add_arguments(&mut self) {
        let (context, layout) = (self.context, self.context.layout);
        let mut all: BTreeMap<usize, Vec<_>> = BTreeMap::new();
        for (&callee, calls) in &self.calls {
            let passed = || calls.iter().flat_map(|call| &call.arguments);
            let is_common = context.callers(callee).nth(FEW_USERS).is_some();
            if !is_common && passed().any(|(_, value)| value.is_answer() && value.is_by_cpu()) {
                self.known.suppliers.extend(context.callers(callee));
            }
            let told = passed().filter(|(_, v)| v.may_be_answer() || context.points_to_answer(v));
            for register in BTreeSet::from_iter(told.map(|(number, _)| *number)) {
                if let Some(value) = self.argument(callee, register, is_common) {
                    all.entry(callee).or_default().push((register, value));
                }
            }
        }
        for (name, register) in &context.given.arguments {
            let mut exports = layout.linkage.exports.iter();
            let export = exports.find(|export| export.name.unversioned() == name.as_bytes());
            if let Some(callee) = export.and_then(|e| layout.function_starting(e.address)) {
                (all.entry(callee).or_default()).push((*register, Value::LIKELY));
            }
        }
        self.known.arguments = all;
    }

    /// What a function gets in one register, from all its callers. None if that does not matter.
    fn argument(&self, callee: usize, register: usize, is_common: bool) -> Option<Value> {
        let (mut all, mut cpus, mut has_flags) = (Value::UNKNOWN, 0, false);
        // A function that calls itself is first taken to hand on what it was given.
        let is_first = self.context.stage == Stage::Readable
            && !self.context.known.arguments.contains_key(&callee);
        for call in (self.calls[&callee].iter()).filter(|call| !is_first || call.caller != callee) {
            let passed = call.arguments.iter().find(|passed| passed.0 == register);
            let passed = passed.map_or(&Value::UNKNOWN, |(_, value)| value);
            all = all.merge(cpus, passed, call.ways.possible);
            cpus |= call.ways.possible;
            has_flags |= passed.is_flags();
        }
        let is_read = all.is_by_cpu() && all.is_answer() || self.context.points_to_answer(&all);
        let is_near_feature = self.context.is_near_feature(callee);
        let is_whole = self.has_all_calls(callee) && !self.context.exported.contains(&callee);
        match () {
            () if is_read && is_whole => Some(all),
            // An answer near a lent address may be no part of that structure, so it is followed
            // only where it could choose a variant.
            () if register >= POINTEES => is_near_feature.then_some(Value::LIKELY),
            () if has_flags && !is_common => Some(Value::LIKELY),
            () => is_near_feature.then_some(Value::FAINT),
        }
    }

    /// Drop the unreadable answers in `Stage::Readable`. Later, reduce each to a `Doubt`, so that a
    /// change in its unreadable bits does not cause another round of walks.
    fn simplify_unreadable(&mut self) {
        let (known, is_doubtful) = (&mut self.known, self.context.stage == Stage::Doubtful);
        let is_kept = |value: &Value| is_doubtful || !value.may_be_answer() || value.is_readable();
        known.variables.retain(|cell| is_kept(&cell.value));
        let results = known.exits.values_mut().map(|exit| &mut exit.results);
        for list in results.chain(known.arguments.values_mut()) {
            list.retain(|(_, value)| is_kept(value));
            for (_, value) in list {
                if value.is_by_cpu() && !value.is_readable() {
                    *value = Value::Doubtful(Doubt::of(value.is_flags()));
                }
            }
        }
    }

    /// A doubt from an earlier round stays, and a flag whose answer has gone missing gets one.
    /// Otherwise a function that sets what it reads could lose the answer, and seem to have no check.
    fn keep_doubts(&mut self) {
        let (old, new) = (&self.context.known, &mut self.known);
        for &(address, bytes) in &new.flags {
            let was_doubted = (old.variables.at(address)).is_some_and(|c| c.value == Value::LIKELY);
            let is_gone = bytes < 8 && new.variables.touching(span(address, bytes)).is_empty();
            if was_doubted || is_gone {
                (new.variables).store(Cell::new(address, bytes, Value::LIKELY));
            }
        }
        let keep = |old: &[(usize, Value)], new: &mut Vec<(usize, Value)>| {
            for (number, value) in old.iter().filter(|(_, value)| value.doubt().is_some()) {
                match new.iter_mut().find(|known| known.0 == *number) {
                    Some((_, known)) if known.doubt() < value.doubt() => *known = value.clone(),
                    Some(_) => {}
                    None => new.push((*number, value.clone())),
                }
            }
            new.sort_by_key(|known| known.0);
        };
        for (function, exit) in &old.exits {
            let blank = || Exit {
                ways: Ways::ALL,
                ..Exit::default()
            };
            let known = new.exits.entry(*function).or_insert_with(blank);
            keep(&exit.results, &mut known.results);
            known.fills.extend(&exit.fills);
        }
        for (function, arguments) in &old.arguments {
            keep(arguments, new.arguments.entry(*function).or_default());
        }
    }

    fn add_fields(&mut self) {
        let own = self.own();
        let stored = own.iter().flat_map(|(_, effects)| &effects.fields);
        let Context { given, index, .. } = self.context;
        for (&field, &doubt) in stored.chain(given.fields.iter().map(|f| (f, &Doubt::Faint))) {
            let known = self.known.fields.entry(field).or_insert(Doubt::Faint);
            if index.readers_of(field).nth(FEW_USERS).is_none() {
                *known = doubt.max(*known);
            }
        }
    }
}
