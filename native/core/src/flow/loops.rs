//! The order of a function's basic blocks, and the loops among them.

use std::ops::Range;

use super::graph::{Block, Graph};

/// Loops nested deeper than this on average are left out, which keeps the search linear.
const DEEPEST: usize = 64;

impl Graph<'_> {
    /// The sorted blocks of each loop, in the order of their headers. A loop is all the cycles
    /// through one header.
    pub fn loops(&self) -> Vec<Vec<usize>> {
        let blocks = &self.blocks;
        let (subtrees, _) = depth_first(blocks);
        let is_under =
            |block: usize, header: usize| subtrees[header].contains(&subtrees[block].start);
        let (predecessors, mut loops) = (self.predecessors(), Vec::new());
        let mut last_header = vec![usize::MAX; blocks.len()];
        let mut room = DEEPEST * blocks.len();
        for header in 0..blocks.len() {
            let inside =
                |block: usize| predecessors[block].iter().filter(|&&p| is_under(p, header));
            let mut pending: Vec<usize> = inside(header).copied().collect();
            if pending.is_empty() || room == 0 {
                continue;
            }
            let mut members = vec![header];
            last_header[header] = header;
            while let Some(block) = pending.pop() {
                if std::mem::replace(&mut last_header[block], header) != header {
                    members.push(block);
                    pending.extend(inside(block));
                }
            }
            members.sort_unstable();
            room = room.saturating_sub(members.len());
            loops.push(members);
        }
        loops
    }

    /// The blocks in reverse postorder, so each before those it leads to, but for loops. Those
    /// that the entry does not lead to come last. Also gives, by block, whether it does.
    pub fn forward_order(&self) -> (Vec<usize>, Vec<bool>) {
        let (subtrees, mut order) = depth_first(&self.blocks);
        let has_way: Vec<_> = (subtrees.iter().map(|tree| tree.start < subtrees[0].end)).collect();
        order.retain(|&block| has_way[block]);
        order.reverse();
        order.extend((0..self.blocks.len()).filter(|&block| !has_way[block]));
        (order, has_way)
    }

    pub fn predecessors(&self) -> Vec<Vec<usize>> {
        let mut predecessors = vec![Vec::new(); self.blocks.len()];
        for (index, block) in self.blocks.iter().enumerate() {
            (block.successors.iter()).for_each(|&next| predecessors[next].push(index));
        }
        predecessors
    }

    /// By block, whether it is one of `blocks`, or edges that `passes` allows lead to it from one.
    pub fn reached_from(
        &self,
        mut blocks: Vec<usize>,
        passes: impl Fn(usize, usize) -> bool,
    ) -> Vec<bool> {
        let mut reached = vec![false; self.blocks.len()];
        while let Some(block) = blocks.pop() {
            if !std::mem::replace(&mut reached[block], true) {
                let successors = self.blocks[block].successors.iter();
                blocks.extend(successors.filter(|&&next| passes(block, next)));
            }
        }
        reached
    }
}

/// For each block, the visiting numbers of itself and of all that was first reached through it.
/// Also the blocks in postorder.
fn depth_first(blocks: &[Block]) -> (Vec<Range<usize>>, Vec<usize>) {
    let mut subtrees = vec![0..0; blocks.len()];
    let (mut visited, mut postorder) = (0, Vec::new());
    // Every block is a root in turn, since landing pads and some cases have no known predecessor.
    let mut stack: Vec<_> = (0..blocks.len()).rev().map(|root| (root, false)).collect();
    while let Some((block, is_leaving)) = stack.pop() {
        if is_leaving {
            subtrees[block].end = visited;
            postorder.push(block);
        } else if subtrees[block].is_empty() {
            subtrees[block] = visited..usize::MAX;
            visited += 1;
            stack.push((block, true));
            stack.extend(blocks[block].successors.iter().map(|&next| (next, false)));
        }
    }
    (subtrees, postorder)
}
