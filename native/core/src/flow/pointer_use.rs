//! What a program does with an address that it takes. Assembly keeps tables among its code, and
//! only their use tells them from functions.

use iced_x86::{
    FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};
use rustc_hash::FxHashSet;

use crate::recover::Program;

/// These keep the time linear in the size of the code.
const MOST_STEPS: usize = 2000;
const DEEPEST_CALL: usize = 3;
const ARGUMENTS: [Register; 6] = {
    use Register::*;
    [RDI, RSI, RDX, RCX, R8, R9]
};

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum PointerUse {
    /// Memory is read at this distance from it.
    Read(u64),
    /// It is only handed to a function that cannot be seen, which may read it or call it.
    Passed,
    /// It is called, returned, or stored as dispatch tables are filled.
    Kept,
}

/// A register, or a distance from one on the stack.
type Holder = (Register, Option<u64>);

/// Follows the address that the instruction at an index of a function takes.
pub(crate) fn pointer_use(program: &Program, code: &[Instruction], index: usize) -> PointerUse {
    let first = holder(&code[index], 0);
    let found = first.and_then(|first| follow(program, code, index + 1, vec![first], 0));
    found.unwrap_or(PointerUse::Kept)
}

/// None if nothing is done with the address.
fn follow(
    program: &Program,
    code: &[Instruction],
    start: usize,
    holders: Vec<Holder>,
    depth: usize,
) -> Option<PointerUse> {
    let (mut pending, mut visited) = (vec![(start, holders)], FxHashSet::default());
    let mut found = Vec::new();
    while let Some((index, mut holders)) = pending.pop().filter(|_| visited.len() < MOST_STEPS) {
        let Some(instruction) = code
            .get(index)
            .filter(|_| !holders.is_empty() && visited.insert(index))
        else {
            continue;
        };
        found.extend(direct_use(instruction, &holders));
        let (flow, target) = (instruction.flow_control(), instruction.near_branch_target());
        let is_jump = matches!(
            flow,
            FlowControl::ConditionalBranch | FlowControl::UnconditionalBranch
        );
        match code.binary_search_by_key(&target, Instruction::ip) {
            Ok(next) if is_jump => pending.push((next, holders.clone())),
            _ if matches!(flow, FlowControl::Next | FlowControl::Return) => {}
            _ => found.extend(use_by_callee(program, target, &holders, depth)),
        }
        if super::falls_through(instruction) {
            move_holders(instruction, &mut holders);
            pending.push((index + 1, holders));
        }
    }
    found.into_iter().max_by_key(|found| match found {
        PointerUse::Passed => 0,
        PointerUse::Kept => 1,
        PointerUse::Read(_) => 2,
    })
}

fn direct_use(instruction: &Instruction, holders: &[Holder]) -> Option<PointerUse> {
    let is_access = !matches!(instruction.mnemonic(), Mnemonic::Lea | Mnemonic::Nop);
    let is_kept = match instruction.flow_control() {
        FlowControl::IndirectCall | FlowControl::IndirectBranch => is_held(instruction, 0, holders),
        _ => is_copy(instruction, holders) && holder(instruction, 0).is_none(),
    };
    match is_access && is_base(instruction, holders) {
        true => Some(PointerUse::Read(instruction.memory_displacement64())),
        false => is_kept.then_some(PointerUse::Kept),
    }
}

fn use_by_callee(
    program: &Program,
    target: u64,
    holders: &[Holder],
    depth: usize,
) -> Option<PointerUse> {
    let mut arguments = holders.to_vec();
    arguments.retain(|(register, _)| ARGUMENTS.contains(register));
    if arguments.is_empty() {
        return None;
    }
    let Some(callee) = program.function_at(target).filter(|_| depth < DEEPEST_CALL) else {
        return Some(PointerUse::Passed);
    };
    let mut code = Vec::new();
    program.decode(&(target..callee.end), |instruction, _| {
        code.push(*instruction)
    });
    follow(program, &code, 0, arguments, depth + 1)
}

fn move_holders(instruction: &Instruction, holders: &mut Vec<Holder>) {
    let (mnemonic, target) = (instruction.mnemonic(), holder(instruction, 0));
    let is_advanced = matches!(mnemonic, Mnemonic::Add | Mnemonic::Inc);
    let holds_it = is_copy(instruction, holders)
        || is_base(instruction, holders)
        || (is_advanced && is_held(instruction, 0, holders));
    for used in InstructionInfoFactory::new()
        .info(instruction)
        .used_registers()
    {
        if matches!(used.access(), OpAccess::Write | OpAccess::ReadWrite) {
            holders.retain(|&held| held != (used.register().full_register(), None));
        }
    }
    holders.retain(|&held| match mnemonic {
        Mnemonic::Call => held.0 != Register::RAX && !ARGUMENTS.contains(&held.0),
        _ => mnemonic != Mnemonic::Mov || Some(held) != target,
    });
    holders.extend(target.filter(|_| holds_it));
}

fn is_base(instruction: &Instruction, holders: &[Holder]) -> bool {
    let registers = [instruction.memory_base(), instruction.memory_index()];
    registers
        .iter()
        .any(|register| holders.contains(&(register.full_register(), None)))
}

fn is_copy(instruction: &Instruction, holders: &[Holder]) -> bool {
    let is_test = matches!(instruction.mnemonic(), Mnemonic::Cmp | Mnemonic::Test);
    !is_test && (1..instruction.op_count()).any(|operand| is_held(instruction, operand, holders))
}

fn is_held(instruction: &Instruction, operand: u32, holders: &[Holder]) -> bool {
    holder(instruction, operand).is_some_and(|found| holders.contains(&found))
}

fn holder(instruction: &Instruction, operand: u32) -> Option<Holder> {
    let (register, base) = (instruction.op_register(operand), instruction.memory_base());
    match instruction.op_kind(operand) {
        OpKind::Register if register.is_gpr() => Some((register.full_register(), None)),
        OpKind::Memory if matches!(base, Register::RSP | Register::RBP) => {
            Some((base, Some(instruction.memory_displacement64())))
        }
        _ => None,
    }
}
