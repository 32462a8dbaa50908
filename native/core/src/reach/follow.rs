//! Follows the answers of CPU checks through a file.
//!
//! Only the functions that can see an answer are walked. Each round walks those for which the last
//! one changed something.

use std::collections::BTreeSet;

use rayon::prelude::*;

use super::calls::SMALL_BYTES;
use super::cells::{Cell, span};
use super::context::{Context, Exit, FEW_USERS, Knowledge, Stage};
use super::conventions::MAPPERS;
use super::cpus::{OLDEST, Ways};
use super::index::{Field, How};
use super::interfaces::interface;
use super::knowledge::{Walked, all_calls, finished, gather};
use super::state::STRUCTURE_BYTES;
use super::usage::results_read;
use super::value::{Bits, Doubt, Value};
use super::walk::walk;

const MOST_ROUNDS: usize = 24;
/// A function that sets what it reads may never settle, so it is given up after this many walks.
const MOST_WALKS: u8 = 6;
/// Walking is some 20 times slower than decoding. Past this much code in large functions, and this
/// part of the file's, what a function leads to is left unknown.
const WALKED_BYTES: u64 = 2 << 20;
const WALKED_PART: u64 = 32;
/// A faint answer is followed only this many calls away from code that needs a feature.
const FARTHEST: u8 = 6;

pub(super) fn follow(context: &mut Context) -> Walked {
    let (layout, index) = (context.layout, context.index);
    let functions = || 0..index.outlines.len();
    let mut follower = Follower {
        room: WALKED_BYTES + functions().map(|f| layout.size_of(f)).sum::<u64>() / WALKED_PART,
        walked: Walked::new(),

        walks: vec![0; index.outlines.len()],
        context,
    };
    follower.settle(follower.seeds());
    // Now it is known which code still lacks a guard, and so where a doubtful answer would matter.
    follower.context.distances = follower.distances();
    follower.context.stage = Stage::Doubtful;
    let stale = finished(&follower.walked).filter(|(_, effects)| effects.is_stale);
    follower.settle(stale.map(|(function, _)| function).collect());
    follower.room = follower.room.max(WALKED_BYTES / 2);
    follower.settle(follower.faintly_told());
    follower.walked
}

/// Leave unknown what a function leads to. The answers that an earlier walk of it found still count.
fn give_up(walked: &mut Walked, function: usize) {
    if let Some(effects) = walked.entry(function).or_default() {
        effects.is_stale = true;
    }
}

struct Follower<'f, 'c> {
    context: &'f mut Context<'c>,
    walked: Walked,

    /// By function, how often it has been walked.
    walks: Vec<u8>,
    /// How many more bytes of code may be walked.
    room: u64,
}

impl Follower<'_, '_> {
    /// The functions that ask about the CPU, may map code, or may never run some of their own.
    fn seeds(&self) -> BTreeSet<usize> {
        let (context, layout, index) = (&*self.context, self.context.layout, self.context.index);
        let mut seeds = &context.near_check | &context.cpuinfo_readers;
        seeds.extend((layout.resolvers.iter()).filter_map(|&at| layout.function_starting(at)));
        seeds.extend((0..index.outlines.len()).filter(|&f| index.outlines[f].may_have_dead_code));
        for (import, &name) in layout.imports.iter().enumerate() {
            let tells = interface(name).is_some() || context.given.results.contains_key(name);
            if tells || MAPPERS.contains(&name) {
                let users = layout.extents_of(import).flat_map(|at| index.users(at));
                seeds.extend(users.map(|(function, _)| function));
            }
        }
        let own = MAPPERS.iter().filter(|_| layout.is_go);
        let own = own.filter_map(|name| layout.program.symbols.function_named(name));
        seeds.extend(own.flat_map(|symbol| index.users_of(symbol.address, How::Call)));
        seeds
    }

