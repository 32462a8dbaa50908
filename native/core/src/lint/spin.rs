//! `spin-without-pause` and `yield-loop`: loops that wait for another thread at full power.

use iced_x86::{FlowControl, Instruction, Mnemonic};

use super::calls::small_callee;
use super::cycle::LoopRunner;
use super::iteration::Iteration;
use crate::flow::Graph;

/// A loop that only waits is small. These limits keep the search linear.
const MOST_BLOCKS: usize = 14;
const MOST_INSTRUCTIONS: usize = 64;
const MOST_CYCLES: usize = 32;

pub(crate) struct SpinLoop {
    pub rule: &'static str,
    /// Of its first instruction.
    pub address: u64,
    pub blocks: Vec<usize>,
}

pub(crate) fn spin_loops(graph: &Graph) -> Vec<SpinLoop> {
    let mut found = Vec::new();
    let mut settled = vec![false; graph.blocks.len()];
    let mut after_pause = None;
    for blocks in candidates(graph) {
        if blocks.iter().any(|&block| settled[block]) {
            continue;
        }
        if is_retry(graph, &blocks) {
            blocks.iter().for_each(|&block| settled[block] = true);
            continue;
        }
        let Some(wait) = as_wait(graph, &blocks) else {
            continue;
        };
        // The loops inside a wait are parts of it, whether it is well written or not.
        blocks.iter().for_each(|&block| settled[block] = true);
        let rule = match wait.yields {
            _ if instructions(graph, &blocks).any(|i| pauses(graph, i)) => continue,
            true if after_pause.get_or_insert_with(|| reached_from_pause(graph))[blocks[0]] => {
                continue;
            }
            true => "yield-loop",
            false => "spin-without-pause",
        };
        let address = graph.block(blocks[0])[0].ip();
        found.push(SpinLoop {
            rule,
            address,
            blocks,
        });
    }
    found
}

/// The sorted blocks of each small loop, outer loops first.
fn candidates(graph: &Graph) -> Vec<Vec<usize>> {
    let mut loops = graph.loops();
    // In `for (;;) { while (!ready); work(); }` the two loops share a header, and come as one.
    let repeats = |block: &usize| graph.blocks[*block].successors.contains(block);
    loops.extend(
        (0..graph.blocks.len())
            .filter(repeats)
            .map(|block| vec![block]),
    );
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
    let swaps =
        |blocks: &[usize]| instructions(graph, blocks).any(|i| i.mnemonic() == Mnemonic::Cmpxchg);
    if !swaps(blocks) || instructions(graph, blocks).any(rules_out_waiting) {
        return false;
    }
    let mut restarts = cycles(graph, blocks).unwrap_or_default();
    restarts.retain(|cycle| !swaps(cycle));
    let mut runner = LoopRunner::new(graph, blocks);
    !restarts.is_empty() && restarts.iter().all(|cycle| runner.run(cycle).rereads)
}

/// If the loop does nothing but wait, what its iterations do.
fn as_wait(graph: &Graph, blocks: &[usize]) -> Option<Iteration> {
    if instructions(graph, blocks).any(rules_out_waiting) {
        return None;
    }
    let mut runner = LoopRunner::new(graph, blocks);
    let mut all = Iteration::default();
    let mut counts_its_polls = false;
    for cycle in cycles(graph, blocks)? {
        let iteration = runner.run(&cycle);
        // An unknown call may be real work. Only a loop that yields may have one, as its test.
        if iteration.works || iteration.other_calls > usize::from(iteration.yields) {
            return None;
        }
        all.polls |= iteration.polls;
        all.yields |= iteration.yields;
        all.computes |= iteration.computes;
        all.blocks |= iteration.blocks;
        counts_its_polls |= iteration.polls && iteration.counts;
    }
    // A loop that can block has a spinning phase only if it counts its tries.
    let spins = all.polls && (counts_its_polls || !all.blocks);
    (spins && (all.yields || !all.computes)).then_some(all)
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

fn reached_from_pause(graph: &Graph) -> Vec<bool> {
    let mut reached = vec![false; graph.blocks.len()];
    let has_pause = |block: &usize| graph.block(*block).iter().any(|i| pauses(graph, i));
    let mut pending: Vec<_> = (0..graph.blocks.len()).filter(has_pause).collect();
    while let Some(block) = pending.pop() {
        if !std::mem::replace(&mut reached[block], true) {
            pending.extend(&graph.blocks[block].successors);
        }
    }
    reached
}

fn instructions<'b>(
    graph: &'b Graph,
    blocks: &'b [usize],
) -> impl Iterator<Item = &'b Instruction> {
    blocks.iter().flat_map(|&block| graph.block(block))
}

/// Itself, or by calling something like `cpu_relax`.
fn pauses(graph: &Graph, instruction: &Instruction) -> bool {
    is_pause(instruction)
        || small_callee(graph, instruction)
            .is_some_and(|callee| callee.instructions.iter().any(is_pause))
}

fn is_pause(instruction: &Instruction) -> bool {
    use Mnemonic::{Mwait, Mwaitx, Pause, Tpause, Umwait};
    matches!(
        instruction.mnemonic(),
        Pause | Tpause | Umwait | Mwait | Mwaitx
    )
}

/// Effects that the interpreter does not follow.
fn rules_out_waiting(instruction: &Instruction) -> bool {
    use Mnemonic::{Cmpxchg8b, Cmpxchg16b, Pop, Push};
    instruction.is_string_instruction()
        || matches!(instruction.mnemonic(), Push | Pop | Cmpxchg8b | Cmpxchg16b)
        || matches!(
            instruction.flow_control(),
            FlowControl::Interrupt | FlowControl::IndirectBranch | FlowControl::XbeginXabortXend
        )
}
