//! What a profiler asks about code that took much time: why it is no wider, or no faster.

use std::collections::HashSet;

use iced_x86::{
    FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, OpKind, Register,
};

use super::binary::Binary;
use super::function::Function;
use crate::decode::{self, Width, xmm};
use crate::error::Result;
use crate::flow::Graph;
use crate::lint;
use crate::siblings::{Evidence, siblings};

/// How many calls deep, and in how many functions, to look for a missing `vzeroupper`.
const MOST_DEPTH: usize = 3;
const MOST_CALLEES: usize = 256;

/// A SIMD function that can run in place of another.
pub struct Sibling {
    pub function: Function,
    /// If it holds both paths, these are of the wide one.
    pub bits: u32,
    pub features: Vec<&'static str>,
    pub evidence: Evidence,
}

/// An innermost loop that does arithmetic, with no ymm or zmm register.
pub struct NarrowLoop {
    /// The start and end of each block.
    pub blocks: Vec<(u64, u64)>,
    pub is_packed: bool,
    pub is_float: bool,
}

/// What a function does that matters to the upper halves of the vector registers.
#[derive(Default)]
pub struct UpperHalves {
    pub has_legacy_sse: bool,
    pub has_vzeroupper: bool,
    pub returns_dirty: bool,
}

impl Binary {
    /// For the code at each address. Ask for all at once, since it takes a pass over the file.
    pub fn siblings(&self, addresses: &[u64]) -> Result<Vec<Vec<Sibling>>> {
        self.with_kept_program(|program| {
            let sibling = |found: crate::siblings::Found| {
                let function = Function::new(program, &program.functions[found.function]);
                let features = found.path_features.unwrap_or(function.tally.features);
                Sibling {
                    function,
                    bits: found.bits,
                    features: features.names().collect(),
                    evidence: found.evidence,
                }
            };
            let found = siblings(program, addresses).into_iter();
            found
                .map(|some| some.into_iter().map(sibling).collect())
                .collect()
        })
    }

    /// Those of the function that holds an address.
    pub fn narrow_loops(&self, address: u64) -> Result<Vec<NarrowLoop>> {
        self.with_graph_at(address, |graph| {
            let loops = graph.loops();
            let holds = |outer: &Vec<usize>, inner: &Vec<usize>| {
                inner.len() < outer.len() && outer.binary_search(&inner[0]).is_ok()
            };
            let innermost = loops
                .iter()
                .filter(|outer| !loops.iter().any(|inner| holds(outer, inner)));
            innermost
                .filter_map(|blocks| narrow_loop(graph, blocks))
                .collect()
        })
    }

    /// `has_legacy_sse` is of the block that holds the address, and the rest of its function.
    pub fn upper_halves(&self, address: u64) -> Result<UpperHalves> {
        self.with_graph_at(address, |graph| UpperHalves {
            has_legacy_sse: (graph.index_at(address)).is_some_and(|at| {
                graph
                    .block(graph.block_of(at))
                    .iter()
                    .any(xmm::is_legacy_sse)
            }),
            has_vzeroupper: graph.instructions.iter().any(lint::cleans),
            returns_dirty: lint::returns_dirty(graph),
        })
    }

    fn with_graph_at<T: Default>(&self, address: u64, ask: impl FnOnce(&Graph) -> T) -> Result<T> {
        self.with_kept_program(|program| {
            let graph = program
                .function_at(address)
                .map(|extent| Graph::new(program, extent));
            graph.as_ref().map(ask).unwrap_or_default()
        })
    }
}

fn narrow_loop(graph: &Graph, blocks: &[usize]) -> Option<NarrowLoop> {
    let all: Vec<_> = blocks
        .iter()
        .flat_map(|&block| graph.block(block))
        .copied()
        .collect();
    let (is_packed, is_float) = (
        xmm::is_packed(&all),
        all.iter().any(xmm::is_scalar_arithmetic),
    );
    let is_narrow = all
        .iter()
        .all(|instruction| decode::width(instruction) == Width::Scalar);
    let bounds = |&block: &usize| {
        Some((
            graph.block(block).first()?.ip(),
            graph.block(block).last()?.next_ip(),
        ))
    };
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
        let used = factory.info(instruction).used_registers().iter();
        let written =
            used.filter(|used| !matches!(used.access(), OpAccess::Read | OpAccess::CondRead));
        let set = if is_step(instruction) {
            &mut stepped
        } else {
            &mut computed
        };
        set.extend(written.map(|used| used.register().full_register()));
    }
    let walks = |instruction: &Instruction| {
        let registers = [instruction.memory_base(), instruction.memory_index()];
        !matches!(instruction.mnemonic(), Lea | Nop)
            && registers.iter().any(|register| stepped.contains(register))
            && !registers.iter().any(|register| computed.contains(register))
    };
    let computes = |instruction: &Instruction| {
        matches!(
            instruction.mnemonic(),
            Add | Sub | Imul | And | Or | Xor | Shl | Shr | Sar
        ) && !is_step(instruction)
    };
    body.iter().any(walks)
        && body.iter().any(computes)
        && !body.iter().any(|i| i.mnemonic() == Call)
}

