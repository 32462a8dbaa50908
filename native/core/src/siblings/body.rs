//! One function's choices, and which of its blocks can follow which in one turn of a loop.

use std::cell::OnceCell;

use iced_x86::Instruction;

use super::choices::{Branch, Choices};
use super::mentions::Mentions;
use crate::decode::{self, Width};
use crate::flow::Graph;

pub(super) struct Body<'p> {
    pub graph: Graph<'p>,
    pub choices: Choices,
    /// Each block's place in forward order. An edge to an earlier block closes a loop.
    ranks: Vec<usize>,
    loops: OnceCell<Vec<Vec<usize>>>,
    reached: Vec<OnceCell<Vec<bool>>>,
}

impl<'p> Body<'p> {
    pub fn new(graph: Graph<'p>, mentions: &Mentions) -> Self {
        let mut ranks = vec![0; graph.blocks.len()];
        for (rank, block) in graph.forward_order().0.into_iter().enumerate() {
            ranks[block] = rank;
        }
        let (choices, reached) = (
            Choices::new(&graph, mentions),
            vec![OnceCell::new(); ranks.len()],
        );
        Body {
            graph,
            choices,
            ranks,
            loops: OnceCell::new(),
            reached,
        }
    }

    /// Whether a way leads from one block to another, or they are the same, with no loop's next turn.
    pub fn leads(&self, from: usize, to: usize) -> bool {
        let reached = self.reached[from].get_or_init(|| {
            let (mut reached, mut pending) = (vec![false; self.ranks.len()], vec![from]);
            while let Some(block) = pending.pop() {
                if !std::mem::replace(&mut reached[block], true) {
                    pending.extend(self.ahead_of(block).flatten());
                }
            }
            reached
        });
        reached[to]
    }

    /// Each successor, or None for one that closes a loop.
    fn ahead_of(&self, block: usize) -> impl Iterator<Item = Option<usize>> {
        let successors = self.graph.blocks[block].successors.iter();
        successors.map(move |&next| (self.ranks[next] > self.ranks[block]).then_some(next))
    }

    /// Which ways out of a branch lead to a block: bit 0 for falling through, and bit 1 for jumping.
    pub fn side(&self, branch: &Branch, block: usize) -> u8 {
        // A conditional jump to another function is in the branch's own block.
        let jumps_out = block == branch.block && self.graph.blocks[block].successors.len() < 2;
        let ways = self.ahead_of(branch.block).enumerate();
        let leading = ways.filter(|(_, first)| first.is_some_and(|first| self.leads(first, block)));
        leading.fold(2 * u8::from(jumps_out), |sides, (way, _)| sides | 1 << way)
    }

    /// Whether only one way out of a branch leads to a block.
    pub fn is_guarded(&self, branch: &Branch, block: usize) -> bool {
        matches!(self.side(branch, block), 1 | 2)
    }

    /// Whether neither block runs after the other, in the same turn of a loop or after that loop.
    pub fn are_exclusive(&self, one: usize, other: usize) -> bool {
        let loops = self.loops.get_or_init(|| self.graph.loops());
        let follows = |first: usize, second: usize| {
            let around = loops
                .iter()
                .filter(|blocks| blocks.contains(&first) && !blocks.contains(&second));
            let mut starts = around.flatten().copied().chain([first]);
            starts.any(|start| self.leads(start, second))
        };
        !follows(one, other) && !follows(other, one)
    }
}

pub(super) fn wide_bits(instructions: &[Instruction]) -> u32 {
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
