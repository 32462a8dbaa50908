//! What a program does with an address that it takes. Assembly keeps tables among its code, and
//! only their use tells them from functions.

use iced_x86::{FlowControl, Instruction, Mnemonic, Register};
use rustc_hash::FxHashSet;

use super::transfer::{ARGUMENTS, Place, SCRATCH, Transfer};
use crate::decode::operand::{Address, is_write};
use crate::decode::{falls_through, is_jump};
use crate::recover::Program;

/// These keep the time linear in the size of the code.
const MOST_STEPS: usize = 2000;
const DEEPEST_CALL: u8 = 3;

/// A later kind overrules an earlier one.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PointerUse {
    /// It is only handed to a function that cannot be seen, which may read it or call it.
    Passed,
    /// It is called, returned, or stored as dispatch tables are filled.
    Kept,
    /// Memory is read at this distance from it.
    Read(u64),
}

/// Follows the address that the instruction at an index of a function takes.
pub(crate) fn pointer_use(program: &Program, code: &[Instruction], index: usize) -> PointerUse {
    let holders = transfer(&code[index]).writes;
    follow(program, code, (index + 1, holders), 0).unwrap_or(PointerUse::Kept)
}

fn transfer(instruction: &Instruction) -> Transfer {
    let is_stack = |address: &Address| matches!(address.base, Register::RSP | Register::RBP);
    Transfer::of(instruction, Some(Address::of(instruction)).filter(is_stack))
}

/// The index of an instruction, and the places that hold the address before it.
type Step = (usize, Vec<Place>);

/// None if nothing is done with the address.
fn follow(program: &Program, code: &[Instruction], start: Step, depth: u8) -> Option<PointerUse> {
    use FlowControl::{IndirectBranch, IndirectCall, Next, Return};
    let (mut pending, mut visited, mut found) = (vec![start], FxHashSet::default(), None);
    while let Some((index, mut holders)) = pending.pop().filter(|_| visited.len() < MOST_STEPS) {
        if index == code.len() || holders.is_empty() || !visited.insert(index) {
            continue;
        }
        let (instruction, flow) = (&code[index], code[index].flow_control());
        let transfer = transfer(instruction);
        let holds = |register| holders.contains(&Place::Register(register));
        let is_input = transfer.reads.iter().any(|place| holders.contains(place));
        let is_base =
            holds(instruction.memory_base().full_register()) || holds(instruction.memory_index());
        let is_called = matches!(flow, IndirectCall | IndirectBranch);
        if is_base && !matches!(instruction.mnemonic(), Mnemonic::Lea | Mnemonic::Nop) {
            return Some(PointerUse::Read(instruction.memory_displacement64()));
        } else if is_input && (is_called || transfer.memory.is_some_and(is_write)) {
            found = found.max(Some(PointerUse::Kept));
        }
        let target = instruction.near_branch_target();
        let inside = code.binary_search_by_key(&target, Instruction::ip).ok();
        if let Some(next) = inside.filter(|_| is_jump(instruction)) {
            pending.push((next, holders.clone()));
        } else if !matches!(flow, Next | Return) && ARGUMENTS.into_iter().any(holds) {
            let mut arguments = ARGUMENTS.map(Place::Register).to_vec();
            arguments.retain(|place| holders.contains(place));
            let callee = program.function_at(target).filter(|_| depth < DEEPEST_CALL);
            let callee = callee.map(|callee| program.instructions(&(target..callee.end)));
            let follow = |code: Vec<_>| follow(program, &code, (0, arguments), depth + 1);
            found = found.max(callee.map_or(Some(PointerUse::Passed), follow));
        }
        if instruction.mnemonic() == Mnemonic::Call {
            holders.retain(|place| !SCRATCH.map(Place::Register).contains(place));
        }
        holders.retain(|place| !transfer.writes.contains(place));
        holders.extend((transfer.writes.iter()).filter(|&&to| is_input && to != Place::Flags));
        pending.extend(falls_through(instruction).then_some((index + 1, holders)));
    }
    found
}
