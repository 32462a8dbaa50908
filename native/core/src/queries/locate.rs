//! Look-ups by address, for samples and call sites.

use std::collections::BTreeMap;
use std::sync::Arc;

use iced_x86::{Instruction, Mnemonic, OpKind};
use rayon::prelude::*;

use crate::body::Body;
use crate::bounds::{Extent, holder};
use crate::classify::{self, Width};
use crate::elf::FileOffset;
use crate::function::Function;
use crate::lint;
use crate::program::Program;
use crate::query::Query;

#[derive(Clone, Debug, Default)]
pub struct Location {
    pub address: u64,
    pub function: Option<Arc<Function>>,
    pub block_width: Width,
    /// The lint rule of the spin loop that holds the address.
    pub spin: Option<&'static str>,
}

#[derive(Debug)]
pub struct Call {
    pub address: u64,
    pub size: u64,
    /// Where a direct call goes, which may be a PLT stub.
    pub target: Option<u64>,
    pub target_symbol: Option<String>,
}

pub(crate) fn locate(program: &Program, offsets: &[FileOffset]) -> Vec<Option<Location>> {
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
    let body = Body::new(program, extent);
    let widest = |block| body.block(block).iter().map(classify::width).max();
    let widths: Vec<_> = (0..body.blocks.len()).filter_map(widest).collect();
    let spin_loops = lint::spin_loops(program, &body);
    for location in locations {
        location.function = Some(Arc::clone(&function));
        let Some(index) = body.index_at(location.address) else {
            continue;
        };
        let block = body.block_of(index);
        // A sample in a string instruction lands on it, or on the next one as it finishes.
        let first = index
            .saturating_sub(1)
            .max(body.blocks[block].instructions.start);
        if !body.instructions[first..=index].iter().any(is_repeated) {
            location.block_width = widths[block];
        }
        let spin = spin_loops.iter().find(|spin| spin.blocks.contains(&block));
        location.spin = spin.map(|spin| spin.rule);
    }
}

fn is_repeated(instruction: &Instruction) -> bool {
    instruction.is_string_instruction()
        && (instruction.has_rep_prefix() || instruction.has_repne_prefix())
}

pub(crate) fn entry_offsets(program: &Program, query: &Query) -> Vec<FileOffset> {
    let offset = |function: &Extent| {
        let region = program.region_of(function);
        FileOffset(region.offset.0 + (function.start - region.address))
    };
    query.functions(program).map(offset).collect()
}

pub(crate) fn call_ending_at(program: &Program, address: u64) -> Option<Call> {
    let mut call = None;
    program.decode(
        program.function_at(address.checked_sub(1)?)?,
        |instruction, _| {
            if instruction.next_ip() == address && instruction.mnemonic() == Mnemonic::Call {
                call = Some(*instruction);
            }
        },
    );
    let call = call?;
    let symbol = program.callee(&call).and_then(|callee| callee.symbol);
    Some(Call {
        address: call.ip(),
        size: call.len() as u64,
        target: (call.op0_kind() == OpKind::NearBranch64).then(|| call.near_branch64()),
        target_symbol: symbol.map(str::to_owned),
    })
}
