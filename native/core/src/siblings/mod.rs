//! Finds the SIMD functions that a program can run in place of a given one.
//!
//! `mentions` indexes the file, `choices` reads one function, and `checks` traces a value back to
//! `cpuid`. No symbols are needed.

mod checks;
mod choices;
mod mentions;

use iced_x86::{Instruction, Mnemonic};

use crate::decode::{self, FeatureSet, Width, xmm};
use crate::recover::Program;
use checks::{BOTH, Body, Checks, MOST_USERS};
use choices::{Base, Branch, Pointer, Store};
use mentions::How;

/// How far into a table of functions a pointer may lie. OpenBLAS's have about 1,000 entries.
const LARGEST_TABLE: u64 = 16 << 10;
/// A function with more callers, such as Go's `memmove`, is no part of one variant.
const MOST_CALLERS: usize = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Evidence {
    /// A CPU check picks one of the two addresses, as an IFUNC's resolver does.
    Pointer,
    /// They lie on the two sides of a branch on a CPU check.
    Branch,
    /// They can fill the same entry of a table of functions.
    Table,
    /// They lie on the two sides of a test of a flag, whose origin was not found.
    Flag,
}

#[derive(Clone, Debug)]
pub(crate) struct Found {
    pub function: usize,
    pub evidence: Evidence,
    pub bits: u32,
    /// Where one function holds both paths: the features of the wide one.
    pub path_features: Option<FeatureSet>,
}

/// For each address, the siblings of the code that runs there.
pub(crate) fn siblings(program: &Program, addresses: &[u64]) -> Vec<Vec<Found>> {
    let checks = Checks::new(program);
    let search = |&address: &u64| {
        let mut search = Search {
            checks: &checks,
            found: Vec::new(),
        };
        if let Some(function) = checks.function_at(address) {
            search.around(function, address);
        }
        let mut found = search.found;
        let is_itself = |found: &Found| Some(found.function) == checks.function_at(address);
        found.retain(|found| found.bits > 0 && is_itself(found) == found.path_features.is_some());
        found.sort_by_key(|found| (found.function, found.evidence));
        found.dedup_by_key(|found| found.function);
        found
    };
    addresses.iter().map(search).collect()
}

struct Search<'c, 'p> {
    checks: &'c Checks<'p>,
    found: Vec<Found>,
}

impl Search<'_, '_> {
    fn around(&mut self, function: usize, address: u64) {
        let (checks, body) = (self.checks, self.checks.body(function));
        let start = checks.program.functions[function].start;
        for (other, evidence) in self.alternatives(start) {
            self.add(other, evidence, 2);
        }
        for place in checks.mentions.places_of(start).take(MOST_USERS) {
            self.in_data(place, start);
        }
        // A variant that is wide itself was picked for what it is, whatever its hot part is.
        let own = self.bits(function);
        self.found.retain(|found| found.bits > own);

        if let Some(block) = body
            .graph
            .index_at(address)
            .map(|at| body.graph.block_of(at))
        {
            let mut calls = body.choices.calls.iter();
            let call =
                calls.find(|c| (c.instruction.ip()..c.instruction.next_ip()).contains(&address));
            // `rep movsb` is picked over vector code because it is faster.
            if !body
                .graph
                .block(block)
                .iter()
                .any(|i| i.is_string_instruction())
            {
                self.across_branches(function, block, call.map_or(&[], |call| &call.targets));
            }
        }
        // A dispatcher that jumps to the function is on no stack.
        for user in checks.users(function) {
            for jump in &checks.body(user).choices.calls {
                let enters = |&at: &u64| checks.function_at(at) == Some(function);
                if jump.instruction.mnemonic() != Mnemonic::Call && jump.targets.iter().any(enters)
                {
                    self.across_branches(user, jump.block, &jump.targets);
                }
            }
        }
    }

    /// Much scalar code has a packed block or two, so 128 is for a function that is mostly packed.
    fn bits(&self, function: usize) -> u32 {
        let graph = &self.checks.body(function).graph;
        let blocks = (0..graph.blocks.len()).map(|block| graph.block(block));
        let packed: usize = blocks
            .filter(|block| xmm::is_packed(block))
            .map(<[_]>::len)
            .sum();
        wide_bits(&graph.instructions).max(128 * u32::from(2 * packed > graph.instructions.len()))
    }

