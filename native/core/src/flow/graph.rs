//! A decoded function, in basic blocks.

use std::ops::Range;

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind};

use crate::bounds::Extent;
use crate::callee::Callee;
use crate::loops::{self, Loop};
use crate::program::Program;

pub(crate) struct Block {
    /// Indexes into `Body::instructions`.
    pub instructions: Range<usize>,
    /// Indexes into `Body::blocks`. A return, an indirect jump or a jump out of the function adds
    /// none.
    pub successors: Vec<usize>,
}

pub(crate) struct Body<'p> {
    program: &'p Program<'p>,
    extent: Extent,
    /// In address order.
    pub instructions: Vec<Instruction>,
    /// In address order, so the first is the entry. A call does not end a block.
    pub blocks: Vec<Block>,
}

impl<'p> Body<'p> {
    pub fn new(program: &'p Program<'p>, function: &Extent) -> Self {
        let mut instructions = Vec::new();
        program.decode(function, |instruction, _| instructions.push(*instruction));
        let mut body = Body {
            program,
            extent: function.clone(),
            instructions,
            blocks: Vec::new(),
        };
        body.blocks = body.find_blocks();
        body
    }

    fn find_blocks(&self) -> Vec<Block> {
        let mut starts = vec![0, self.instructions.len()];
        for (index, instruction) in self.instructions.iter().enumerate() {
            let target = self.jump_target(instruction);
            if is_jump(instruction) || !falls_through(instruction) {
                starts.push(index + 1);
            }
            starts.extend(target);
        }
        starts.sort_unstable();
        starts.dedup();
        let block = |bounds: &[usize]| {
            let last = &self.instructions[bounds[1] - 1];
            let next =
                (falls_through(last) && bounds[1] < self.instructions.len()).then_some(bounds[1]);
            let successors = next.into_iter().chain(self.jump_target(last));
            let mut successors: Vec<_> =
                (successors.filter_map(|i| starts.binary_search(&i).ok())).collect();
            successors.dedup();
            Block {
                instructions: bounds[0]..bounds[1],
                successors,
            }
        };
        starts.windows(2).map(block).collect()
    }

    fn jump_target(&self, instruction: &Instruction) -> Option<usize> {
        let is_direct = is_jump(instruction) && instruction.op0_kind() == OpKind::NearBranch64;
        is_direct.then(|| self.index_at(instruction.near_branch64()))?
    }

    /// The index of the instruction that holds an address.
    pub fn index_at(&self, address: u64) -> Option<usize> {
        let index = self
            .instructions
            .partition_point(|i| i.next_ip() <= address);
        (self.instructions.get(index)?.ip() <= address).then_some(index)
    }

    /// The index of the block that holds an instruction.
    pub fn block_of(&self, instruction: usize) -> usize {
        (self.blocks).partition_point(|block| block.instructions.end <= instruction)
    }

    pub fn block(&self, index: usize) -> &[Instruction] {
        &self.instructions[self.blocks[index].instructions.clone()]
    }

    /// Where a call, or a jump out of the function, goes. None where a register decides.
    pub fn callee(&self, instruction: &Instruction) -> Option<Callee<'p>> {
        let stays = is_jump(instruction) && self.extent.contains(&instruction.near_branch_target());
        (!stays).then(|| self.program.callee(instruction))?
    }

    /// The function of the same file that holds an address.
    pub fn body_at(&self, address: u64) -> Option<Body<'p>> {
        Some(Body::new(self.program, self.program.function_at(address)?))
    }

    pub fn loops(&self) -> Vec<Loop> {
        loops::find(&self.blocks)
    }
}

fn is_jump(instruction: &Instruction) -> bool {
    use FlowControl::{ConditionalBranch, UnconditionalBranch};
    matches!(
        instruction.flow_control(),
        ConditionalBranch | UnconditionalBranch
    ) || instruction.mnemonic() == Mnemonic::Xbegin
}

pub(crate) fn falls_through(instruction: &Instruction) -> bool {
    use FlowControl::{Exception, IndirectBranch, Return, UnconditionalBranch};
    let flow = instruction.flow_control();
    !matches!(
        flow,
        UnconditionalBranch | IndirectBranch | Return | Exception
    ) && !matches!(instruction.mnemonic(), Mnemonic::Int3 | Mnemonic::Hlt)
}
