//! The shape of a function: in which order to run its blocks, where the sides of a branch meet
//! again, and where a cold part comes back.

use std::cell::OnceCell;
use std::collections::BTreeSet;

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind};

use super::conventions::PRINTERS;
use super::index::{self, How, Index};
use super::layout::Layout;
use crate::flow::{Graph, falls_through, is_jump};

pub(super) struct Body<'b> {
    layout: &'b Layout<'b>,
    index: &'b Index,
    function: usize,
    /// A block that calls a function which never returns has no successors.
    pub graph: Graph<'b>,
    /// The blocks, each before those that it leads to, but for loops.
    pub order: Vec<usize>,
    /// By block, its place in `order`.
    pub rank: Vec<usize>,
    /// The blocks that nothing in the function jumps to, and that may run all the same.
    pub strays: Vec<usize>,
    /// The blocks that nothing jumps to never run, as when `#ifdef` has left out their test.
    pub has_dead_code: bool,
    routes: OnceCell<Routes>,
}

impl<'b> Body<'b> {
    pub fn new(layout: &'b Layout<'b>, index: &'b Index, function: usize) -> Self {
        let extent = &layout.program.functions[function];
        let mut graph = Graph::new(layout.program, extent);
        let (_, has_way) = graph.forward_order();
        let is_padding = |i: &Instruction| matches!(i.mnemonic(), Mnemonic::Nop | Mnemonic::Int3);
        let is_stray =
            |&block: &usize| !has_way[block] && !graph.block(block).iter().all(is_padding);
        let mut strays: Vec<_> = (0..has_way.len()).filter(is_stray).collect();
        // Code with a call or a return may be a routine that is found by its offset.
        let stays =
            |i: &Instruction| i.flow_control() != FlowControl::Return && graph.callee(i).is_none();
        let has_dead_code = index.outlines[function].may_have_dead_code
            && strays
                .iter()
                .flat_map(|&block| graph.block(block))
                .all(stays)
            && index
                .users(extent.start + 1..extent.end)
                .all(|(_, how)| how == How::Call);
        strays.retain(|_| !has_dead_code);
        for block in 0..graph.blocks.len() {
            if graph
                .block(block)
                .iter()
                .any(|i| is_last_call(layout, index, i))
            {
                graph.blocks[block].successors.clear();
            }
        }
        let (mut order, _) = graph.forward_order();
        let rank = gather_loops(&graph, &mut order);
        Body {
            layout,
            index,
            function,
            graph,
            order,
            rank,
            strays,
            has_dead_code,
            routes: OnceCell::new(),
        }
    }

    pub fn routes(&self) -> &Routes {
        (self.routes).get_or_init(|| Routes::new(self.layout, self.index, &self.graph))
    }

    /// The blocks that other functions jump to, as assembly may. A cold part's jumps back are not
    /// such.
    pub fn side_entries(&self) -> impl Iterator<Item = usize> {
        let own = &self.index.outlines[self.function].mentions;
        let is_cold_part = |other| {
            own.iter()
                .any(|m| self.layout.function_holding(m.0) == Some(other))
        };
        (1..self.graph.blocks.len()).filter(move |&block| {
            let mut users = self
                .index
                .users_of(self.graph.block(block)[0].ip(), How::Call);
            users.any(|other| !is_cold_part(other))
        })
    }

    /// Whether one side of a check may be a refusal to go on, as in `if (!has_avx2) log(FATAL)`. Up
    /// to where the sides meet, it makes a call that may not return, and the other side makes none.
    pub fn may_refuse(&self, side: usize, other: usize, meeting: usize) -> bool {
        let mut seen = BTreeSet::from([meeting]);
        let mut calls_from = |start| {
            let (mut pending, mut calls) = (vec![start], Vec::new());
            while let Some(block) = pending.pop() {
                if seen.insert(block) {
                    let is_call =
                        |i: &&Instruction| i.mnemonic() == Mnemonic::Call || leaves(&self.graph, i);
                    calls.extend(self.graph.block(block).iter().filter(is_call));
                    pending.extend(&self.graph.blocks[block].successors);
                }
            }
            calls
        };
        let may_end = |call: &Instruction| match target_of(self.layout, call) {
            Some(at) if self.layout.import_at(at).is_some() => {
                !PRINTERS.contains(&self.layout.name_at(at))
            }
            target => target
                .and_then(|at| self.layout.function_holding(at))
                .is_none_or(|f| {
                    let outline = &self.index.outlines[f];
                    outline.has_indirect_call || outline.mentions.iter().any(|m| m.1 == How::Call)
                }),
        };
        let [own, others] = [side, other].map(&mut calls_from);
        // A compiler may copy the code after the meeting into both sides.
        let is_in = |call: &Instruction, calls: &[Instruction]| {
            calls
                .iter()
                .any(|other| target_of(self.layout, other) == target_of(self.layout, call))
        };
        others.iter().all(|call| is_in(call, &own))
            && own
                .iter()
                .any(|call| !is_in(call, &others) && may_end(call))
    }