    /// The function at an address, and those that only it and a few others call, so many deep.
    fn add(&mut self, address: u64, evidence: Evidence, depth: usize) {
        let checks = self.checks;
        let Some(function) = checks.function_at(address) else {
            return;
        };
        let (bits, path_features) = (self.bits(function), None);
        self.found.push(Found {
            function,
            evidence,
            bits,
            path_features,
        });
        if bits <= 128 && depth > 0 {
            for call in &checks.body(function).choices.calls {
                let is_private = |&&at: &&u64| checks.mentions.of(at).count() <= MOST_CALLERS;
                for &target in call.targets.iter().filter(is_private) {
                    self.add(target, evidence, depth - 1);
                }
            }
        }
    }

    /// The siblings of a function whose address, `target`, is stored at `place` in the file's data.
    fn in_data(&mut self, place: u64, target: u64) {
        let mentions = &self.checks.mentions;
        let mut others = self.replacements(mentions.of(place), (Base::Image, place));
        let before = mentions.within(place.saturating_sub(LARGEST_TABLE)..place + 1);
        if let Some(table) = before.iter().rfind(|mention| mention.how == How::Taken) {
            // Code picks this table or another of the same layout, or an entry by its index.
            for (other, _) in self.alternatives(table.address) {
                let entry = mentions.pointers_from(other.wrapping_add(place - table.address), 1);
                others.extend(entry.map(|address| (address, Evidence::Table)));
            }
            for user in mentions.of(table.address).take(MOST_USERS) {
                others.extend(self.picked_in(user, target));
            }
        }
        for (other, evidence) in others {
            self.add(other, evidence, 2);
        }
    }

    /// The addresses that code can store, return or call in place of this one.
    fn alternatives(&self, address: u64) -> Vec<(u64, Evidence)> {
        let users = self.checks.mentions.of(address).take(MOST_USERS);
        users
            .flat_map(|user| self.picked_in(user, address))
            .collect()
    }

    fn picked_in(&self, function: usize, address: u64) -> Vec<(u64, Evidence)> {
        let (checks, body) = (self.checks, self.checks.body(function));
        let mut found = Vec::new();
        for store in &body.choices.stores {
            let Some(own) = store
                .value
                .held
                .iter()
                .find(|held| held.pointer.1 == address)
            else {
                continue;
            };
            let later = body.reached(store.block, None);
            for other in body
                .choices
                .stores
                .iter()
                .filter(|other| other.slot == store.slot)
            {
                for held in other
                    .value
                    .held
                    .iter()
                    .filter(|held| held.pointer.1 != address)
                {
                    let parts = |branch: &Branch| {
                        let sides = body.sides(branch);
                        [(own.block, held.block), (store.block, other.block)]
                            .iter()
                            .any(|&(a, b)| {
                                let is_on_the_way =
                                    sides[a] != 0 || later[branch.block] || sides[store.block] != 0;
                                matches!(sides[b], 1 | 2) && sides[a] != sides[b] && is_on_the_way
                                    || matches!(sides[a], 1 | 2)
                                        && sides[b] == 0
                                        && sides[other.block] == BOTH
                            })
                    };
                    let evidence = self.evidence(function, other, parts);
                    found.extend(evidence.map(|evidence| (held.pointer.1, evidence)));
                }
            }
            // Portable code fills a table, and then has a function for x86 replace some entries.
            let (base, offset) = store.slot;
            for call in body.choices.calls.iter().filter(|call| later[call.block]) {
                for (register, (_, start)) in
                    call.arguments().filter(|(_, passed)| passed.0 == base)
                {
                    let callees = call.targets.iter().filter_map(|&at| checks.function_at(at));
                    let slot = (Base::Entry(register), offset.wrapping_sub(start));
                    found.extend(self.replacements(callees, slot));
                }
            }
            if base == Base::Image {
                let others = checks
                    .mentions
                    .of(offset)
                    .filter(|&other| other != function);
                found.extend(self.replacements(others, store.slot));
            }
        }
        found
    }

