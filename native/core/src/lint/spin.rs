//! `spin-without-pause` and `yield-loop`: loops that wait for another thread at full power.

use std::cell::LazyCell;

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind, Register};

use super::cycle::{LoopRunner, small_callee};
use super::iteration::Iteration;
use crate::flow::Graph;

/// A loop that only waits is small. These limits keep the search linear.
const MOST_BLOCKS: usize = 14;
const MOST_INSTRUCTIONS: usize = 64;
const MOST_CYCLES: usize = 32;

/// The sorted blocks of each, and the rule that it breaks.
pub(crate) fn spin_loops(graph: &Graph) -> Vec<(Vec<usize>, &'static str)> {
    let mut found = Vec::new();
    let mut settled = vec![false; graph.blocks.len()];
    let after_pause = LazyCell::new(|| {
        let has_pause = |block: &usize| graph.block(*block).iter().any(|i| pauses(graph, i));
        let pausing = (0..graph.blocks.len()).filter(has_pause);
        graph.reached_from(pausing.collect(), |_, _| true)
    });
    for blocks in candidates(graph) {
        if blocks.iter().any(|&block| settled[block])
            || graph.blocks_of(&blocks).any(rules_out_waiting)
        {
            continue;
        }
        let is_retry = is_retry(graph, &blocks);
        let wait = (!is_retry).then(|| as_wait(graph, &blocks)).flatten();
        // The loops inside a retry or a wait are parts of it, whether it is well written or not.
        (blocks.iter()).for_each(|&block| settled[block] = is_retry || wait.is_some());
        let rule = match wait {
            None => continue,
            _ if graph.blocks_of(&blocks).any(|i| pauses(graph, i)) => continue,
            Some(true) if after_pause[blocks[0]] => continue,
            Some(true) => "yield-loop",
            Some(false) => "spin-without-pause",
        };
        found.push((blocks, rule));
    }
    found
}

/// The sorted blocks of each small loop, outer loops first.
fn candidates(graph: &Graph) -> Vec<Vec<usize>> {
    let mut loops = graph.loops();
    // In `for (;;) { while (!ready); work(); }` the two loops share a header, and come as one.
    let repeats = |block: &usize| graph.blocks[*block].successors.contains(block);
    let alone = (0..graph.blocks.len()).filter(repeats);
    loops.extend(alone.map(|block| vec![block]));
    loops.retain(|blocks| {
        let size = |&block: &usize| graph.blocks[block].instructions.len();
        blocks.len() <= MOST_BLOCKS && blocks.iter().map(size).sum::<usize>() <= MOST_INSTRUCTIONS
    });
    loops.sort_unstable_by(|a, b| b.len().cmp(&a.len()).then(a.cmp(b)));
    loops.dedup();
    loops
}

/// A compare-and-swap whose loop also starts over when the values that it has read disagree.
fn is_retry(graph: &Graph, blocks: &[usize]) -> bool {
    let is_swap = |instruction: &Instruction| instruction.mnemonic() == Mnemonic::Cmpxchg;
    let swaps = |blocks: &[usize]| graph.blocks_of(blocks).any(is_swap);
    if !swaps(blocks) {
        return false;
    }
    let mut restarts = cycles(graph, blocks).unwrap_or_default();
    restarts.retain(|cycle| !swaps(cycle));
    // A check that several words were read at one moment compares them by size.
    let rereads =
        |path: Iteration| path.loads.len() > 1 && path.conditions.iter().any(|c| c.is_ordered);
    let mut runner = LoopRunner::new(graph, blocks);
    !restarts.is_empty() && restarts.iter().all(|cycle| rereads(runner.run(cycle)))
}

/// If the loop does nothing but wait, whether it yields.
fn as_wait(graph: &Graph, blocks: &[usize]) -> Option<bool> {
    let (mut runner, mut all) = (LoopRunner::new(graph, blocks), Vec::new());
    for cycle in cycles(graph, blocks)? {
        // An unknown call may be real work. Only a loop that yields may have one, as its test.
        let path = runner.run(&cycle);
        all.push((!path.works && path.other_calls <= usize::from(path.yields)).then_some(path)?);
    }
    let may_lock = graph.blocks_of(blocks).any(is_atomic);
    let has_delay = blocks.iter().any(|&block| is_delay(graph, block));
    // A loop that can block has a spinning phase only if it counts its tries.
    let (can_block, yields) = (all.iter().any(|p| p.blocks), all.iter().any(|p| p.yields));
    let spins = (all.iter()).any(|p| p.polls(may_lock, has_delay) && (p.counts || !can_block));
    (spins && (yields || !all.iter().any(|path| path.computes))).then_some(yields)
}

/// Every path around the loop, each starting at its lowest block. None if there are too many.
fn cycles(graph: &Graph, blocks: &[usize]) -> Option<Vec<Vec<usize>>> {
    let mut cycles = Vec::new();
    let mut paths: Vec<_> = blocks.iter().map(|&block| vec![block]).collect();
    while let Some(path) = paths.pop() {
        for &next in &graph.blocks[*path.last()?].successors {
            if next == path[0] {
                cycles.push(path.clone());
            } else if next > path[0] && blocks.contains(&next) && !path.contains(&next) {
                paths.push([&path[..], &[next]].concat());
            }
        }
    }
    (cycles.len() <= MOST_CYCLES).then_some(cycles)
}

/// A loop of one block that touches nothing but its counter.
fn is_delay(graph: &Graph, block: usize) -> bool {
    let stays_local = |i: &Instruction| {
        matches!(i.memory_base(), Register::None | Register::RSP) || i.mnemonic() == Mnemonic::Nop
    };
    graph.blocks[block].successors.contains(&block) && graph.block(block).iter().all(stays_local)
}

fn is_atomic(instruction: &Instruction) -> bool {
    let in_memory = instruction.op0_kind() == OpKind::Memory;
    instruction.has_lock_prefix() || instruction.mnemonic() == Mnemonic::Xchg && in_memory
}

/// Itself, or by calling something like `cpu_relax`.
fn pauses(graph: &Graph, instruction: &Instruction) -> bool {
    use Mnemonic::{Mwait, Mwaitx, Pause, Tpause, Umwait};
    let is_pause =
        |i: &Instruction| matches!(i.mnemonic(), Pause | Tpause | Umwait | Mwait | Mwaitx);
    let has_pause = |callee: Graph| callee.instructions.iter().any(is_pause);
    is_pause(instruction) || small_callee(graph, instruction).is_some_and(has_pause)
}

/// Effects that the interpreter does not follow.
fn rules_out_waiting(instruction: &Instruction) -> bool {
    use FlowControl::{IndirectBranch, Interrupt, XbeginXabortXend};
    use Mnemonic::{Cmpxchg8b, Cmpxchg16b, Pop, Push};
    instruction.is_string_instruction()
        || matches!(instruction.mnemonic(), Push | Pop | Cmpxchg8b | Cmpxchg16b)
        || [Interrupt, IndirectBranch, XbeginXabortXend].contains(&instruction.flow_control())
}
