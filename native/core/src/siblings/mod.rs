//! Finds the SIMD functions that a program can run in place of a given one.
//!
//! `mentions` indexes the file, `choices` and `body` read one function, `checks` traces a value back to
//! `cpuid`, and `pointers` finds what can replace a function's address. No symbols are needed.

mod body;
mod checks;
mod choices;
mod mentions;
mod pointers;

use iced_x86::{Instruction, Mnemonic};

use crate::decode::{self, FeatureSet, xmm};
use crate::recover::Program;
use body::wide_bits;
use checks::Checks;
use choices::{Call, Choices, Source};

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
        // A dispatcher or a wrapper that jumps to the function is on no stack.
        let mut jumps = Vec::new();
        for user in checks.users(function) {
            let calls = &checks.body(user).choices.calls;
            let is_jump = |call: &&Call| call.instruction.mnemonic() != Mnemonic::Call;
            let own = calls
                .iter()
                .filter(is_jump)
                .filter(|call| checks.enters(call, function));
            jumps.extend(own.map(|jump| (user, jump.block, jump.targets.clone())));
        }
        let wrappers = jumps
            .iter()
            .map(|jump| jump.0)
            .filter(|&f| checks.body(f).choices.calls.len() == 1);
        for variant in wrappers.chain([function]) {
            for (other, evidence) in checks.alternatives(checks.program.functions[variant].start) {
                self.add(other, evidence, MOST_DEPTH);
            }
        }
        // A variant that is wide itself was picked for what it is, whatever its hot part is.
        let own = self.bits(function);
        self.found.retain(|found| found.bits > own);

        let Some(index) = body.graph.index_at(address) else {
            return;
        };
        let (block, hot) = (
            body.graph.block_of(index),
            body.graph.instructions[index].ip(),
        );
        let call = body
            .choices
            .calls
            .iter()
            .find(|call| call.instruction.ip() == hot);
        // `rep movsb` is picked over vector code because it is faster.
        if !body
            .graph
            .block(block)
            .iter()
            .any(Instruction::is_string_instruction)
        {
            self.across_branches(function, block, call.map_or(&[], |call| &call.targets));
        }
        for (user, block, targets) in jumps {
            self.across_branches(user, block, &targets);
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

    /// Wide code on the other side of a branch from a block, which is hot or calls `callees`.
    fn across_branches(&mut self, function: usize, block: usize, callees: &[u64]) {
        let body = self.checks.body(function);
        let Choices {
            calls, branches, ..
        } = &body.choices;
        let same = calls
            .iter()
            .filter(|call| call.targets.iter().any(|at| callees.contains(at)));
        let hot: Vec<_> = same.map(|call| call.block).chain([block]).collect();
        for check in branches
            .iter()
            .filter(|b| hot.iter().any(|&at| body.side(b, at) != 0))
        {
            let (evidence, depth) = match self.checks.is_check(function, &check.sources) {
                true => (Evidence::Branch, MOST_DEPTH),
                false if check.sources.contains(&Source::Bits) => (Evidence::Flag, 0),
                false => continue,
            };
            // The hot code runs if the check fails. If it can run otherwise too, as for a short
            // input, then not together with the other.
            let hot_sides = hot
                .iter()
                .fold(0, |sides, &at| sides | body.side(check, at));
            let replaces = |other: usize| {
                let side = body.side(check, other);
                let is_apart = || hot.iter().all(|&at| body.are_exclusive(at, other));
                body.is_guarded(check, other)
                    && hot_sides & !side != 0
                    && (hot_sides & side == 0 || is_apart())
            };
            for call in calls.iter().filter(|call| replaces(call.block)) {
                call.targets
                    .iter()
                    .for_each(|&at| self.add(at, evidence, depth));
            }
            let blocks = (0..body.graph.blocks.len()).filter(|_| evidence == Evidence::Branch);
            let paths = blocks.map(|other| (wide_bits(body.graph.block(other)), other));
            if let Some((bits, other)) = paths.filter(|&(bits, at)| bits > 0 && replaces(at)).min()
            {
                let mut features = FeatureSet::default();
                for instruction in body.graph.block(other) {
                    features.add(decode::features(instruction));
                }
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
