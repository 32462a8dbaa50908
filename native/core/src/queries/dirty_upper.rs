//! Whether hot SSE code can run with the upper halves of the vector registers dirty.

use std::collections::HashSet;

use iced_x86::{FlowControl, Instruction, Mnemonic};

use super::binary::Binary;
use super::function::Function;
use crate::decode::work;
use crate::error::Result;
use crate::flow::Graph;
use crate::lint;
use crate::recover::Program;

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
                (graph.block(graph.block_of(at)).iter()).any(work::is_legacy_sse)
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
                if files[file].with_graph_at(start, lint::returns_dirty)? {
                    return Ok(files[file].function_at(start)?.map(|found| (file, found)));
                }
                level.push((file, files[file].with_graph_at(start, last_calls)?));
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
fn callee(files: &[&Binary], caller: usize, call: &Instruction) -> Result<Option<(usize, u64)>> {
    let named = |p: &Program| (p.callee(call)).map(|to| (to.address, to.symbol.map(str::to_owned)));
    let (address, symbol) = files[caller].with_kept_program(named)?.unwrap_or_default();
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
    let cleans = |instruction: &Instruction| {
        let callee = (graph.callee(instruction)).and_then(|callee| graph.graph_at(callee.address?));
        let does =
            |to: Graph| to.instructions.iter().any(lint::cleans) && !lint::returns_dirty(&to);
        lint::cleans(instruction) || callee.is_some_and(does)
    };
    let (predecessors, mut calls, mut seen) = (graph.predecessors(), Vec::new(), HashSet::new());
    let mut pending: Vec<_> = ends.iter().map(|&at| (graph.block_of(at), at)).collect();
    while let Some((block, end)) = pending.pop() {
        let before = &graph.instructions[graph.blocks[block].instructions.start..end];
        let cleaned = before.iter().rposition(cleans);
        let after = before[cleaned.map_or(0, |at| at + 1)..].iter();
        calls.extend(after.filter(|instruction| instruction.mnemonic() == Mnemonic::Call));
        if cleaned.is_none() && seen.insert(block) {
            let whole = |&block: &usize| (block, graph.blocks[block].instructions.end);
            pending.extend(predecessors[block].iter().map(whole));
        }
    }
    calls
}