    /// The block that one which is only a jump leads to, or else the block itself.
    pub fn past_jump(&self, block: usize) -> usize {
        match (
            self.graph.block(block),
            &self.graph.blocks[block].successors[..],
        ) {
            ([only], &[next]) if only.mnemonic() == Mnemonic::Jmp => next,
            _ => block,
        }
    }
}

pub(super) struct Routes {
    /// By block. The number of blocks stands for the function's return.
    successors: Vec<Vec<usize>>,
    /// By block, its immediate post-dominator. None for one that never leads to the return.
    meetings: Vec<Option<usize>>,
}

impl Routes {
    fn new(layout: &Layout, index: &Index, graph: &Graph) -> Self {
        let exit = graph.blocks.len();
        let successors_of = |block: usize| {
            let mut next = graph.blocks[block].successors.clone();
            let Some(last) = graph.block(block).last() else {
                return next;
            };
            let target = Some(last.near_branch64()).filter(|_| is_jump(last));
            let is_exit = match target.filter(|&at| graph.index_at(at).is_none()) {
                Some(at) => {
                    returns_of_cold_part(layout, index, graph, at).is_none()
                        && !index.never_returns(layout, at)
                }
                None => {
                    next.is_empty()
                        && matches!(
                            last.flow_control(),
                            FlowControl::Return | FlowControl::IndirectBranch
                        )
                }
            };
            let ends = || {
                graph
                    .block(block)
                    .iter()
                    .any(|i| is_last_call(layout, index, i))
            };
            next.extend((is_exit && !ends()).then_some(exit));
            next
        };
        let successors: Vec<_> = (0..exit).map(successors_of).collect();
        Routes {
            meetings: post_dominators(&successors),
            successors,
        }
    }

    /// Whether one side of a block's branch never leads to the return.
    pub fn may_end(&self, block: usize) -> bool {
        self.successors[block]
            .iter()
            .any(|&next| self.meetings[next].is_none())
    }

    /// The first block that every way from a branch to the return passes. Ways that end in an error
    /// do not count, unless the branch may be what leads to the error, as in `if (!a && !b)
    /// abort()`.
    pub fn meeting(&self, block: usize, is_strict: bool) -> Option<usize> {
        let meeting = self.meetings[block]?;
        let may_fail = |&next: &usize| next != meeting && self.may_end(next);
        let sides = &self.successors[block];
        let mut inner = sides.iter().filter(|&&next| next < self.successors.len());
        (sides.len() > 1 && !self.may_end(block) && !(is_strict && inner.any(may_fail)))
            .then_some(meeting)
    }
}

/// By Cooper, Harvey and Kennedy, "A Simple, Fast Dominance Algorithm", on the reversed graph.
fn post_dominators(successors: &[Vec<usize>]) -> Vec<Option<usize>> {
    let exit = successors.len();
    let mut predecessors = vec![Vec::new(); exit + 1];
    for (block, next) in successors.iter().enumerate() {
        next.iter().for_each(|&next| predecessors[next].push(block));
    }
    let (mut order, mut rank) = (Vec::new(), vec![usize::MAX; exit + 1]);
    let mut stack = vec![(exit, false)];
    while let Some((block, is_leaving)) = stack.pop() {
        if is_leaving {
            rank[block] = order.len();
            order.push(block);
        } else if rank[block] == usize::MAX {
            rank[block] = 0;
            stack.push((block, true));
            stack.extend(predecessors[block].iter().map(|&before| (before, false)));
        }
    }
    let mut dominators = vec![None; exit + 1];
    dominators[exit] = Some(exit);
    let mut is_changed = true;
    while std::mem::take(&mut is_changed) {
        for &block in order.iter().rev().skip(1) {
            let known = successors[block]
                .iter()
                .copied()
                .filter(|&next| dominators[next].is_some());
            let common = known.reduce(|mut a, mut b| {
                while a != b {
                    let lower = if rank[a] < rank[b] { &mut a } else { &mut b };
                    *lower = dominators[*lower].unwrap_or(exit);
                }
                a
            });
            is_changed |= std::mem::replace(&mut dominators[block], common) != common;
        }
    }
    dominators
}

