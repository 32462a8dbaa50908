//! Finds the cases of a `switch` that a compiler has turned into a jump through a table.
//!
//! A table counts only if a bounds check gives its length. A guess would add edges that never run.

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind, Register};

use crate::formats::Image;

/// How far before the jump the bounds check may be, and the `lea` that is hoisted out of a loop.
const NEAR: usize = 12;
const FAR: usize = 1024;
const MOST_CASES: u64 = 4096;

/// Where the last of these instructions can go, if it is a jump through a table.
pub(super) fn cases(image: &Image, code: &[Instruction]) -> Option<Vec<u64>> {
    let (jump, before) = code.split_last()?;
    let is_branch = |i: &Instruction| i.flow_control() != FlowControl::Next;
    let straight = before.iter().rev().take(NEAR).position(is_branch)?;
    let (checked, dispatch) = code.split_at(before.len() - straight);
    let is_load = |i: &Instruction| i.memory_index_scale() >= 4 && i.mnemonic() != Mnemonic::Lea;
    let at = dispatch.iter().rposition(is_load)?;
    let load = &dispatch[at];
    let length = checked_length(checked, &dispatch[..at], load.memory_index())?;
    let base = match load.memory_base() {
        Register::None => 0,
        base => address_in(base, &code[..checked.len() + at])?,
    };
    let table = base.wrapping_add(load.memory_displacement64());
    let size = load.memory_index_scale() as usize;
    let entries = image.memory.bytes_from(table)?.get(..size * length)?;
    let adds = |i: &Instruction| i.mnemonic() == Mnemonic::Add;
    let cases: Vec<_> = match size {
        // Position-independent code stores each case's distance from the table, or with MSVC
        // from the start of the image. The base register holds either.
        4 if dispatch[at..].iter().any(adds) => (entries.as_chunks().0.iter())
            .map(|&entry| base.wrapping_add_signed(i32::from_le_bytes(entry).into()))
            .collect(),
        8 if load == jump || load.op0_register() == jump.op0_register() => {
            image.memory.words_from(table).take(length).collect()
        }
        _ => return None,
    };
    (cases.iter().all(|&case| image.is_code(case))).then_some(cases)
}

/// From the `cmp index, last; ja default` that ends `checked`. `moves` may copy the index after it.
fn checked_length(
    checked: &[Instruction],
    moves: &[Instruction],
    index: Register,
) -> Option<usize> {
    let (branch, before) = checked.split_last()?;
    let compare = (before.iter().rev().take(NEAR)).find(|i| i.rflags_modified() != 0)?;
    // A memory operand reads as no register, both here and in the comparison.
    let mut source = index.full_register();
    let is_compared = |register| compare.op0_register().full_register() == register;
    for copy in moves.iter().rev() {
        if writes(copy, source) && !is_compared(source) {
            source = copy.op1_register().full_register();
        }
    }
    let length = match (compare.mnemonic(), branch.mnemonic()) {
        (Mnemonic::Cmp, Mnemonic::Ja) => compare.try_immediate(1).ok()?.checked_add(1)?,
        (Mnemonic::Cmp, Mnemonic::Jae) => compare.try_immediate(1).ok()?,
        _ => return None,
    };
    (is_compared(source) && length <= MOST_CASES).then_some(length as usize)
}

/// The address that a `lea` left in a register. A `pop` on the way belongs to an early return.
fn address_in(register: Register, before: &[Instruction]) -> Option<u64> {
    let mut recent = before.iter().rev().take(FAR);
    let lea = recent.find(|i| writes(i, register) && i.mnemonic() != Mnemonic::Pop)?;
    (lea.mnemonic() == Mnemonic::Lea && lea.is_ip_rel_memory_operand())
        .then(|| lea.ip_rel_memory_address())
}

fn writes(instruction: &Instruction, register: Register) -> bool {
    use Mnemonic::{Cmp, Push, Test};
    instruction.op0_kind() == OpKind::Register
        && instruction.op0_register().full_register() == register
        && !matches!(instruction.mnemonic(), Cmp | Test | Push)
}