    fn settle(&mut self, mut pending: BTreeSet<usize>) {
        let layout = self.context.layout;
        self.walks.fill(0);
        for _ in 0..MOST_ROUNDS {
            let mut chosen = Vec::from_iter(pending);
            // A function that was too large or too tangled once would be so again.
            chosen.retain(|function| !matches!(self.walked.get(function), Some(None)));
            chosen.sort_by_key(|&f| (self.context.distance(f), layout.size_of(f)));
            // Some room is kept for the later rounds.
            let kept = self.room / 4;
            chosen.retain(|&function| {
                self.walks[function] += 1;
                let size = layout.size_of(function);
                let cost = if size <= SMALL_BYTES { 0 } else { size };
                let fits = self.room - kept >= cost && self.walks[function] <= MOST_WALKS;
                match fits {
                    true => self.room -= cost,
                    false => give_up(&mut self.walked, function),
                }
                fits
            });
            let context = &*self.context;

            let results = (chosen.par_iter().with_max_len(1)).map(|&f| (f, walk(context, f)));
            self.walked.extend(results.collect::<Vec<_>>());
            let known = gather(context, &self.walked);
            pending = self.affected_by(&known);
            self.context.known = known;
            if pending.is_empty() {
                return;
            }
        }
        // The rounds ran out before these were walked with their newest input.
        (pending.into_iter()).for_each(|function| give_up(&mut self.walked, function));
    }

    /// See `Context::distances`. Taking an address counts as a call.
    fn distances(&self) -> Vec<u8> {
        let (layout, index, nodes) = (self.context.layout, self.context.index, self.context.nodes);
        let effects = |function| self.walked.get(&function).and_then(Option::as_ref);
        let is_open = |ways: &Ways| ways.possible & OLDEST != 0;
        let is_exposed = |&function: &usize| match effects(function) {
            Some(effects) => effects.needs.iter().any(|need| is_open(&need.2)),
            None => !index.outlines[function].first_use.is_empty(),
        };
        let mut next: Vec<_> = (0..index.outlines.len()).filter(is_exposed).collect();
        let (mut distances, mut tables) = (vec![u8::MAX; index.outlines.len()], BTreeSet::new());
        for distance in 0..=FARTHEST {
            for function in std::mem::take(&mut next) {
                if distances[function] != u8::MAX {
                    continue;
                }
                distances[function] = distance;
                let start = layout.start_of(function);
                let ways = |(user, how)| effects(user)?.mentions.get(&(start, how));
                let users = (index.users(span(start, 1))).filter(|&u| ways(u).is_none_or(is_open));
                let new_tables = (nodes.tables_with(start)).filter(|at| tables.insert(at.start));
                let users = users.chain(new_tables.flat_map(|table| index.users(table)));
                next.extend(users.map(|(user, _)| user));
            }
        }
        distances
    }

    /// The functions that may see a faint answer, where that can decide whether a feature is used.
    fn faintly_told(&self) -> BTreeSet<usize> {
        let (context, index, known) = (&*self.context, self.context.index, &self.context.known);
        let faint = (known.fields.iter()).filter(|(_, doubt)| **doubt == Doubt::Faint);
        let mut told = BTreeSet::from_iter(faint.flat_map(|(&field, _)| index.readers_of(field)));
        let sizes = BTreeSet::from_iter(known.fields.keys().map(|field| field.1));
        let has_size = |field: &Field| field.1 < 8 && sizes.contains(&field.1);
        let is_import = |&(at, _): &(u64, How)| context.layout.import_at(at).is_some();
        for function in (0..index.outlines.len()).filter(|&f| context.may_choose(f)) {
            let outline = &index.outlines[function];
            let is_above = !context.near_check.is_empty() && context.distance(function) > 0;
            let may_be_told = outline.fields.iter().any(has_size)
                || is_above && outline.has_branch
                || known.has_loose_oracle && outline.has_indirect_call
                || context.given.has_unseen_library && outline.mentions.iter().any(is_import);
            told.extend(may_be_told.then_some(function));
        }
        told.retain(|&function| context.is_near_feature(function));
        told
    }

