//! Where a basic block ends, in code whose functions are not known.

use iced_x86::FlowControl::{Call, IndirectCall, Next};
use iced_x86::{Decoder, DecoderOptions, Instruction};

pub const LONGEST_INSTRUCTION: usize = 15;

pub fn decoder(code: &[u8], address: u64) -> Decoder<'_> {
    Decoder::with_ip(64, code, address, DecoderOptions::NONE)
}

/// The block of the instruction at `code[at]`, which has this address.
pub fn block_around(code: &[u8], at: usize, address: u64) -> Option<Vec<Instruction>> {
    // Zeros decode, but they are memory that has been cleared or not yet written.
    if code.get(at..at + 2)? == [0, 0] {
        return None;
    }
    // Decoding from a wrong byte soon falls into step, so some early start arrives at `at`.
    let mut starts = (0..at.min(LONGEST_INSTRUCTION)).chain([at]);
    let (all, index) = starts.find_map(|start| {
        let ip = address.wrapping_sub((at - start) as u64);
        let all = Vec::from_iter(decoder(&code[start..], ip));
        let index = all.iter().position(|found| found.ip() == address)?;
        Some((all, index))
    })?;
    if all[index].is_invalid() {
        return None;
    }
    let is_jump = |i: &&Instruction| !matches!(i.flow_control(), Next | Call | IndirectCall);
    let targets = Vec::from_iter(all.iter().filter(is_jump).map(|i| i.near_branch_target()));
    let starts_block = |&i: &usize| is_jump(&&all[i - 1]) || targets.contains(&all[i].ip());
    let first = (1..=index).rev().find(starts_block).unwrap_or(0);
    let end = (index + 1..all.len()).find(starts_block);
    // As in files, a sample on or just after `rep movsb` is that instruction's alone.
    let last_two = &all[first.max(index.saturating_sub(1))..=index];
    if (last_two.iter()).any(|i| i.is_string_instruction() && i.has_rep_prefix()) {
        return Some(Vec::new());
    }
    Some(all[first..end.unwrap_or(all.len())].to_vec())
}
