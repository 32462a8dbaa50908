//! The rules behind `--lint`. Where the code leaves a doubt, they keep quiet.

mod cycle;
mod iteration;
mod spin;
mod upper_flow;
mod upper_state;

use std::cell::LazyCell;
use std::collections::HashSet;

use rayon::prelude::*;

use crate::decode::{Reference, Use};
use crate::flow::Graph;
use crate::formats::Extent;
use crate::function::Function;
use crate::recover::Program;

pub(crate) use spin::spin_loops;
use upper_flow::Fault;
pub(crate) use upper_flow::returns_dirty;
pub(crate) use upper_state::cleans;

#[derive(Clone, Debug)]
pub struct Finding {
    pub rule: &'static str,
    pub address: u64,
    pub function: Function,
}

/// In address order.
pub(crate) fn check(program: &Program) -> Vec<Finding> {
    let is_go = program.symbols.function_named("runtime.main").is_some();
    let has_intrinsics = (program.symbols.all().iter()).any(|s| is_intrinsic(&s.name.text()));
    let examined: Vec<_> = (program.functions.par_iter().enumerate())
        .filter(|&(index, _)| !(is_go && is_in_go_runtime(program, index)))
        .map(|(_, extent)| {
            let graph = Graph::new(program, extent);
            let at_start = |(blocks, rule): (Vec<_>, _)| (graph.block(blocks[0])[0].ip(), rule);
            let mut hits: Vec<_> = spin_loops(&graph).into_iter().map(at_start).collect();
            let call = has_intrinsics.then(|| first_intrinsic(&graph));
            hits.extend(call.flatten().map(|at| (at, "intrinsic-not-inlined")));
            (extent, upper_flow::check(&graph), hits)
        })
        .filter(|(_, report, hits)| report.faults.len() + report.helpers.len() + hits.len() > 0)
        .collect();
    let helpers: HashSet<u64> = (examined.iter())
        .flat_map(|(_, report, _)| report.helpers.iter().copied())
        .collect();

    let mut findings = Vec::new();
    for (extent, report, mut hits) in examined {
        // A private helper may return dirty: its callers were checked with that in mind.
        let is_private = !is_public(program, extent);
        let is_helper = helpers.contains(&extent.start) || report.inputs != 0;
        for (address, fault) in report.faults {
            match fault {
                Fault::Return if is_private && is_helper => {}
                Fault::PrivateReturn if is_private => {}
                Fault::LegacySse => hits.push((address, "sse-after-avx")),
                _ => hits.push((address, "missing-vzeroupper")),
            }
        }
        hits.sort_unstable();
        let function = LazyCell::new(|| Function::new(program, extent));
        findings.extend(hits.into_iter().map(|(address, rule)| Finding {
            rule,
            address: address - program.region_of(extent).bias,
            function: Function::clone(&function),
        }));
    }
    findings
}

/// A program's author cannot mend Go's runtime. A routine that is private to an assembly file has
/// no package in its name, and goes by the function before it.
fn is_in_go_runtime(program: &Program, function: usize) -> bool {
    let before = program.functions[..=function].iter().rev().take(64);
    let mut names = before.filter_map(|extent| program.symbol_at(extent.start));
    let name = names.find(|name| name.contains('.')).unwrap_or_default();
    let packages = ["runtime.", "runtime/", "internal/", "sync.", "sync/"];
    name != "runtime.etext" && packages.iter().any(|package| name.starts_with(package))
}

fn is_public(program: &Program, function: &Extent) -> bool {
    let mut symbols = program.symbols.within(function).iter();
    symbols.any(|symbol| symbol.global && symbol.address == function.start)
        || !program.ifunc_names(function.start).is_empty()
}

/// `core::core_arch`, as both of rustc's manglings spell it.
const CORE_ARCH: &str = "4core9core_arch";

/// rustc inlines an intrinsic only into a function that enables its target feature. Elsewhere each
/// one is a call, with its vectors passed through memory.
fn is_intrinsic(symbol: &str) -> bool {
    symbol.contains(CORE_ARCH) && symbol.contains("_mm")
}

/// The first instruction that calls an intrinsic, or that loads its address for later calls.
fn first_intrinsic(graph: &Graph) -> Option<u64> {
    let symbol = |Reference { target, how }| match how {
        Use::Load | Use::Through => graph.program.symbol_in_slot(target),
        Use::Label | Use::Store => None,
        _ => graph.program.symbol_at(target),
    };
    let names_one = |i| (Reference::made_by(i).and_then(symbol)).is_some_and(is_intrinsic);
    let first = graph.instructions.iter().find(|&i| names_one(i))?;
    // One intrinsic may call another, which is not the user's doing.
    let own_name = graph.program.symbol_at(graph.extent.start);
    (!own_name.is_some_and(|name| name.contains(CORE_ARCH))).then(|| first.ip())
}
