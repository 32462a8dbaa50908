//! The shape of a function: in which order to run its blocks, where the sides of a branch meet
//! again, and where a cold part comes back.

use std::cell::OnceCell;
use std::collections::BTreeSet;

use iced_x86::{FlowControl, Instruction, Mnemonic};

use super::conventions::PRINTERS;
use super::index::{self, How, Index, Outline};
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
        let has_way = graph.reached_from(Vec::from_iter(0..graph.blocks.len().min(1)), |_, _| true);
        let is_padding = |i: &Instruction| matches!(i.mnemonic(), Mnemonic::Nop | Mnemonic::Int3);
        let mut strays = Vec::from_iter(0..has_way.len());
        strays.retain(|&block| !has_way[block] && !graph.block(block).iter().all(is_padding));
        // Code with a call or a return may be a routine that is found by its offset.
        let may_be_routine = |i| graph.callee(i).is_some() || i.mnemonic() == Mnemonic::Ret;
        let has_dead_code = index.outlines[function].may_have_dead_code
            && !graph.blocks_of(&strays).any(may_be_routine)
            && (index.users(extent.start + 1..extent.end)).all(|(_, how)| how == How::Call);
        strays.retain(|_| !has_dead_code);
        for block in 0..graph.blocks.len() {
            if has_last_call(layout, index, graph.block(block)) {
                graph.blocks[block].successors.clear();
            }
        }
        let (order, rank) = graph.forward_order();
        Body {
            layout,
            index,
            function,
            rank,
            graph,
            order,
            strays,
            has_dead_code,
            routes: OnceCell::new(),
        }
    }

    pub fn routes(&self) -> &Routes {
        self.routes.get_or_init(|| {
            let onward = |block: usize| {
                let exit = self.returns_from(block).then_some(self.order.len());
                [&self.graph.blocks[block].successors, exit.as_slice()].concat()
            };
            let successors: Vec<_> = (0..self.order.len()).map(onward).collect();
            Routes {
                meetings: post_dominators(&successors),
                successors,
            }
        })
    }

    /// Whether a block may end in a return, or in a tail call that returns.
    fn returns_from(&self, block: usize) -> bool {
        use FlowControl::{IndirectBranch, Return};
        let (layout, index, graph) = (self.layout, self.index, &self.graph);
        let returns = |last: &Instruction| match last.near_branch64() {
            at if is_jump(last) && graph.index_at(at).is_none() => {
                self.returns_of_cold_part(at).is_none() && !index.never_returns(layout, at)
            }
            _ if !graph.blocks[block].successors.is_empty() => false,
            _ => matches!(last.flow_control(), Return | IndirectBranch),
        };
        let code = graph.block(block);
        code.last().is_some_and(returns) && !has_last_call(layout, index, code)
    }

    /// Compilers move the unlikely blocks of a function to a cold part, which counts as a function
    /// of its own. For a jump into one, this gives the blocks to which it may come back. For a tail
    /// call it gives None.
    pub fn returns_of_cold_part(&self, target: u64) -> Option<Vec<usize>> {
        let (layout, index, graph) = (self.layout, self.index, &self.graph);
        let part = &index.outlines[layout.function_holding(target)?];
        let inside = |at: u64| self.block_at(at).filter(|_| at != graph.extent.start);
        if !part.named(How::Call).any(|at| inside(at).is_some()) {
            return (!part.may_return).then(Vec::new);
        }
        let cold = graph.graph_at(target)?;
        let mut pending = vec![cold.index_at(target)?];
        let (mut seen, mut returns) = (BTreeSet::from([cold.instructions.len()]), Vec::new());
        while let Some(at) = pending.pop() {
            if seen.insert(at) {
                let instruction = &cold.instructions[at];
                if is_jump(instruction) {
                    let next = instruction.near_branch64();
                    pending.extend(cold.index_at(next));
                    returns.extend(inside(next));
                }
                let ends = has_last_call(layout, index, &[*instruction]);
                pending.extend((falls_through(instruction) && !ends).then_some(at + 1));
            }
        }
        Some(returns)
    }

    pub fn block_at(&self, address: u64) -> Option<usize> {
        Some(self.graph.block_of(self.graph.index_at(address)?))
    }

    /// The blocks that other functions jump to, as assembly may. A cold part's jumps back are not
    /// such.
    pub fn side_entries(&self) -> impl Iterator<Item = usize> {
        let own = self.index.outlines[self.function].mentions.iter();
        let named = own.filter_map(|&(at, _)| self.layout.function_holding(at));
        (1..self.graph.blocks.len()).filter(move |&block| {
            let start = self.graph.block(block)[0].ip();
            (self.index.users_of(start, How::Call)).any(|other| named.clone().all(|f| f != other))
        })
    }

    /// Whether one side of a check may be a refusal to go on, as in `if (!has_avx2) log(FATAL)`. Up
    /// to where the sides meet, it makes a call that may not return, and the other side makes none.
    pub fn may_refuse(&self, side: usize, other: usize, meeting: usize) -> bool {
        let (layout, graph) = (self.layout, &self.graph);
        let mut seen = BTreeSet::from([meeting]);
        let [own, others] = [side, other].map(|start| {
            let (mut pending, mut targets) = (vec![start], BTreeSet::new());
            while let Some(block) = pending.pop() {
                if seen.insert(block) {
                    let code = graph.block(block).iter();
                    let calls = code.filter(|i| i.mnemonic() == Mnemonic::Call || leaves(graph, i));
                    targets.extend(calls.map(|call| target_of(layout, call)));
                    pending.extend(&graph.blocks[block].successors);
                }
            }
            targets
        });
        let makes_calls = |f: &Outline| f.has_indirect_call || f.named(How::Call).next().is_some();
        let may_end = |&target: &Option<u64>| match target {
            Some(at) if layout.import_at(at).is_some() => !PRINTERS.contains(&layout.name_at(at)),
            _ => (target.and_then(|at| layout.function_holding(at)))
                .is_none_or(|function| makes_calls(&self.index.outlines[function])),
        };
        // A compiler may copy the code after the meeting into both sides.
        others.is_subset(&own) && own.difference(&others).any(may_end)
    }

    /// The block that one which is only a jump leads to, or else the block itself.
    pub fn past_jump(&self, block: usize) -> usize {
        let successors = &self.graph.blocks[block].successors[..];
        match (self.graph.block(block), successors) {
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
    /// Whether one side of a block's branch never leads to the return.
    pub fn may_end(&self, block: usize) -> bool {
        (self.successors[block].iter()).any(|&next| self.meetings[next].is_none())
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
            let known = successors[block].iter().copied();
            let known = known.filter(|&next| dominators[next].is_some());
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

/// Whether some code calls a function that never returns.
fn has_last_call(layout: &Layout, index: &Index, code: &[Instruction]) -> bool {
    let calls = code.iter().filter(|i| i.mnemonic() == Mnemonic::Call);
    (calls.filter_map(|call| target_of(layout, call))).any(|at| index.never_returns(layout, at))
}
