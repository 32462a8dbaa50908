//! `missing-vzeroupper` and `sse-after-avx`: follows the upper state along every path of a
//! function, and into the functions of the same file that it calls.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic};

use super::calls;
use super::upper_state::{ARGUMENT_REGISTERS, RETURN_REGISTER, Registers, Upper, cleans};
use crate::decode::{Width, widest, work};
use crate::flow::{Graph, never_returns};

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
    pub reads_callers_vectors: bool,
}

impl Report {
    pub fn is_empty(&self) -> bool {
        self.faults.is_empty() && self.helpers.is_empty()
    }
}

pub(super) fn check(graph: &Graph) -> Report {
    if widest(&graph.instructions) == Width::Scalar && !graph.instructions.iter().any(cleans) {
        return Report::default();
    }
    let mut checker = Checker {
        factory: InstructionInfoFactory::new(),
        callees: HashMap::new(),
        depth: 0,
    };
    let mut entry = Upper::default();
    let mut effects = checker.run(graph, 0, entry);
    let takes_vectors = effects.takes_vectors();
    if effects.inputs & RETURN_REGISTER != 0 {
        // Whoever put an argument in ymm0 has made the state dirty.
        entry.dirty = true;
        effects = checker.run(graph, 0, entry);
    }
    let mut report = effects.report;
    report.reads_callers_vectors = effects.inputs != 0;
    let mut seen_sse = false;
    report.faults.retain(|(_, fault)| match fault {
        Fault::LegacySse => !std::mem::replace(&mut seen_sse, true),
        // Whoever passes a vector is dirty already, and cleans up after the call.
        _ => !takes_vectors,
    });
    report
}

#[derive(Default)]
struct Effects {
    report: Report,
    /// The registers that are read wide before anything writes them.
    inputs: Registers,
    /// None if no path returns.
    exit: Option<Upper>,
}

impl Effects {
    fn takes_vectors(&self) -> bool {
        // Intel's vector ABI also saves ymm8-15 for the caller, which reads them.
        self.inputs & 1 != 0 || self.inputs != 0 && self.inputs & !ARGUMENT_REGISTERS == 0
    }

    fn leave(&mut self, state: Upper) {
        self.exit = Some(self.exit.map_or(state, |exit| exit.merge(state)));
    }

    fn leave_at(&mut self, instruction: &Instruction, state: Upper) {
        if state.dirty && !state.returns_vector() {
            let fault = match state.unread.count_ones() {
                0 | 1 => Fault::Return,
                _ => Fault::PrivateReturn,
            };
            self.report.faults.push((instruction.ip(), fault));
        }
        self.leave(state);
    }
}

/// What comes of entering a callee in some state: the state in which it returns, and whether it
/// expects a clean one and did not get it.
type Outcome = (Option<Upper>, bool);
const UNKNOWN: Outcome = (Some(Upper::CLEAN), false);

struct Checker {
    factory: InstructionInfoFactory,
    callees: HashMap<(u64, Upper), Outcome>,
    depth: usize,
}

