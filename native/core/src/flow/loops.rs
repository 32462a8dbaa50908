//! The loops among a function's basic blocks.

use std::ops::Range;

use super::graph::{Block, Graph};

/// Loops nested deeper than this on average are left out, which keeps the search linear.
const DEEPEST: usize = 64;

impl Graph<'_> {
    /// The sorted blocks of each loop, in the order of their headers. A loop is all the cycles
    /// through one header.
    pub fn loops(&self) -> Vec<Vec<usize>> {
        let blocks = &self.blocks;
        let subtrees = depth_first(blocks);
        let is_under =
            |block: usize, header: usize| subtrees[header].contains(&subtrees[block].start);
        let mut predecessors = vec![Vec::new(); blocks.len()];
        for (index, block) in blocks.iter().enumerate() {
            for &successor in &block.successors {
                predecessors[successor].push(index);
            }
        }
        let mut loops = Vec::new();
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
        let mut has_way = vec![false; self.blocks.len()];
        let mut order = Vec::new();
        let mut stack = Vec::from_iter(self.blocks.first().map(|_| (0, false)));
        while let Some((block, is_leaving)) = stack.pop() {
            if is_leaving {
                order.push(block);
            } else if !std::mem::replace(&mut has_way[block], true) {
                stack.push((block, true));
                stack.extend(
                    self.blocks[block]
                        .successors
                        .iter()
                        .map(|&next| (next, false)),
                );
            }
        }
        order.reverse();
        order.extend((0..self.blocks.len()).filter(|&block| !has_way[block]));
        (order, has_way)
    }
}

/// For each block, the visiting numbers of itself and of all that was first reached through it.
fn depth_first(blocks: &[Block]) -> Vec<Range<usize>> {
    let mut subtrees = vec![0..0; blocks.len()];
    let mut visited = 0;
    // Every block is a root in turn, since landing pads and some cases have no known predecessor.
    let mut stack: Vec<_> = (0..blocks.len()).rev().map(|root| (root, false)).collect();
    while let Some((block, is_leaving)) = stack.pop() {
        if is_leaving {
            subtrees[block].end = visited;
        } else if subtrees[block].is_empty() {
            subtrees[block] = visited..usize::MAX;
            visited += 1;
            stack.push((block, true));
            stack.extend(blocks[block].successors.iter().map(|&next| (next, false)));
        }
    }
    subtrees
}
