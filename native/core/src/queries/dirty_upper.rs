//! Whether hot SSE code can run with the upper halves of the vector registers dirty.

use std::collections::HashSet;

use iced_x86::{FlowControl, Instruction, Mnemonic};

use super::binary::Binary;
use super::function::Function;
use crate::decode::xmm;
use crate::error::Result;
use crate::flow::Graph;
use crate::lint;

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

impl Binary {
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
