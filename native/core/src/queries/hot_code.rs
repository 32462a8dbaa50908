//! What a profiler asks about code that took much time: why it is no wider, and whether it runs
//! with the upper halves of the vector registers dirty.

use std::collections::{HashSet, VecDeque};

use iced_x86::{FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpKind, Register};

use super::binary::Binary;
use crate::decode::operand::written_registers;
use crate::decode::{self, Width, work};
use crate::error::Result;
use crate::flow::Graph;
use crate::function::Function;
use crate::lint::{cleans, returns_dirty};
use crate::siblings::{Sibling, siblings};

/// How many calls deep, and in how many functions, to look for a missing `vzeroupper`.
const MOST_DEPTH: usize = 3;
const MOST_CALLEES: usize = 256;

/// What a function does that matters to the upper halves of the vector registers.
#[derive(Default)]
pub struct UpperHalves {
    pub has_legacy_sse: bool,
    pub has_vzeroupper: bool,
    pub returns_dirty: bool,
}

/// An innermost loop that does arithmetic, with no ymm or zmm register.
pub struct NarrowLoop {
    /// The start and end of each block.
    pub blocks: Vec<(u64, u64)>,
    pub is_packed: bool,
    pub is_float: bool,
}

impl Binary {
    /// For the code at each address. Ask for all at once, since it takes a pass over the file.
    pub fn siblings(&self, addresses: &[u64]) -> Result<Vec<Vec<Sibling>>> {
        Ok(siblings(self.program()?, addresses))
    }

    /// Those of the function that holds an address.
    pub fn narrow_loops(&self, address: u64) -> Result<Vec<NarrowLoop>> {
        let Some(graph) = self.graph_at(address)? else {
            return Ok(Vec::new());
        };
        let loops = graph.loops();
        let holds = |outer: &[usize], inner: &[usize]| {
            inner.len() < outer.len() && outer.binary_search(&inner[0]).is_ok()
        };
        let innermost = (loops.iter()).filter(|outer| !loops.iter().any(|l| holds(outer, l)));
        Ok(innermost.filter_map(|l| narrow_loop(&graph, l)).collect())
    }

    /// `has_legacy_sse` is of the block that holds the address, and the rest of its function.
    pub fn upper_halves(&self, address: u64) -> Result<UpperHalves> {
        let Some(graph) = self.graph_at(address)? else {
            return Ok(UpperHalves::default());
        };
        let block = (graph.index_at(address)).map(|at| graph.block(graph.block_of(at)));
        Ok(UpperHalves {
            has_legacy_sse: block.into_iter().flatten().any(work::is_legacy_sse),
            has_vzeroupper: graph.instructions.iter().any(cleans),
            returns_dirty: returns_dirty(&graph),
        })
    }
}

fn narrow_loop(graph: &Graph, blocks: &[usize]) -> Option<NarrowLoop> {
    let all: Vec<_> = graph.blocks_of(blocks).copied().collect();
    let is_packed = work::is_packed(&all);
    let is_float = all.iter().any(work::is_scalar_arithmetic);
    let is_narrow = decode::widest(&all) == Width::Scalar;
    let bounds = |&at: &usize| Some((graph.block(at)[0].ip(), graph.block(at).last()?.next_ip()));
    (is_narrow && (is_packed || is_float || computes_on_arrays(&all))).then(|| NarrowLoop {
        blocks: blocks.iter().filter_map(bounds).collect(),
        is_packed,
        is_float,
    })
}

/// Whether an integer loop steps through memory and does arithmetic besides the stepping. That
/// leaves out searches, copies, walks along pointers, and loops around a call.
fn computes_on_arrays(body: &[Instruction]) -> bool {
    use Mnemonic::*;
    let is_step = |instruction: &Instruction| match instruction.mnemonic() {
        Add | Sub => {
            instruction.op0_kind() == OpKind::Register && instruction.try_immediate(1).is_ok()
        }
        Lea => instruction.memory_index() == Register::None,
        mnemonic => matches!(mnemonic, Inc | Dec),
    };
    let mut factory = InstructionInfoFactory::new();
    let (mut stepped, mut computed) = (HashSet::new(), HashSet::new());
    for instruction in body {
        let written = written_registers(factory.info(instruction)).map(Register::full_register);
        match is_step(instruction) {
            true => stepped.extend(written),
            false => computed.extend(written),
        }
    }
    let walks = |instruction: &Instruction| {
        let registers = [instruction.memory_base(), instruction.memory_index()];
        !matches!(instruction.mnemonic(), Lea | Nop)
            && registers.iter().any(|register| stepped.contains(register))
            && !registers.iter().any(|register| computed.contains(register))
    };
    let arithmetic = [Add, Sub, Imul, And, Or, Xor, Shl, Shr, Sar];
    let computes = |i: &Instruction| arithmetic.contains(&i.mnemonic()) && !is_step(i);
    let has_call = body.iter().any(|i| i.mnemonic() == Call);
    body.iter().any(walks) && body.iter().any(computes) && !has_call
}

