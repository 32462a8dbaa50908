//! Look-ups by address, for samples, call sites and the profiler's analyses.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use iced_x86::Instruction;
use rayon::prelude::*;

use super::binary::Binary;
use super::function::{Function, Selector};
use crate::decode::{self, Width, work};
use crate::error::Result;
use crate::flow::Graph;
use crate::formats::{Extent, FileOffset, Kind};
use crate::recover::{Program, holder};
use crate::{hint, lint};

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

/// A control-flow graph that borrows nothing from its file.
pub struct ControlFlow {
    /// In address order.
    pub instructions: Vec<Instruction>,
    /// Each block's instructions and successors, as indexes. The first is the entry.
    pub blocks: Vec<(Range<usize>, Vec<usize>)>,
}

impl Binary {
    pub fn locate(&self, offsets: &[FileOffset]) -> Result<Vec<Option<Location>>> {
        self.with_kept_program(|program| locate(program, offsets))
    }

    pub fn function_at(&self, address: u64) -> Result<Option<Function>> {
        self.with_kept_program(|p| Some(Function::new(p, p.function_at(address)?)))
    }

    pub fn code_between(&self, start: u64, end: u64) -> Result<Vec<u8>> {
        self.with_kept_program(|program| program.image.code_between(start, end).to_vec())
    }

    pub fn entry_offsets(&self, selector: &Selector) -> Result<Vec<FileOffset>> {
        self.with_kept_program(|program| {
            let offset = |f: &Extent| program.region_of(f).offset_of(f.start);
            Vec::from_iter(selector.functions(program).into_iter().map(offset))
        })
    }

    /// The address of a symbol in the code, whatever its type.
    pub fn label(&self, name: &str) -> Result<Option<u64>> {
        self.with_kept_program(|p| Some(p.symbols.all().iter().find(|s| s.name.is(name))?.address))
    }

    /// What the function at each address probably is, if it has no name. Ask for all at once,
    /// since a call may take a pass over the file's code. Unlinked code gets none.
    pub fn hints(&self, addresses: &[u64]) -> Result<Vec<Option<String>>> {
        if addresses.is_empty() || matches!(self.facts.kind, Kind::Archive | Kind::Relocatable) {
            return Ok(vec![None; addresses.len()]);
        }
        self.with_kept_program(|p| (self.contents()).read_in_passing(|| hint::hints(p, addresses)))
    }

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
    let widest = |block| decode::widest(graph.block(block));
    let widths: Vec<_> = (0..graph.blocks.len()).map(widest).collect();
    let spin_loops = lint::spin_loops(&graph);
    for location in locations {
        location.function = Some(Arc::clone(&function));
        let Some(index) = graph.index_at(location.address) else {
            continue;
        };
        let block = graph.block_of(index);
        // A sample in a string instruction lands on it, or on the next one as it finishes.
        let first = (graph.blocks[block].instructions.start).max(index.saturating_sub(1));
        if !graph.instructions[first..=index].iter().any(is_repeated) {
            location.block_width = widths[block];
            location.is_packed =
                widths[block] == Width::Scalar && work::is_packed(graph.block(block));
        }
        let spin = spin_loops.iter().find(|spin| spin.blocks.contains(&block));
        location.spin = spin.map(|spin| spin.rule);
    }
}

fn is_repeated(instruction: &Instruction) -> bool {
    instruction.is_string_instruction()
        && (instruction.has_rep_prefix() || instruction.has_repne_prefix())
}
