//! A function's instructions and blocks, for the profiler's analyses.

use std::ops::Range;

use iced_x86::Instruction;
use rayon::prelude::*;

use super::binary::Binary;
use super::function::Function;
use crate::decode::Width;
use crate::error::Result;
use crate::flow::Graph;

/// A control-flow graph that borrows nothing from its file.
pub struct ControlFlow {
    /// In address order.
    pub instructions: Vec<Instruction>,
    /// Each block's instructions and successors, as indexes. The first is the entry.
    pub blocks: Vec<(Range<usize>, Vec<usize>)>,
}

impl Binary {
    /// The bounds of the function that holds an address.
    pub fn extent_at(&self, address: u64) -> Result<Option<Range<u64>>> {
        self.with_kept_program(|program| program.function_at(address).cloned())
    }

    pub fn control_flow_at(&self, address: u64) -> Result<Option<ControlFlow>> {
        self.with_kept_program(|program| {
            let graph = Graph::new(program, program.function_at(address)?);
            let blocks = graph.blocks.into_iter();
            Some(ControlFlow {
                blocks: blocks.map(|b| (b.instructions, b.successors)).collect(),
                instructions: graph.instructions,
            })
        })
    }

    pub fn wide_functions(&self) -> Result<Vec<Function>> {
        self.with_kept_program(|program| {
            (program.functions.par_iter().zip(&program.baseline))
                .filter(|(_, baseline)| baseline.is_none())
                .map(|(extent, _)| Function::new(program, extent))
                .filter(|function| function.tally.width != Width::Scalar)
                .collect()
        })
    }
}
