//! Finds the SIMD functions that a program can run in place of a given one.
//!
//! `choices` reads one function into a `body`, `checks` traces a value back to `cpuid`, and
//! `pointers` finds what can replace a function's address. No symbols are needed.

mod body;
mod checks;
mod choices;
mod pointers;

use std::cell::OnceCell;
use std::collections::BTreeSet;

use iced_x86::{Instruction, Mnemonic};

use crate::decode::{self, FeatureSet};
use crate::function::Function;
use crate::recover::Program;
use body::{Call, Source};
use checks::Checks;

/// How many calls below a variant its SIMD code may lie.
const MOST_DEPTH: usize = 2;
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

/// A SIMD function that can run in place of another.
pub struct Sibling {
    pub function: Function,
    /// If it holds both paths, these are of the wide one.
    pub bits: u32,
    pub features: Vec<&'static str>,
    pub evidence: Evidence,
}

/// Each candidate's index in the program, its evidence and its bits. Where one function holds both
/// paths, also the features of the wide one.
type Found = Vec<(usize, Evidence, u32, Option<FeatureSet>)>;

/// For each address, the siblings of the code that runs there.
pub(crate) fn siblings(program: &Program, addresses: &[u64]) -> Vec<Vec<Sibling>> {
    let checks = &Checks::new(program);
    let sibling = |(index, evidence, bits, path): (usize, _, _, Option<FeatureSet>)| {
        let function = Function::new(program, &program.functions[index]);
        Sibling {
            features: path.unwrap_or(function.tally.features).names().collect(),
            function,
            bits,
            evidence,
        }
    };
    let search = |&address: &u64| {
        let (own, mut found) = (checks.function_at(address), Found::new());
        own.inspect(|&function| checks.search(function, address, &mut found));
        found.retain(|&(f, _, bits, path)| bits > 0 && (Some(f) == own) == path.is_some());
        // Of several for one function, the one with the best evidence stays.
        found.sort_by_key(|&(function, evidence, ..)| (function, evidence));
        found.dedup_by_key(|(function, ..)| *function);
        found.into_iter().map(sibling).collect()
    };
    addresses.iter().map(search).collect()
}

impl Checks<'_> {
    fn search(&self, function: usize, address: u64, found: &mut Found) {
        let body = self.body(function);
        // A dispatcher or a wrapper that jumps to the function is on no stack.
        let is_jump = |call: &&Call| call.instruction.mnemonic() != Mnemonic::Call;
        let jumps = |user| self.calls_to(user, function).filter(is_jump);
        let mut jumpers: BTreeSet<_> = self.users(function).collect();
        jumpers.retain(|&user| jumps(user).next().is_some());
        let wrappers = jumpers.iter().filter(|&&f| self.body(f).calls.len() == 1);
        for &variant in wrappers.chain([&function]) {
            for (other, evidence) in self.alternatives(self.program.functions[variant].start) {
                self.add(other, evidence, MOST_DEPTH, found);
            }
        }
        // A variant that is wide itself was picked for what it is, whatever its hot part is.
        found.retain(|&(_, _, bits, _)| bits > body.bits);

        let Some(index) = body.graph.index_at(address) else {
            return;
        };
        let (block, hot) = (body.graph.block_of(index), body.graph.instructions[index]);
        let call = body.calls.iter().find(|c| c.instruction.ip() == hot.ip());
        // `rep movsb` is picked over vector code because it is faster.
        if !(body.graph.block(block).iter()).any(Instruction::is_string_instruction) {
            let is_hot = |callee| call.is_some_and(|call| call.targets.contains(callee));
            let same = body.calls.iter().filter(|c| c.targets.iter().any(is_hot));
            let hot: Vec<_> = same.map(|call| call.block).chain([block]).collect();
            self.across_branches(function, &hot, found);
        }
        // All of a function's jumps at once, since a cold part can have thousands.
        for user in jumpers {
            let hot = self.calls_to(user, function).map(|call| call.block);
            self.across_branches(user, &Vec::from_iter(hot), found);
        }
    }

    /// The function at an address, and those that only it and a few others call, so many deep.
    fn add(&self, address: u64, evidence: Evidence, depth: usize, found: &mut Found) {
        let Some(function) = self.function_at(address) else {
            return;
        };
        let body = self.body(function);
        found.push((function, evidence, body.bits, None));
        if body.bits <= 128 && depth > 0 {
            let callees = body.calls.iter().flat_map(|call| &call.targets);
            for &callee in callees.filter(|&&at| self.mentions.of(at).len() <= MOST_CALLERS) {
                self.add(callee, evidence, depth - 1, found);
            }
        }
    }

    /// Wide code on the other side of a branch from the blocks that are hot, or call what is.
    fn across_branches(&self, function: usize, hot: &[usize], found: &mut Found) {
        let body = self.body(function);
        let apart = vec![OnceCell::new(); body.graph.blocks.len()];
        for check in &body.branches {
            let hot_sides = hot.iter().fold(0, |all, &at| all | body.side(check, at));
            let (evidence, depth) = match &check.sources {
                _ if hot_sides == 0 => continue,
                sources if self.is_check(function, sources) => (Evidence::Branch, MOST_DEPTH),
                sources if sources.contains(&Source::Bits) => (Evidence::Flag, 0),
                _ => continue,
            };
            // The hot code runs if the check fails. If it can run otherwise too, as for a short
            // input, then not together with the other.
            let replaces = |other: usize| {
                let is_apart = || hot.iter().all(|&at| body.are_exclusive(at, other));
                match (body.side(check, other), hot_sides) {
                    (1 | 2, 3) => *apart[other].get_or_init(is_apart),
                    sides => matches!(sides, (1, 2) | (2, 1)),
                }
            };
            for call in body.calls.iter().filter(|call| replaces(call.block)) {
                (call.targets.iter()).for_each(|&at| self.add(at, evidence, depth, found));
            }
            let blocks = (0..body.graph.blocks.len()).filter(|_| evidence == Evidence::Branch);
            let paths = blocks.map(|other| (decode::widest(body.graph.block(other)).bits(), other));
            let path = paths.filter(|&(bits, at)| bits > 0 && replaces(at)).min();
            if let Some((bits, other)) = path {
                let mut features = FeatureSet::default();
                for instruction in body.graph.block(other) {
                    features.add(decode::features(instruction));
                }
                found.push((function, evidence, bits, Some(features)));
            }
        }
    }
}
