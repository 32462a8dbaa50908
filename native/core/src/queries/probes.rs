//! Where to put uprobes so that they fire once for each call of a function, and do it no harm.

use iced_x86::{FlowControl, Instruction, Mnemonic};

use super::binary::Binary;
use crate::decode::Use;
use crate::error::Result;
use crate::flow::{Graph, Mentions, Reading, falls_through, is_jump};
use crate::formats::{Extent, FileOffset};
use crate::recover::Program;

impl Binary {
    /// For the function that starts at `entry`. Empty if no instructions will do.
    pub fn probe_offsets(&self, entry: FileOffset) -> Result<Vec<FileOffset>> {
        let start = self.program()?.image.code_address(entry);
        let graph = start.map(|start| self.graph_at(start)).transpose()?;
        let Some(graph) = graph.flatten().filter(|g| Some(g.extent.start) == start) else {
            return Ok(Vec::new());
        };
        let offset = |site: Instruction| FileOffset(entry.0 + (site.ip() - graph.extent.start));
        Ok(sites(&graph).into_iter().flatten().map(offset).collect())
    }
}

/// The first safe instruction of the entry block, or else every way out.
fn sites(graph: &Graph) -> Option<Vec<Instruction>> {
    let (program, first) = (graph.program, graph.instructions.first()?);
    let starts_with_loop = (graph.blocks.iter()).any(|block| block.successors.contains(&0));
    if !starts_with_loop && is_safe(program, first) {
        return Some(vec![*first]);
    }
    let side_entry = first_side_entry(program, &graph.extent);
    for instruction in graph.block(0) {
        if starts_with_loop || side_entry.is_some_and(|entry| entry <= instruction.ip()) {
            break;
        }
        if is_safe(program, instruction) {
            return Some(vec![*instruction]);
        }
        if instruction.flow_control() != FlowControl::Next {
            break;
        }
    }
    let exits = exits(graph).filter(|_| side_entry.is_none())?;
    (exits.iter().all(|exit| is_safe(program, exit))).then_some(exits)
}

/// The returns and tail calls. None if there may be another way out.
fn exits(graph: &Graph) -> Option<Vec<Instruction>> {
    let last = (graph.instructions.iter()).rfind(|i| i.mnemonic() != Mnemonic::Nop)?;
    let runs_off_the_end = falls_through(last) && last.mnemonic() != Mnemonic::Call;
    if runs_off_the_end || !graph.program.holes(&graph.extent).is_empty() {
        return None;
    }
    let mut exits = Vec::new();
    for instruction in &graph.instructions {
        let target = instruction.near_branch_target();
        let stays = target != 0 && graph.extent.contains(&target);
        match instruction.flow_control() {
            _ if instruction.is_invalid() => return None,
            FlowControl::Return => exits.push(*instruction),
            FlowControl::UnconditionalBranch if !stays => exits.push(*instruction),
            // Only a jump through the GOT is sure to be a tail call.
            FlowControl::IndirectBranch => {
                exits.push(graph.callee(instruction).map(|_| *instruction)?)
            }
            // A subroutine within the function has a `ret` of its own.
            FlowControl::Call if stays && target != graph.extent.start => return None,
            _ if is_jump(instruction) && !stays => return None,
            _ => {}
        }
    }
    Some(exits)
}

/// Where other functions jump into the middle of this one, as glibc's assembly often does.
fn first_side_entry(program: &Program, function: &Extent) -> Option<u64> {
    let inside = function.start + 1..function.end;
    let keep = |at| inside.contains(&at).then_some(at);
    let mentions = Mentions::new(program, Reading::Exact, keep);
    let first = mentions.within(inside).iter().find(|m| m.how >= Use::Jump);
    Some(first?.address)
}

/// Linux 6.1 and 6.16 take some VEX instructions for the jump or nop with the same opcode byte,
/// and emulate that in their place. The program then computes wrong results, with no error.
fn is_safe(program: &Program, instruction: &Instruction) -> bool {
    let bytes = (program.image).code_between(instruction.ip(), instruction.next_ip());
    for (index, byte) in bytes.iter().enumerate() {
        match byte {
            // xchg with r8, which has the opcode of nop.
            0x41 | 0x49 if bytes.get(index + 1) == Some(&0x90) => return false,
            // VEX, EVEX, XOP and REX2.
            0xc4 | 0xc5 | 0x62 | 0x8f | 0xd5 => return false,
            // lock and segments, on which the kernel sets no probe.
            0xf0 | 0x26 | 0x2e | 0x36 | 0x3e => return false,
            // The harmless prefixes.
            0x40..=0x4f | 0x64..=0x67 | 0xf2 | 0xf3 => {}
            _ => break,
        }
    }
    !instruction.is_invalid()
}
