//! How wide a basic block is.

use avxkit_core::{Width, is_heavy_operation, is_packed, license, width};
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction};

const LONGEST_INSTRUCTION: usize = 15;

#[derive(Clone, Copy, Debug, Default)]
pub struct Block {
    pub width: Width,
    pub license: u8,
    pub wide: u32,
    pub instructions: u32,
    /// It is not wide, but works on whole 128-bit vectors.
    pub is_packed: bool,
}

impl Block {
    pub fn of(instructions: &[Instruction]) -> Self {
        let mut block = Block::default();
        for instruction in instructions {
            let width = width(instruction);
            block.instructions += 1;
            if width != Width::Scalar {
                block.wide += 1;
                block.width = block.width.max(width);
                block.license =
                    (block.license).max(license(width, is_heavy_operation(instruction)));
            }
        }
        block.is_packed = block.wide == 0 && is_packed(instructions);
        block
    }

    pub fn around(code: &[u8], at: usize) -> Option<Self> {
        Some(Block::of(&Block::instructions_around(code, at)?))
    }

    /// The block of the instruction at `code[at]`, where nothing says where functions start.
    pub(crate) fn instructions_around(code: &[u8], at: usize) -> Option<Vec<Instruction>> {
        // Zeros decode, but they are memory that has been cleared or not yet written.
        if code.get(at..at + 2)? == [0, 0] {
            return None;
        }
        // Decoding from a wrong byte soon falls into step, so some early start arrives at `at`.
        let mut starts = (0..at.min(LONGEST_INSTRUCTION)).chain([at]);
        let (all, index) = starts.find_map(|start| {
            let bytes = &code[start..];
            let decoder = Decoder::with_ip(64, bytes, start as u64, DecoderOptions::NONE);
            let all: Vec<_> = decoder.into_iter().collect();
            let index = all
                .binary_search_by_key(&(at as u64), Instruction::ip)
                .ok()?;
            Some((all, index))
        })?;
        if all[index].is_invalid() {
            return None;
        }
        let jumps = all.iter().filter(|instruction| ends_block(instruction));
        let targets: Vec<_> = jumps.map(Instruction::near_branch_target).collect();
        let starts_block = |&i: &usize| ends_block(&all[i - 1]) || targets.contains(&all[i].ip());
        let first = (1..=index).rev().find(starts_block).unwrap_or(0);
        let end = (index + 1..all.len())
            .find(starts_block)
            .unwrap_or(all.len());
        // As in files, a sample on or just after `rep movsb` is that instruction's alone.
        let last_two = &all[first.max(index.saturating_sub(1))..=index];
        let is_repeated = |i: &Instruction| i.is_string_instruction() && i.has_rep_prefix();
        Some(match last_two.iter().any(is_repeated) {
            true => Vec::new(),
            false => all[first..end].to_vec(),
        })
    }
}

fn ends_block(instruction: &Instruction) -> bool {
    use FlowControl::{Call, IndirectCall, Next};
    !matches!(instruction.flow_control(), Next | Call | IndirectCall)
}
