//! Which registers carry a function's arguments and results. The others hold leftovers, which must
//! not be followed as answers.

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess};

use super::body::{leaves, target_of};
use super::index::{self, number_of};
use super::layout::Layout;
use super::state::{RAX, RBX, RCX, RDI, RDX, RSI};
use crate::flow::Graph;

/// How many calls deep an argument is followed to where it is read.
const MOST_DEPTH: u32 = 2;

/// The registers of the first arguments, in order. Those of System V include those of Windows.
pub(super) fn argument_registers(layout: &Layout) -> &'static [usize] {
    match layout.is_go {
        true => &[RAX, RBX, RCX, RDI, RSI, 8, 9, 10, 11],
        false => &[RDI, RSI, RDX, RCX, 8, 9],
    }
}

pub(super) fn result_registers(layout: &Layout) -> &'static [usize] {
    match layout.is_go {
        true => &[RAX, RBX, RCX, RDI],
        false => &[RAX, RDX],
    }
}

fn bits(registers: &[usize]) -> u16 {
    registers.iter().map(|number| 1 << number).sum()
}

fn graph_of<'g>(layout: &Layout<'g>, function: usize) -> Graph<'g> {
    Graph::new(layout.program, &layout.program.functions[function])
}

/// A bit for each register that a function may read before it writes it.
pub(super) fn registers_read(layout: &Layout, function: usize) -> u16 {
    read_from(layout, &graph_of(layout, function), 0, 0, MOST_DEPTH)
}

/// A bit for each register that a function may read after its calls of another.
pub(super) fn results_read(layout: &Layout, caller: usize, callee: usize) -> u16 {
    let (graph, start) = (graph_of(layout, caller), layout.start_of(callee));
    let results = bits(result_registers(layout));
    let mut read = 0;
    for (index, instruction) in graph.instructions.iter().enumerate() {
        let is_call = instruction.mnemonic() == Mnemonic::Call;
        // A call through a register may be one of the callee too.
        read |= match target_of(layout, instruction).map_or(is_call, |target| target == start) {
            false => 0,
            true if is_call => read_from(layout, &graph, index + 1, 1 << RAX, 1),
            true => results,
        };
    }
    read & results
}

/// The registers that may be read before they are written, from one instruction on. A return reads
/// those in `returned`.
fn read_from(layout: &Layout, graph: &Graph, first: usize, returned: u16, depth: u32) -> u16 {
    let (mut factory, mut read) = (InstructionInfoFactory::new(), 0);
    let mut seen = vec![0; graph.blocks.len()];
    let mut pending = Vec::from_iter(graph.instructions.get(first).map(|_| (first, u16::MAX)));
    while let Some((start, mut untouched)) = pending.pop() {
        let block = &graph.blocks[graph.block_of(start)];
        for instruction in &graph.instructions[start..block.instructions.end] {
            // Compilers push any register to align the stack.
            let used = factory.info(instruction).used_registers().iter();
            let mut written = 0;
            for used in used.filter(|_| instruction.mnemonic() != Mnemonic::Push) {
                let bit = number_of(used.register()).map_or(0, |number| 1 << number);
                match used.access() {
                    OpAccess::Write | OpAccess::CondWrite => written |= bit,
                    _ => read |= bit & untouched,
                }
            }
            untouched &= !(written | read);
            let is_call = instruction.mnemonic() == Mnemonic::Call;
            if instruction.flow_control() == FlowControl::Return {
                read |= untouched & returned;
            } else if is_call || leaves(graph, instruction) {
                read |= untouched & read_by_callee(layout, instruction, untouched, depth);
                untouched &= if is_call { 0 } else { u16::MAX };
            }
            if untouched == 0 {
                break;
            }
        }
        for &next in &block.successors {
            let new = untouched & !seen[next];
            seen[next] |= new;
            pending.extend((new != 0).then_some((graph.blocks[next].instructions.start, new)));
        }
    }
    read
}

fn read_by_callee(layout: &Layout, instruction: &Instruction, untouched: u16, depth: u32) -> u16 {
    let target = target_of(layout, instruction);
    match target.and_then(|at| layout.function_starting(at)) {
        Some(callee) if index::grows_go_stack(layout.name_at(layout.start_of(callee))) => 0,
        Some(callee) if depth > 0 => read_from(layout, &graph_of(layout, callee), 0, 0, depth - 1),
        Some(_) => bits(argument_registers(layout)),
        // Arguments fill the registers in order, so it has at least those up to the last one set.
        // On Windows, rcx comes before rdx.
        None if instruction.mnemonic() == Mnemonic::Call => {
            let registers = argument_registers(layout);
            let last = registers.iter().rposition(|n| untouched >> n & 1 == 0);
            bits(&registers[..=last.unwrap_or(0)]) | u16::from(last == Some(2)) << RCX
        }
        None => u16::MAX,
    }
}