    /// The addresses that these functions store in a slot, if a check allows it.
    fn replacements(
        &self,
        functions: impl Iterator<Item = usize>,
        slot: Pointer,
    ) -> Vec<(u64, Evidence)> {
        let mut found = Vec::new();
        for function in functions.take(MOST_USERS) {
            let body = self.checks.body(function);
            for store in body
                .choices
                .stores
                .iter()
                .filter(|store| store.slot == slot)
            {
                for held in &store.value.held {
                    let guards = |branch: &Branch| {
                        is_guarded(&body, branch, store.block)
                            || is_guarded(&body, branch, held.block)
                    };
                    let evidence = self.evidence(function, store, guards);
                    found.extend(evidence.map(|evidence| (held.pointer.1, evidence)));
                }
            }
        }
        found
    }

    /// Whether the CPU decides what is stored: by a `cmov` or an index, or by one of some branches.
    fn evidence(
        &self,
        function: usize,
        store: &Store,
        decides: impl Fn(&Branch) -> bool,
    ) -> Option<Evidence> {
        if store.slot.0 == Base::Result && self.checks.is_resolver(function) {
            return Some(Evidence::Pointer);
        }
        let body = self.checks.body(function);
        let branches: Vec<_> = body
            .choices
            .branches
            .iter()
            .filter(|branch| decides(branch))
            .collect();
        let is_check = |sources| self.checks.is_check(function, sources);
        let is_chosen = store.value.held.len() > 1 && is_check(&store.value.sources);
        // Which of a structure's entries are filled also depends on more, such as a video's depth.
        let is_field = matches!(store.slot.0, Base::Entry(_));
        if is_chosen || branches.iter().any(|branch| is_check(&branch.sources)) {
            return Some(if is_field {
                Evidence::Table
            } else {
                Evidence::Pointer
            });
        }
        let is_flagged = branches.iter().any(|branch| branch.tests_bits);
        is_flagged.then_some(if is_field {
            Evidence::Table
        } else {
            Evidence::Flag
        })
    }

    /// Wide code on the other side of a branch from a block, which is hot or calls `callees`.
    fn across_branches(&mut self, function: usize, block: usize, callees: &[u64]) {
        let body = self.checks.body(function);
        let calls = &body.choices.calls;
        let calls_the_same = calls
            .iter()
            .filter(|call| call.targets.iter().any(|at| callees.contains(at)));
        let hot: Vec<_> = calls_the_same
            .map(|call| call.block)
            .chain([block])
            .collect();
        for branch in &body.choices.branches {
            let sides = body.sides(branch);
            if sides[block] == 0 {
                continue;
            }
            let evidence = match self.checks.is_check(function, &branch.sources) {
                true => Evidence::Branch,
                false if branch.tests_bits => Evidence::Flag,
                false => continue,
            };
            // Code that also runs after the wide code does not stand in for it.
            let replaces = |other: usize| {
                is_guarded(&body, branch, other) && sides[block] & !sides[other] != 0 && {
                    let after = body.reached(other, Some(branch.block));
                    !hot.iter().any(|&block| after[block])
                }
            };
            for call in calls
                .iter()
                .filter(|call| !call.targets.is_empty() && replaces(call.block))
            {
                for &target in &call.targets {
                    self.add(
                        target,
                        evidence,
                        if evidence == Evidence::Branch { 2 } else { 0 },
                    );
                }
            }
            let paths = (0..sides.len()).filter(|_| evidence == Evidence::Branch);
            let paths = paths.map(|other| (wide_bits(body.graph.block(other)), other));
            if let Some((bits, other)) = paths
                .filter(|&(bits, other)| bits > 0 && replaces(other))
                .min()
            {
                let mut features = FeatureSet::default();
                body.graph
                    .block(other)
                    .iter()
                    .for_each(|i| _ = features.add(decode::features(i)));
                let path_features = Some(features);
                self.found.push(Found {
                    function,
                    evidence,
                    bits,
                    path_features,
                });
            }
        }
    }
}

fn wide_bits(instructions: &[Instruction]) -> u32 {
    match instructions
        .iter()
        .map(decode::width)
        .max()
        .unwrap_or_default()
    {
        Width::Scalar => 0,
        Width::Ymm => 256,
        Width::Zmm => 512,
    }
}

fn is_guarded(body: &Body, branch: &Branch, block: usize) -> bool {
    matches!(body.sides(branch)[block], 1 | 2)
}
