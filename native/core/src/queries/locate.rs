//! Look-ups by address, for samples, call sites and the profiler's analyses.

use std::ops::Range;
use std::sync::Arc;

use iced_x86::Instruction;
use rayon::prelude::*;
use rustc_hash::FxHashMap;

use super::binary::Binary;
use crate::decode::{Width, license, widest, width, work};
use crate::error::Result;
use crate::flow::Graph;
use crate::formats::{Extent, FileOffset, Kind};
use crate::function::{Function, Selector};
use crate::recover::Program;
use crate::{hint, lint};

/// A block's width and license, the counts of its wide instructions and of all, and whether it is
/// narrow but works on whole 128-bit vectors.
pub type BlockRow = (&'static str, u8, usize, usize, bool);

pub fn block_row(block: &[Instruction]) -> BlockRow {
    let license = block.iter().map(license_of).max().unwrap_or(0);
    let wide = block.iter().filter(|i| width(i) != Width::Scalar).count();
    let is_packed = wide == 0 && work::is_packed(block);
    (widest(block).name(), license, wide, block.len(), is_packed)
}

fn license_of(instruction: &Instruction) -> u8 {
    license(width(instruction), work::is_heavy_operation(instruction))
}

pub fn has_license(instruction: &Instruction) -> bool {
    license_of(instruction) > 0
}

#[derive(Clone, Debug, Default)]
pub struct Location {
    pub address: u64,
    pub function: Option<Arc<Function>>,
    pub block: BlockRow,
    /// The lint rule of the spin loop that holds the address.
    pub spin: Option<&'static str>,
}

impl Binary {
    pub fn locate(&self, offsets: &[FileOffset]) -> Result<Vec<Option<Location>>> {
        let program = self.program()?;
        let bare = |address| Location {
            address,
            block: block_row(&[]),
            ..Location::default()
        };
        let addresses = offsets.iter().map(|&at| program.image.code_address(at));
        let mut locations: Vec<_> = addresses.map(|address| address.map(bare)).collect();
        let mut by_function: FxHashMap<&Extent, Vec<&mut Location>> = FxHashMap::default();
        for location in locations.iter_mut().flatten() {
            if let Some(function) = program.function_at(location.address) {
                by_function.entry(function).or_default().push(location);
            }
        }
        (by_function.into_par_iter()).for_each(|(extent, some)| describe(program, extent, some));
        Ok(locations)
    }

    pub fn function_at(&self, address: u64) -> Result<Option<Function>> {
        let program = self.program()?;
        Ok((program.function_at(address)).map(|extent| Function::new(program, extent)))
    }

    pub fn code_between(&self, start: u64, end: u64) -> Result<Vec<u8>> {
        Ok(self.program()?.image.code_between(start, end).to_vec())
    }

    pub fn entry_offsets(&self, selector: &Selector) -> Result<Vec<FileOffset>> {
        let program = self.program()?;
        let functions = selector.functions(program).into_iter();
        Ok((functions.map(|f| program.region_of(f).offset_of(f.start))).collect())
    }

    /// The address of a symbol in the code, whatever its type.
    pub fn label(&self, name: &str) -> Result<Option<u64>> {
        let mut symbols = self.program()?.symbols.all().iter();
        Ok(symbols.find(|s| s.name.is(name)).map(|s| s.address))
    }

    /// What the function at each address probably is, if it has no name. Ask for all at once,
    /// since a call may take a pass over the file's code. Unlinked code gets none.
    pub fn hints(&self, addresses: &[u64]) -> Result<Vec<Option<String>>> {
        if addresses.is_empty() || matches!(self.facts.kind, Kind::Archive | Kind::Relocatable) {
            return Ok(vec![None; addresses.len()]);
        }
        let program = self.program()?;
        Ok((self.contents).read_in_passing(|| hint::hints(program, addresses)))
    }

    /// The bounds of the function that holds an address.
    pub fn extent_at(&self, address: u64) -> Result<Option<Range<u64>>> {
        Ok(self.program()?.function_at(address).cloned())
    }
}

fn describe(program: &Program, extent: &Extent, locations: Vec<&mut Location>) {
    let function = Arc::new(Function::new(program, extent));
    let graph = Graph::new(program, extent);
    let mut rows = vec![None; graph.blocks.len()];
    let spins = lint::spin_loops(&graph);
    for location in locations {
        location.function = Some(Arc::clone(&function));
        let Some(index) = graph.index_at(location.address) else {
            continue;
        };
        let block = graph.block_of(index);
        // A sample in a string instruction lands on it, or on the next one as it finishes.
        let first = (graph.blocks[block].instructions.start).max(index.saturating_sub(1));
        if !graph.instructions[first..=index].iter().any(is_repeated) {
            location.block = *rows[block].get_or_insert_with(|| block_row(graph.block(block)));
        }
        let spin = spins.iter().find(|(blocks, _)| blocks.contains(&block));
        location.spin = spin.map(|&(_, rule)| rule);
    }
}

fn is_repeated(instruction: &Instruction) -> bool {
    instruction.is_string_instruction()
        && (instruction.has_rep_prefix() || instruction.has_repne_prefix())
}