impl Checker {
    /// Run from the instruction with index `start` until the states settle, then take notes.
    fn run(&mut self, graph: &Graph, start: usize, entry: Upper) -> Effects {
        // Landing pads, and the cases of a table that was not found, have no predecessor.
        let firsts = graph.blocks.iter().map(|block| block.instructions.start);
        let mut roots = firsts.take(if self.depth == 0 { usize::MAX } else { 0 });
        let (mut states, mut pending) = (BTreeMap::from([(start, entry)]), BTreeSet::from([start]));
        while let Some(first) = pending
            .pop_first()
            .or_else(|| roots.find(|at| !states.contains_key(at)))
        {
            let state = *states.entry(first).or_insert(Upper::CLEAN);
            let Some(state) = self.run_block(graph, first, state, &mut Effects::default()) else {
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
        let mut effects = Effects::default();
        for (first, state) in states {
            self.run_block(graph, first, state, &mut effects);
        }
        effects
    }

    /// The state at the end of the block, or None if a call in it never returns.
    fn run_block(
        &mut self,
        graph: &Graph,
        first: usize,
        mut state: Upper,
        effects: &mut Effects,
    ) -> Option<Upper> {
        let block = &graph.blocks[graph.block_of(first)];
        for instruction in &graph.instructions[first..block.instructions.end] {
            if work::is_legacy_sse(instruction) && state.dirty {
                (effects.report.faults).push((instruction.ip(), Fault::LegacySse));
            }
            effects.inputs |= state.step(instruction, &mut self.factory);
            match instruction.flow_control() {
                FlowControl::Return => effects.leave_at(instruction, state),
                _ if instruction.mnemonic() == Mnemonic::Call => {
                    let callee = graph.callee(instruction).and_then(|callee| callee.address);
                    effects.report.helpers.extend(callee);
                    state = self.enter(graph, instruction, state, effects)?;
                }
                FlowControl::Next | FlowControl::Call => {}
                _ if graph.callee(instruction).is_some() => {
                    match self.enter(graph, instruction, state, effects) {
                        Some(exit) if state.dirty => effects.leave_at(instruction, exit),
                        // The state was clean at this jump, so a `vzeroupper` here would not help.
                        Some(exit) => effects.leave(exit),
                        None => {}
                    }
                }
                FlowControl::IndirectBranch if block.successors.is_empty() => {
                    effects.leave(Upper::CLEAN)
                }
                _ => {}
            }
        }
        Some(state)
    }

    /// Follow a call or a jump out of the function. Gives the state in which that returns.
    fn enter(
        &mut self,
        graph: &Graph,
        call: &Instruction,
        state: Upper,
        effects: &mut Effects,
    ) -> Option<Upper> {
        let callee = graph.callee(call);
        let symbol = callee.as_ref().and_then(|to| to.symbol).unwrap_or("");
        if never_returns(symbol) {
            return None;
        }
        let mut entry = state;
        (entry.unread, entry.written) = (state.unread & RETURN_REGISTER, Registers::MAX);
        let (exit, is_harmed) = match callee.filter(|to| !to.imported).and_then(|to| to.address) {
            Some(address) => self.outcome(graph, address, entry),
            None => (Some(Upper::CLEAN), state.dirty),
        };
        // Assembly calls its own routines through tables, with vectors in any register.
        let arguments = match symbol {
            "" => Registers::MAX,
            _ => ARGUMENT_REGISTERS,
        };
        let passes_vectors = calls::takes_vectors(symbol)
            || state.unread & arguments != 0 && !calls::takes_no_vectors(symbol);
        if is_harmed && !passes_vectors {
            effects.report.faults.push((call.ip(), Fault::Call));
        }
        exit
    }

    fn outcome(&mut self, caller: &Graph, address: u64, entry: Upper) -> Outcome {
        if let Some(&known) = self.callees.get(&(address, entry)) {
            return known;
        }
        if self.depth == MOST_DEPTH || self.callees.len() >= MOST_CALLEES {
            return UNKNOWN;
        }
        // Also the answer if the callee turns out to call itself.
        self.callees.insert((address, entry), UNKNOWN);
        self.depth += 1;
        let outcome = (caller.graph_at(address))
            .and_then(|graph| self.run_callee(&graph, address, entry))
            .unwrap_or(UNKNOWN);
        self.depth -= 1;
        self.callees.insert((address, entry), outcome);
        outcome
    }

    fn run_callee(&mut self, graph: &Graph, address: u64, entry: Upper) -> Option<Outcome> {
        let is_wide = widest(&graph.instructions) != Width::Scalar;
        if !(is_wide || entry.dirty) {
            return None;
        }
        let effects = self.run(graph, graph.index_at(address)?, entry);
        // A wide callee's faults are reported when it is checked itself.
        let harms = |(_, fault): &(u64, Fault)| matches!(fault, Fault::Call | Fault::LegacySse);
        let is_harmed = !is_wide && effects.report.faults.iter().any(harms);
        let exit = (effects.exit).map(|exit| if is_harmed { Upper::CLEAN } else { exit });
        Some((exit, is_harmed))
    }
}
