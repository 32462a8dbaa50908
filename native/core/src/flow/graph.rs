//! A function's control-flow graph: its basic blocks, their order, and the loops among them.

use std::ops::Range;

use iced_x86::{Instruction, OpKind};

use super::callee::Callee;
use super::jump_table;
use crate::decode::{falls_through, is_jump};
use crate::formats::{Extent, Image};
use crate::recover::Program;

/// For each instruction. Jump tables past this are left unread, which keeps the graph linear.
const MOST_EDGES: usize = 64;
/// Loops nested deeper than this on average are left out, which keeps the search linear.
const DEEPEST: usize = 64;

pub(crate) struct Block {
    /// Indexes into `Graph::instructions`.
    pub instructions: Range<usize>,
    /// Indexes into `Graph::blocks`. A return or a jump out of the function adds none, and nor
    /// does an indirect jump whose table was not found.
    pub successors: Vec<usize>,
}

pub(crate) struct Graph<'p> {
    pub program: &'p Program<'p>,
    pub extent: Extent,
    /// In address order.
    pub instructions: Vec<Instruction>,
    /// In address order, so the first is the entry. A call does not end a block.
    pub blocks: Vec<Block>,
}

impl<'p> Graph<'p> {
    pub fn new(program: &'p Program<'p>, function: &Extent) -> Self {
        let instructions = program.instructions(function);
        Graph {
            program,
            extent: function.clone(),
            blocks: find_blocks(&program.image, &instructions),
            instructions,
        }
    }

    pub fn index_at(&self, address: u64) -> Option<usize> {
        index_at(&self.instructions, address)
    }

    /// The index of the block that holds an instruction.
    pub fn block_of(&self, instruction: usize) -> usize {
        (self.blocks).partition_point(|block| block.instructions.end <= instruction)
    }

    pub fn block(&self, index: usize) -> &[Instruction] {
        &self.instructions[self.blocks[index].instructions.clone()]
    }

    pub fn blocks_of<'b>(&'b self, blocks: &'b [usize]) -> impl Iterator<Item = &'b Instruction> {
        blocks.iter().flat_map(|&block| self.block(block))
    }

    /// Where a call, or a jump out of the function, goes. None where a register decides.
    pub fn callee(&self, instruction: &Instruction) -> Option<Callee<'p>> {
        let stays = is_jump(instruction) && self.extent.contains(&instruction.near_branch_target());
        (!stays).then(|| self.program.callee(instruction))?
    }

    /// The function of the same file that holds an address.
    pub fn graph_at(&self, address: u64) -> Option<Graph<'p>> {
        Some(Graph::new(self.program, self.program.function_at(address)?))
    }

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
    /// that the entry does not lead to come last. Also gives each block's place in that order.
    pub fn forward_order(&self) -> (Vec<usize>, Vec<usize>) {
        let (subtrees, mut order) = depth_first(&self.blocks);
        let has_way = |block: &usize| subtrees[*block].start < subtrees[0].end;
        order.retain(has_way);
        order.reverse();
        order.extend((0..self.blocks.len()).filter(|block| !has_way(block)));
        let mut ranks = vec![0; order.len()];
        (order.iter().enumerate()).for_each(|(rank, &block)| ranks[block] = rank);
        (order, ranks)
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

/// The index of the instruction that holds an address.
pub(crate) fn index_at(code: &[Instruction], address: u64) -> Option<usize> {
    let index = code.partition_point(|instruction| instruction.next_ip() <= address);
    (code.get(index)?.ip() <= address).then_some(index)
}

fn find_blocks(image: &Image, code: &[Instruction]) -> Vec<Block> {
    let mut starts = vec![0, code.len()];
    // From the index of each jump to those of its targets, in order.
    let mut edges = Vec::new();
    for (index, instruction) in code.iter().enumerate() {
        if is_jump(instruction) || !falls_through(instruction) {
            starts.push(index + 1);
        }
        if is_jump(instruction) && instruction.op0_kind() == OpKind::NearBranch64 {
            edges.extend(index_at(code, instruction.near_branch64()).map(|to| (index, to)));
        } else if instruction.is_jmp_near_indirect() && edges.len() < MOST_EDGES * code.len() {
            let mut cases = jump_table::cases(image, &code[..=index]).unwrap_or_default();
            cases.sort_unstable();
            let starting_at = |case| code.binary_search_by_key(case, Instruction::ip);
            edges.extend(cases.iter().flat_map(starting_at).map(|to| (index, to)));
        }
    }
    starts.extend(edges.iter().map(|&(_, to)| to));
    starts.sort_unstable();
    starts.dedup();
    let mut edges = edges.into_iter().peekable();
    let block = |bounds: &[usize]| {
        let (first, end) = (bounds[0], bounds[1]);
        let next = (falls_through(&code[end - 1]) && end < code.len()).then_some(end);
        let jumps = std::iter::from_fn(|| edges.next_if(|&(from, _)| from < end));
        let targets = next.into_iter().chain(jumps.map(|(_, to)| to));
        let mut successors = Vec::from_iter(targets.flat_map(|to| starts.binary_search(&to)));
        successors.dedup();
        Block {
            instructions: first..end,
            successors,
        }
    };
    starts.windows(2).map(block).collect()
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
