//! `missing-vzeroupper` and `sse-after-avx`: follows the upper state along every path of a
//! function, and into the functions of the same file that it calls.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use iced_x86::{FlowControl, Instruction, Mnemonic};

use super::upper_state::{ARGUMENT_REGISTERS, RETURN_REGISTER, Registers, Upper, cleans};
use crate::decode::{Width, widest, work};
use crate::flow::{Graph, never_returns};
use crate::names::plain;

/// How deep, and into how many callees, the check of one function looks.
const MOST_DEPTH: usize = 3;
const MOST_CALLEES: usize = 128;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Fault {
    Return,
    /// A return with results in registers that the ABI does not return in.
    PrivateReturn,
    Call,
    LegacySse,
}

#[derive(Default)]
pub(super) struct Report {
    pub faults: Vec<(u64, Fault)>,
    /// The functions that this one calls. If they return dirty, it is up to this one to clean up.
    pub helpers: Vec<u64>,
    /// The registers that are read wide before anything writes them.
    pub inputs: Registers,
    /// None if no path returns.
    exit: Option<Upper>,
}

pub(super) fn check(graph: &Graph) -> Report {
    if widest(&graph.instructions) == Width::Scalar && !graph.instructions.iter().any(cleans) {
        return Report::default();
    }
    let mut checker = Checker::default();
    let mut entry = Upper {
        inherited: Registers::MAX,
        ..Upper::default()
    };
    let mut report = checker.run(graph, 0, entry);
    // Whoever put an argument in ymm0 has made the state dirty.
    entry.dirty = report.inputs & RETURN_REGISTER != 0;
    // Intel's vector ABI also saves ymm8-15 for the caller, which reads them.
    let has_vector_arguments = entry.dirty || (1..=ARGUMENT_REGISTERS).contains(&report.inputs);
    if entry.dirty {
        report = checker.run(graph, 0, entry);
    }
    let mut seen_sse = false;
    report.faults.retain(|(_, fault)| match fault {
        Fault::LegacySse => !std::mem::replace(&mut seen_sse, true),
        // Whoever passes a vector is dirty already, and cleans up after the call.
        _ => !has_vector_arguments,
    });
    report
}

/// Whether it can return with dirty upper halves, and no vector as its result.
pub(crate) fn returns_dirty(graph: &Graph) -> bool {
    let report = check(graph);
    report.inputs == 0 && report.faults.iter().any(|found| found.1 == Fault::Return)
}

impl Report {
    fn leave(&mut self, state: Upper) {
        self.exit = Some(self.exit.map_or(state, |exit| exit.merge(state)));
    }

    fn leave_at(&mut self, address: u64, state: Upper) {
        if state.dirty && !state.returns_vector() {
            let fault = match state.unread.count_ones() {
                0 | 1 => Fault::Return,
                _ => Fault::PrivateReturn,
            };
            self.faults.push((address, fault));
        }
        self.leave(state);
    }
}

/// What comes of entering a callee in some state: the state in which it returns, and whether it
/// expects a clean one and did not get it.
type Outcome = (Option<Upper>, bool);

#[derive(Default)]
struct Checker {
    callees: HashMap<(u64, Upper), Outcome>,
    depth: usize,
    /// Of the function that is being run.
    report: Report,
}

impl Checker {
    /// Run from the instruction with index `start` until the states settle, then take notes.
    fn run(&mut self, graph: &Graph, start: usize, entry: Upper) -> Report {
        let callers_report = std::mem::take(&mut self.report);
        // Landing pads, and the cases of a table that was not found, have no predecessor.
        let firsts = graph.blocks.iter().map(|block| block.instructions.start);
        let mut roots = firsts.take(if self.depth == 0 { usize::MAX } else { 0 });
        let (mut states, mut pending) = (BTreeMap::from([(start, entry)]), BTreeSet::from([start]));
        while let Some(first) = pending
            .pop_first()
            .or_else(|| roots.find(|at| !states.contains_key(at)))
        {
            let state = *states.entry(first).or_default();
            let Some(state) = self.run_block(graph, first, state) else {
                continue;
            };
            for &successor in &graph.blocks[graph.block_of(first)].successors {
                let next = graph.blocks[successor].instructions.start;
                let merged = states.get(&next).map_or(state, |known| known.merge(state));
                if states.insert(next, merged) != Some(merged) {
                    pending.insert(next);
                }
            }
        }
        self.report = Report::default();
        for (first, state) in states {
            self.run_block(graph, first, state);
        }
        std::mem::replace(&mut self.report, callers_report)
    }