/// A function that returns with no `vzeroupper`, and is called on a way to an address in
/// `files[file]` with none after it. Gives the index of its file, and the function.
pub fn dirty_before(
    files: &[&Binary],
    file: usize,
    address: u64,
) -> Result<Option<(usize, Function)>> {
    let before = |graph: &Graph| calls_before(graph, graph.index_at(address).into_iter().collect());
    let mut level = vec![(file, files[file].with_graph_at(address, before)?)];
    let mut seen = HashSet::new();
    for _ in 0..MOST_DEPTH {
        for (caller, calls) in std::mem::take(&mut level) {
            for call in calls {
                let Some((file, start)) = callee(files, caller, &call)? else {
                    continue;
                };
                if seen.len() == MOST_CALLEES || !seen.insert((file, start)) {
                    continue;
                }
                let (is_dirty, calls) = files[file].with_graph_at(start, |graph| {
                    let is_exit = |&at: &usize| {
                        graph.instructions[at].flow_control() == FlowControl::Return
                            || graph.instructions[at].mnemonic() != Mnemonic::Call
                                && graph.callee(&graph.instructions[at]).is_some()
                    };
                    let exits: Vec<_> = (0..graph.instructions.len()).filter(is_exit).collect();
                    let mut calls: Vec<_> =
                        exits.iter().map(|&at| graph.instructions[at]).collect();
                    calls.extend(calls_before(graph, exits));
                    (lint::returns_dirty(graph), calls)
                })?;
                if is_dirty {
                    return Ok(files[file]
                        .function_at(start)?
                        .map(|function| (file, function)));
                }
                level.push((file, calls));
            }
        }
    }
    Ok(None)
}

/// The file and the address that a call leads to.
fn callee(files: &[&Binary], caller: usize, call: &Instruction) -> Result<Option<(usize, u64)>> {
    let (address, symbol) = files[caller].with_kept_program(|program| {
        let callee = program.callee(call);
        callee.map_or((None, None), |to| {
            (to.address, to.symbol.map(str::to_owned))
        })
    })?;
    let defined = |(index, file): (usize, &&Binary)| {
        let symbol = symbol.as_deref()?;
        let found = file.with_kept_program(|p| Some(p.symbols.function_named(symbol)?.address));
        Some((index, found.ok()??))
    };
    let local = address.map(|address| (caller, address));
    Ok(local.or_else(|| files.iter().enumerate().find_map(defined)))
}

/// The calls from which a way leads to one of these instructions, with no `vzeroupper` on it.
fn calls_before(graph: &Graph, ends: Vec<usize>) -> Vec<Instruction> {
    let mut predecessors = vec![Vec::new(); graph.blocks.len()];
    for block in &graph.blocks {
        block
            .successors
            .iter()
            .for_each(|&next| predecessors[next].push(block.instructions.end));
    }
    let cleans = |instruction: &Instruction| {
        let callee = graph
            .callee(instruction)
            .and_then(|callee| graph.graph_at(callee.address?));
        lint::cleans(instruction)
            || callee.is_some_and(|to| {
                to.instructions.iter().any(lint::cleans) && !lint::returns_dirty(&to)
            })
    };
    let (mut calls, mut seen) = (Vec::new(), HashSet::new());
    let mut pending: Vec<_> = ends
        .into_iter()
        .map(|at| (graph.block_of(at), at))
        .collect();
    while let Some((block, end)) = pending.pop() {
        let before = &graph.instructions[graph.blocks[block].instructions.start..end];
        let cleaned = before.iter().rposition(cleans);
        let after = before[cleaned.map_or(0, |at| at + 1)..].iter();
        calls.extend(after.filter(|instruction| instruction.mnemonic() == Mnemonic::Call));
        if cleaned.is_none() && seen.insert(block) {
            pending.extend(
                predecessors[block]
                    .iter()
                    .map(|&end| (graph.block_of(end - 1), end)),
            );
        }
    }
    calls
}