/// A function that returns with no `vzeroupper`, and is called on a way to an address in
/// `files[file]` with none after it. Gives the index of its file, and the function.
pub fn dirty_before(
    files: &[&Binary],
    file: usize,
    address: u64,
) -> Result<Option<(usize, Function)>> {
    let Some(graph) = files[file].graph_at(address)? else {
        return Ok(None);
    };
    let calls = calls_before(&graph, Vec::from_iter(graph.index_at(address)));
    let (mut pending, mut seen) = (VecDeque::from([(1, file, calls)]), HashSet::new());
    while let Some((depth, caller, calls)) = pending.pop_front() {
        for call in calls {
            if let Some((file, start)) = callee(files, caller, &call)
                && seen.len() < MOST_CALLEES
                && seen.insert((file, start))
                && let Some(graph) = files[file].graph_at(start)?
            {
                if returns_dirty(&graph) {
                    return Ok(Some((file, Function::new(graph.program, &graph.extent))));
                }
                pending.extend((depth < MOST_DEPTH).then(|| (depth + 1, file, last_calls(&graph))));
            }
        }
    }
    Ok(None)
}

/// Its tail calls, and the calls from which it can return with no `vzeroupper`.
fn last_calls(graph: &Graph) -> Vec<Instruction> {
    let is_exit = |exit: &Instruction| {
        exit.flow_control() == FlowControl::Return
            || exit.mnemonic() != Mnemonic::Call && graph.callee(exit).is_some()
    };
    let exits = (graph.instructions.iter().enumerate()).filter(|(_, exit)| is_exit(exit));
    let (indexes, mut calls): (Vec<_>, Vec<Instruction>) = exits.unzip();
    calls.extend(calls_before(graph, indexes));
    calls
}

/// The file and the address that a call leads to.
fn callee(files: &[&Binary], caller: usize, call: &Instruction) -> Option<(usize, u64)> {
    let callee = files[caller].program().ok()?.callee(call)?;
    let defined = |file: usize| {
        let (name, program) = (callee.symbol?, files[file].program().ok()?);
        Some((file, program.symbols.function_named(name)?.address))
    };
    let local = callee.address.map(|address| (caller, address));
    local.or_else(|| (0..files.len()).find_map(defined))
}

/// The calls from which a way leads to one of these instructions, with no `vzeroupper` on it.
fn calls_before(graph: &Graph, ends: Vec<usize>) -> Vec<Instruction> {
    let is_clean_after = |instruction: &Instruction| {
        let callee = (graph.callee(instruction)).and_then(|callee| graph.graph_at(callee.address?));
        let does = |to: Graph| to.instructions.iter().any(cleans) && !returns_dirty(&to);
        cleans(instruction) || callee.is_some_and(does)
    };
    let (predecessors, mut calls, mut seen) = (graph.predecessors(), Vec::new(), HashSet::new());
    let mut pending: Vec<_> = ends.iter().map(|&at| (graph.block_of(at), at)).collect();
    while let Some((block, end)) = pending.pop() {
        let before = &graph.instructions[graph.blocks[block].instructions.start..end];
        let cleaned = before.iter().rposition(is_clean_after);
        let after = before[cleaned.map_or(0, |at| at + 1)..].iter();
        calls.extend(after.filter(|instruction| instruction.mnemonic() == Mnemonic::Call));
        if cleaned.is_none() && seen.insert(block) {
            let whole = |&block: &usize| (block, graph.blocks[block].instructions.end);
            pending.extend(predecessors[block].iter().map(whole));
        }
    }
    calls
}
