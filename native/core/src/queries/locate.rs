//! Look-ups by address, for samples and call sites.

use std::collections::BTreeMap;
use std::sync::Arc;

use iced_x86::Instruction;
use rayon::prelude::*;

use super::binary::Binary;
use super::function::Function;
use super::selector::Selector;
use crate::decode::{self, Width, xmm};
use crate::error::Result;
use crate::flow::Graph;
use crate::formats::{Extent, FileOffset};
use crate::lint;
use crate::recover::{Program, holder};

#[derive(Clone, Debug, Default)]
pub struct Location {
    pub address: u64,
    pub function: Option<Arc<Function>>,
    pub block_width: Width,
    /// The block is not wide, but works on whole 128-bit vectors.
    pub is_packed: bool,
    /// The lint rule of the spin loop that holds the address.
    pub spin: Option<&'static str>,
}

impl Binary {
    pub fn locate(&self, offsets: &[FileOffset]) -> Result<Vec<Option<Location>>> {
        self.with_kept_program(|program| locate(program, offsets))
    }

    pub fn function_at(&self, address: u64) -> Result<Option<Function>> {
        self.with_kept_program(|program| {
            Some(Function::new(program, program.function_at(address)?))
        })
    }

    pub fn code_between(&self, start: u64, end: u64) -> Result<Vec<u8>> {
        self.with_kept_program(|program| program.image.code_between(start, end).to_vec())
    }

    pub fn entry_offsets(&self, selector: &Selector) -> Result<Vec<FileOffset>> {
        self.with_kept_program(|program| {
            let offset = |function: &Extent| {
                let region = program.region_of(function);
                FileOffset(region.offset.0 + (function.start - region.address))
            };
            selector.functions(program).map(offset).collect()
        })
    }
}

fn locate(program: &Program, offsets: &[FileOffset]) -> Vec<Option<Location>> {
    let bare = |address| Location {
        address,
        ..Location::default()
    };
    let addresses = offsets.iter().map(|&at| program.image.code_address(at));
    let mut locations: Vec<_> = addresses.map(|address| address.map(bare)).collect();
    let mut by_function: BTreeMap<usize, Vec<&mut Location>> = BTreeMap::new();
    for location in locations.iter_mut().flatten() {
        if let Some(index) = holder(&program.functions, location.address) {
            by_function.entry(index).or_default().push(location);
        }
    }
    by_function.into_par_iter().for_each(|(index, locations)| {
        describe(program, &program.functions[index], locations);
    });
    locations
}

fn describe(program: &Program, extent: &Extent, locations: Vec<&mut Location>) {
    let function = Arc::new(Function::new(program, extent));
    let graph = Graph::new(program, extent);
    let widest = |block| graph.block(block).iter().map(decode::width).max();
    let widths: Vec<_> = (0..graph.blocks.len()).filter_map(widest).collect();
    let spin_loops = lint::spin_loops(&graph);
    for location in locations {
        location.function = Some(Arc::clone(&function));
        let Some(index) = graph.index_at(location.address) else {
            continue;
        };
        let block = graph.block_of(index);
        // A sample in a string instruction lands on it, or on the next one as it finishes.
        let first = index
            .saturating_sub(1)
            .max(graph.blocks[block].instructions.start);
        if !graph.instructions[first..=index].iter().any(is_repeated) {
            location.block_width = widths[block];
            location.is_packed =
                widths[block] == Width::Scalar && xmm::is_packed(graph.block(block));
        }
        let spin = spin_loops.iter().find(|spin| spin.blocks.contains(&block));
        location.spin = spin.map(|spin| spin.rule);
    }
}

fn is_repeated(instruction: &Instruction) -> bool {
    instruction.is_string_instruction()
        && (instruction.has_rep_prefix() || instruction.has_repne_prefix())
}
