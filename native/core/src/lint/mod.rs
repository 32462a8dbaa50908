//! The rules behind `--lint`. Where the code leaves a doubt, they keep quiet.

mod calls;
mod cycle;
mod iteration;
mod spin;
mod upper_flow;
mod upper_state;
mod values;

use std::collections::HashSet;

use rayon::prelude::*;

use crate::flow::Graph;
use crate::formats::Extent;
use crate::recover::Program;

use calls::{first_intrinsic, is_intrinsic};
pub(crate) use spin::spin_loops;
use upper_flow::{Fault, Report};
pub(crate) use upper_state::cleans;

/// An address, and the name of the rule that it breaks.
type Hit = (u64, &'static str);

/// The functions that break a rule, in address order.
pub(crate) fn check<'p>(program: &'p Program) -> Vec<(&'p Extent, Vec<Hit>)> {
    let is_go = program.symbols.function_named("runtime.main").is_some();
    let has_intrinsics = (program.symbols.all().iter()).any(|s| is_intrinsic(&s.name.text()));
    let examined: Vec<_> = (program.functions.par_iter().enumerate())
        .filter(|&(index, _)| !(is_go && is_in_go_runtime(program, index)))
        .map(|(_, extent)| {
            let graph = Graph::new(program, extent);
            let spins = spin_loops(&graph).into_iter();
            let mut hits: Vec<_> = spins.map(|spin| (spin.address, spin.rule)).collect();
            let call = has_intrinsics.then(|| first_intrinsic(&graph));
            hits.extend(call.flatten().map(|at| (at, "intrinsic-not-inlined")));
            (extent, upper_flow::check(&graph), hits)
        })
        .filter(|(_, report, hits)| !(report.is_empty() && hits.is_empty()))
        .collect();
    let helpers: HashSet<u64> = (examined.iter())
        .flat_map(|(_, report, _)| report.helpers.iter().copied())
        .collect();

    let mut findings = Vec::new();
    for (extent, report, mut hits) in examined {
        let is_helper = helpers.contains(&extent.start) || report.reads_callers_vectors;
        hits.extend(upper_hits(report, !is_public(program, extent), is_helper));
        hits.sort_unstable();
        findings.extend((!hits.is_empty()).then_some((extent, hits)));
    }
    findings
}

/// Whether it can return with dirty upper halves, and no vector as its result.
pub(crate) fn returns_dirty(graph: &Graph) -> bool {
    let report = upper_flow::check(graph);
    !report.reads_callers_vectors && report.faults.iter().any(|found| found.1 == Fault::Return)
}

/// A private helper may return dirty: its callers were checked with that in mind.
fn upper_hits(report: Report, is_private: bool, is_helper: bool) -> Vec<Hit> {
    let hit = |(address, fault)| match fault {
        Fault::Return if is_private && is_helper => None,
        Fault::PrivateReturn if is_private => None,
        Fault::LegacySse => Some((address, "sse-after-avx")),
        _ => Some((address, "missing-vzeroupper")),
    };
    report.faults.into_iter().filter_map(hit).collect()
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
