//! Finds the instructions at which a burst can begin. Only those need breakpoints.

use iced_x86::{Instruction, Mnemonic};

use super::binary::Binary;
use super::locate::has_license;
use crate::error::Result;
use crate::flow::Graph;
use crate::formats::FileOffset;

impl Binary {
    /// In the function that holds an address.
    pub fn burst_sites(&self, address: u64) -> Result<Vec<FileOffset>> {
        Ok(self.graph_at(address)?.iter().flat_map(sites).collect())
    }
}

/// Finds the function's first instruction with a license after each *pause*. A pause is its entry,
/// a call or a scalar loop, since each of those can take any length of time.
fn sites(graph: &Graph) -> Vec<FileOffset> {
    let (count, region) = (graph.blocks.len(), graph.program.region_of(&graph.extent));
    let code = |block: usize| graph.block(block);
    let next = |block: usize| &graph.blocks[block].successors;
    let is_scalar = Vec::from_iter((0..count).map(|block| !code(block).iter().any(has_license)));
    let ends_scalar_loop = |block: usize| {
        let is_scalar_from = |&start: &usize| !is_scalar[start..=block].contains(&false);
        (next(block).iter().filter(|&&start| start <= block)).any(is_scalar_from)
    };
    let is_padding = |i: &Instruction| matches!(i.mnemonic(), Mnemonic::Nop | Mnemonic::Int3);
    // Each block is visited at most twice: once straight after wide code, and once after a pause.
    let mut seen = vec![[false; 2]; count];
    let mut found = Vec::new();
    // Start at unreached blocks too. They are the cases of a jump table that was not found.
    for start in 0..count {
        let is_entry = seen[start] == [false; 2] && !code(start).iter().all(is_padding);
        let mut waiting = Vec::from_iter(is_entry.then_some((start, true)));
        while let Some((block, mut has_paused)) = waiting.pop() {
            if std::mem::replace(&mut seen[block][usize::from(has_paused)], true) {
                continue;
            }
            for instruction in code(block) {
                if has_paused && has_license(instruction) {
                    found.push(instruction.ip());
                    has_paused = false;
                }
                has_paused |= instruction.mnemonic() == Mnemonic::Call;
            }
            has_paused |= ends_scalar_loop(block);
            waiting.extend(next(block).iter().map(|&after| (after, has_paused)));
        }
    }
    found.sort_unstable();
    found.dedup();
    found.into_iter().map(|at| region.offset_of(at)).collect()
}