    /// The state at the end of the block, or None if a call in it never returns.
    fn run_block(&mut self, graph: &Graph, first: usize, mut state: Upper) -> Option<Upper> {
        let block = &graph.blocks[graph.block_of(first)];
        for instruction in &graph.instructions[first..block.instructions.end] {
            let (report, address) = (&mut self.report, instruction.ip());
            if work::is_legacy_sse(instruction) && state.dirty {
                report.faults.push((address, Fault::LegacySse));
            }
            report.inputs |= state.step(instruction);
            match instruction.flow_control() {
                FlowControl::Return => report.leave_at(address, state),
                _ if instruction.mnemonic() == Mnemonic::Call => {
                    let callee = graph.callee(instruction).and_then(|callee| callee.address);
                    report.helpers.extend(callee);
                    state = self.enter(graph, instruction, state)?;
                }
                FlowControl::Next | FlowControl::Call => {}
                _ if graph.callee(instruction).is_some() => {
                    match self.enter(graph, instruction, state) {
                        Some(exit) if state.dirty => self.report.leave_at(address, exit),
                        // The state was clean at this jump, so a `vzeroupper` here would not help.
                        Some(exit) => self.report.leave(exit),
                        None => {}
                    }
                }
                FlowControl::IndirectBranch if block.successors.is_empty() => {
                    report.leave(Upper::default())
                }
                _ => {}
            }
        }
        Some(state)
    }

    /// Follow a call or a jump out of the function. Gives the state in which that returns.
    fn enter(&mut self, graph: &Graph, call: &Instruction, state: Upper) -> Option<Upper> {
        let callee = graph.callee(call);
        let symbol = callee.as_ref().and_then(|to| to.symbol).unwrap_or("");
        if never_returns(symbol) {
            return None;
        }
        let mut entry = state;
        (entry.unread, entry.inherited) = (state.unread & RETURN_REGISTER, 0);
        let (exit, is_harmed) = match callee.filter(|to| !to.imported).and_then(|to| to.address) {
            Some(address) => self.outcome(graph, address, entry),
            None => (Some(Upper::default()), state.dirty),
        };
        // Assembly calls its own routines through tables, with vectors in any register.
        let arguments = match symbol {
            "" => Registers::MAX,
            _ => ARGUMENT_REGISTERS,
        };
        let passes_vectors =
            takes_vectors(symbol) || state.unread & arguments != 0 && !takes_no_vectors(symbol);
        if is_harmed && !passes_vectors {
            self.report.faults.push((call.ip(), Fault::Call));
        }
        exit
    }

    fn outcome(&mut self, caller: &Graph, address: u64, entry: Upper) -> Outcome {
        let unknown = (Some(Upper::default()), false);
        if let Some(&known) = self.callees.get(&(address, entry)) {
            return known;
        }
        if self.depth == MOST_DEPTH || self.callees.len() >= MOST_CALLEES {
            return unknown;
        }
        // Also the answer if the callee turns out to call itself.
        self.callees.insert((address, entry), unknown);
        if let Some(graph) = caller.graph_at(address)
            && let Some(start) = graph.index_at(address)
            && let is_wide = widest(&graph.instructions) != Width::Scalar
            && (is_wide || entry.dirty)
        {
            self.depth += 1;
            let Report { faults, exit, .. } = self.run(&graph, start, entry);
            self.depth -= 1;
            // A wide callee's faults are reported when it is checked itself.
            let harms = |found: &(u64, Fault)| matches!(found.1, Fault::Call | Fault::LegacySse);
            let is_harmed = !is_wide && faults.iter().any(harms);
            let exit = exit.map(|exit| if is_harmed { Upper::default() } else { exit });
            self.callees.insert((address, entry), (exit, is_harmed));
        }
        self.callees[&(address, entry)]
    }
}

/// Such a function takes vectors, whatever the code before the call looks like.
fn takes_vectors(symbol: &str) -> bool {
    // The vector function ABI, Intel's SVML, and a vector type in a C++ signature.
    symbol.starts_with("_ZGV")
        || symbol.starts_with("__svml_")
        || symbol.starts_with("_Z") && symbol.contains("Dv")
}

/// Such a function takes none, even if a register seems to hold one for it.
fn takes_no_vectors(symbol: &str) -> bool {
    const NAMES: &str = "malloc calloc realloc free memcpy memmove memset memcmp strlen strcmp \
        puts putchar printf fprintf snprintf read write getpid \
        sin cos tan exp log pow sqrt sinf cosf tanf expf logf powf sqrtf";
    NAMES.split(' ').any(|name| name == plain(symbol))
}