    /// The functions whose walks would go another way with this knowledge than with the old.
    fn affected_by(&self, new: &Knowledge) -> BTreeSet<usize> {
        let (context, index, old) = (&*self.context, self.context.index, &self.context.known);
        let mut affected = &new.suppliers - &old.suppliers;
        for cell in old.variables.all().iter().chain(new.variables.all()) {
            if old.variables.at(cell.address) != new.variables.at(cell.address) {
                affected.extend(self.readers_of(cell, new));
            }
        }
        for (&function, exit) in old.exits.iter().chain(&new.exits) {
            if old.exits.get(&function) != new.exits.get(&function) {
                affected.extend(self.receivers_of(function, exit, new));
            }
        }
        let callees = old.arguments.keys().chain(new.arguments.keys());
        affected.extend(callees.filter(|f| old.arguments.get(f) != new.arguments.get(f)));
        let oracles = new.oracles.difference(&old.oracles);
        for &address in oracles.chain(new.structures.difference(&old.structures)) {
            affected.extend(index.users_of(address, How::Address));
        }
        for (&field, &doubt) in &new.fields {
            if old.fields.get(&field) < Some(&doubt) {
                let matters = |&f: &usize| doubt == Doubt::Likely || context.is_near_feature(f);
                affected.extend(index.readers_of(field).filter(matters));
            }
        }
        // A callee that was walked as a part of its caller has changed the caller's walk too.
        let has_changed = |at| {
            let callee = context.layout.function_starting(at);
            callee.is_some_and(|f| affected.contains(&f) && !new.arguments.contains_key(&f))
        };
        let calls =
            all_calls(&self.walked).filter(|call| call.is_entered && has_changed(call.target));
        &calls.map(|call| call.caller).collect() | &affected
    }

    /// The functions that may read a variable, by itself or with what lies around it.
    fn readers_of(&self, cell: &Cell, new: &Knowledge) -> Vec<usize> {
        let (layout, index, address) = (self.context.layout, self.context.index, cell.address);
        // C may cover it with a vector load, or reach it from any address in its structure. Go
        // names each field itself, and takes only the address of the whole.
        let (before, most_bases) = if layout.is_go { (0, 1) } else { (15, !0) };
        let covering = index.users(address.saturating_sub(before)..address);
        let covering = covering.filter(|&(_, how)| how != How::Address);
        let named = covering.chain(index.users(cell.extent()));
        let mut readers: Vec<_> = named.map(|(user, _)| user).collect();
        // Where a check has picked a function, the walk that did so has the edges to it.
        let is_function =
            |(_, bits): (_, Bits)| bits.exact().is_some_and(|at| layout.is_function(at));
        let is_picked = cell.value.is_by_cpu() && cell.value.parts().all(is_function);
        if is_picked && !new.early.contains(&address) {
            let calls = |f: usize| index.outlines[f].has(address, How::Call);
            readers.retain(|&f| !calls(f) || self.walked.contains_key(&f));
        }
        let bases = index.taken(address.saturating_sub(STRUCTURE_BYTES)..address);
        for base in (bases.rev().take(most_bases)).filter(|_| cell.value.is_flags()) {
            let takers = index.users_of(base, How::Address);
            // An address that many Go functions take is a neighboring variable's, not this structure's.
            if !layout.is_go || takers.clone().nth(FEW_USERS).is_none() {
                readers.extend(takers);
            }
        }
        readers
    }

    /// The callers of a function that may make use of how it returns.
    fn receivers_of(&self, function: usize, exit: &Exit, new: &Knowledge) -> Vec<usize> {
        let context = &*self.context;
        let is_faint = exit.results.iter().any(|(_, value)| *value == Value::FAINT);
        // A function that is passed an answer may just return it. The callers that pass one have
        // been walked already.
        let matters = |caller: &usize| match new.arguments.contains_key(&function) {
            true => self.walked.contains_key(caller),
            false => !is_faint || context.is_near_feature(*caller),
        };
        let registers: u32 = exit.results.iter().map(|(number, _)| 1 << number).sum();
        let tells_more = exit.ways != Ways::ALL || !exit.fills.is_empty() || registers >> 16 != 0;
        let reads = |&caller: &usize| {
            tells_more || u32::from(results_read(context.layout, caller, function)) & registers != 0
        };
        Vec::from_iter(context.callers(function).filter(matters).filter(reads))
    }
}
