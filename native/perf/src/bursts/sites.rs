//! Finds places: the instructions that can lower a license, and at which a burst can begin.

use std::ops::Range;

use avxkit_core::ControlFlow;
use iced_x86::{Instruction, Mnemonic};

use crate::address::ImageAddress;
use crate::block::Block;

/// A basic block in which the timer caught a thread, and its first instruction with a license.
#[derive(Clone)]
pub struct SampledBlock {
    pub extent: Range<u64>,
    pub site: u64,
}

impl SampledBlock {
    /// The block of `code[at]`, if it can lower a license. Its addresses are relative to `at`.
    pub fn around(code: &[u8], at: usize) -> Option<Self> {
        let block = Block::instructions_around(code, at)?;
        let relative = |address: u64| address.wrapping_sub(at as u64);
        Some(SampledBlock {
            site: relative(block.iter().find(|i| has_license(i))?.ip()),
            extent: relative(block.first()?.ip())..relative(block.last()?.next_ip()),
        })
    }

    pub fn moved_to(&self, address: u64) -> Self {
        let moved = |relative: u64| relative.wrapping_add(address);
        SampledBlock {
            extent: moved(self.extent.start)..moved(self.extent.end),
            site: moved(self.site),
        }
    }
}

fn has_license(instruction: &Instruction) -> bool {
    Block::of(std::slice::from_ref(instruction)).license > 0
}

/// Where a burst can begin in a function: at the first instruction with a license after a *pause*.
/// A pause is the function's entry, a call or a scalar loop, since each can take any length of time.
pub(crate) fn sites(flow: &ControlFlow) -> Vec<ImageAddress> {
    let count = flow.blocks.len();
    let code = |block: usize| &flow.instructions[flow.blocks[block].0.clone()];
    let next = |block: usize| &flow.blocks[block].1;
    let is_scalar: Vec<_> = (0..count)
        .map(|b| Block::of(code(b)).license == 0)
        .collect();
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
                    found.push(ImageAddress(instruction.ip()));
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
    found
}