/// Where a call or a jump goes, past any stub. None where a register decides.
pub(super) fn target_of(layout: &Layout, instruction: &Instruction) -> Option<u64> {
    let mut target = None;
    index::mentions(layout, instruction, |address, how| {
        target = (how == How::Call).then(|| index::resolve(layout, (address, how)).0);
    });
    target
}

/// Whether a jump may leave the function.
pub(super) fn leaves(graph: &Graph, instruction: &Instruction) -> bool {
    instruction.is_jmp_near_indirect()
        || is_jump(instruction) && graph.index_at(instruction.near_branch64()).is_none()
}

fn is_last_call(layout: &Layout, index: &Index, instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Call
        && target_of(layout, instruction).is_some_and(|at| index.never_returns(layout, at))
}

/// Compilers move the unlikely blocks of a function to a cold part, which counts as a function of
/// its own. For a jump into one, this gives the blocks of `graph` to which it may come back. For a
/// tail call it gives None.
pub(super) fn returns_of_cold_part(
    layout: &Layout,
    index: &Index,
    graph: &Graph,
    target: u64,
) -> Option<Vec<usize>> {
    let part = layout.function_holding(target)?;
    let start = graph.instructions.first()?.ip();
    let inside = |address: u64| graph.index_at(address).filter(|_| address != start);
    let mut mentions = index.outlines[part].mentions.iter();
    if !mentions.any(|&(address, how)| how == How::Call && inside(address).is_some()) {
        return (!index.outlines[part].may_return).then(Vec::new);
    }
    let cold = graph.graph_at(target)?;
    let mut pending = vec![cold.index_at(target)?];
    let (mut seen, mut returns) = (vec![false; cold.instructions.len()], Vec::new());
    while let Some(at) = pending.pop() {
        let Some(instruction) = cold
            .instructions
            .get(at)
            .filter(|_| !std::mem::replace(&mut seen[at], true))
        else {
            continue;
        };
        if is_jump(instruction) && instruction.op0_kind() == OpKind::NearBranch64 {
            pending.extend(cold.index_at(instruction.near_branch64()));
            returns.extend(inside(instruction.near_branch64()).map(|back| graph.block_of(back)));
        }
        if falls_through(instruction) && !is_last_call(layout, index, instruction) {
            pending.push(at + 1);
        }
    }
    Some(returns)
}

/// Move the blocks of each loop together, so that the loop settles before the code after it runs.
/// `order` has each block before those that it leads to, but for loops. Gives each block's place.
fn gather_loops(graph: &Graph, order: &mut [usize]) -> Vec<usize> {
    let (mut rank, mut predecessors) = (vec![0; order.len()], vec![Vec::new(); order.len()]);
    for (position, &block) in order.iter().enumerate() {
        rank[block] = position;
        (graph.blocks[block].successors.iter()).for_each(|&next| predecessors[next].push(block));
    }
    let mut loop_of = vec![usize::MAX; order.len()];
    for first in (0..order.len()).rev() {
        let (mut pending, mut last) = (vec![order[first]], first);
        while let Some(block) = pending.pop() {
            if rank[block] >= first && std::mem::replace(&mut loop_of[block], first) != first {
                last = last.max(rank[block]);
                pending.extend(&predecessors[block]);
            }
        }
        order[first..=last].sort_by_key(|&block| loop_of[block] != first);
        (first..=last).for_each(|position| rank[order[position]] = position);
    }
    rank
}
