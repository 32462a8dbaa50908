//! A function's control-flow graph.

use std::ops::Range;

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind};

use super::callee::Callee;
use super::jump_table;
use crate::formats::Extent;
use crate::recover::Program;

/// For each instruction. Jump tables past this are left unread, which keeps the graph linear.
const MOST_EDGES: usize = 64;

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
        let mut graph = Graph {
            program,
            extent: function.clone(),
            instructions: program.instructions(function),
            blocks: Vec::new(),
        };
        graph.blocks = graph.find_blocks();
        graph
    }

    fn find_blocks(&self) -> Vec<Block> {
        let count = self.instructions.len();
        let mut starts = vec![0, count];
        // From the index of each jump to those of its targets, in order.
        let mut edges = Vec::new();
        for (index, instruction) in self.instructions.iter().enumerate() {
            if is_jump(instruction) || !falls_through(instruction) {
                starts.push(index + 1);
            }
            if is_jump(instruction) && instruction.op0_kind() == OpKind::NearBranch64 {
                edges.extend((self.index_at(instruction.near_branch64())).map(|to| (index, to)));
            } else if instruction.is_jmp_near_indirect() && edges.len() < MOST_EDGES * count {
                edges.extend(self.cases(index).into_iter().map(|case| (index, case)));
            }
        }
        starts.extend(edges.iter().map(|&(_, to)| to));
        starts.sort_unstable();
        starts.dedup();
        let mut edges = edges.into_iter().peekable();
        let block = |bounds: &[usize]| {
            let (first, end) = (bounds[0], bounds[1]);
            let next = (falls_through(&self.instructions[end - 1]) && end < count).then_some(end);
            let jumps = std::iter::from_fn(|| edges.next_if(|&(from, _)| from < end));
            let targets = next.into_iter().chain(jumps.map(|(_, to)| to));
            let mut successors: Vec<_> =
                (targets.filter_map(|to| starts.binary_search(&to).ok())).collect();
            successors.dedup();
            Block {
                instructions: first..end,
                successors,
            }
        };
        starts.windows(2).map(block).collect()
    }

    /// The instructions of this function that an indirect jump reaches through its table.
    fn cases(&self, jump: usize) -> Vec<usize> {
        let cases = jump_table::cases(&self.program.image, &self.instructions[..=jump]);
        let starting_at = |case| (self.instructions).binary_search_by_key(case, Instruction::ip);
        let mut inside: Vec<_> = cases.iter().flatten().flat_map(starting_at).collect();
        inside.sort_unstable();
        inside
    }

    /// The index of the instruction that holds an address.
    pub fn index_at(&self, address: u64) -> Option<usize> {
        let index = (self.instructions).partition_point(|i| i.next_ip() <= address);
        (self.instructions.get(index)?.ip() <= address).then_some(index)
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
}

/// Indirect jumps aside.
pub(crate) fn is_jump(instruction: &Instruction) -> bool {
    use FlowControl::{ConditionalBranch, UnconditionalBranch};
    let flow = instruction.flow_control();
    matches!(flow, ConditionalBranch | UnconditionalBranch)
        || instruction.mnemonic() == Mnemonic::Xbegin
}

pub(crate) fn falls_through(instruction: &Instruction) -> bool {
    use FlowControl::{Exception, IndirectBranch, Return, UnconditionalBranch};
    match instruction.flow_control() {
        UnconditionalBranch | IndirectBranch | Return | Exception => false,
        _ => !matches!(instruction.mnemonic(), Mnemonic::Int3 | Mnemonic::Hlt),
    }
}
