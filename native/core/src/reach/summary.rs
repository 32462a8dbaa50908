//! A file as a small graph: its entries, exports and imports, and what leads to which feature.

use super::cells::span;
use super::context::{Context, Exchange};
use super::conventions::{self, Entry};
use super::cpus::{ALL, Cpus, Lineup};
use super::dead_code::without_hidden_ways;
use super::edges::{self, Edge, Edges};
use super::follow::follow;
use super::index::Index;
use super::knowledge::Walked;
use super::layout::Layout;
use super::nodes::{Node, Nodes};
use super::state::RAX;
use super::value::Value;
use crate::formats::Role;
use crate::recover::Program;

/// So few functions with AVX may be a set of kernels, and not the work of a flag for the whole
/// file.
pub(super) const FEW_FUNCTIONS: usize = 8;

/// All that is kept of a file, or of a member of an archive, for the verdicts.
#[derive(Debug, Default)]
pub(crate) struct Summary {
    pub(super) member: Option<String>,
    pub(super) nodes: Vec<Node>,
    /// Its edges are sorted.
    pub(super) graph: Edges,
    /// By node, and once more at the end, where its edges start.
    first_edges: Vec<u32>,
    pub(super) entries: Vec<(u32, Entry)>,
    pub(super) exports: Vec<(Box<str>, u32)>,
    /// The answers that it hands to other files.
    pub(super) gives: Exchange,
    /// The CPUs that are sure to get past its initializers, which may end the program on others.
    pub(super) admitted: Cpus,
    /// It has a check, or it exports SSE code, or only a few of its exports use AVX. So those may
    /// be variants for its callers to choose from.
    pub(super) has_fallbacks: bool,
    pub(super) asks_cpu: bool,
    /// It puts answers where they are not followed exactly, or some of its code was not walked.
    pub(super) loses_answers: bool,
    pub(super) legacy_sse_functions: usize,
    pub(super) is_go: bool,
    pub(super) is_module: bool,
    pub(super) is_program: bool,
    pub(super) is_unlinked: bool,
}

impl Summary {
    /// Without `imports`, calls into other files are left out, as when those are all exempt.
    pub(crate) fn new(program: &Program, lineup: &Lineup, given: &Exchange, imports: bool) -> Self {
        let layout = &Layout::new(program);
        let index = &Index::new(layout);
        let nodes = &Nodes::new(layout, index);
        let exports = || layout.linkage.exports.iter();
        let mut context = Context::new(lineup, layout, index, nodes, given);
        let walked = follow(&mut context);
        let has_sse = |&f: &usize| index.outlines[f].has_legacy_sse && !index.outlines[f].has_vex;
        let with_vex = context
            .exported
            .iter()
            .filter(|&&f| index.outlines[f].has_vex)
            .count();
        let exit = |&at: &u64| context.known.exits.get(&layout.function_starting(at)?);
        let initializers = layout.linkage.initializers.iter().filter_map(exit);
        let named = |name: &[u8]| Box::<str>::from(String::from_utf8_lossy(name));
        let exports: Vec<_> = exports()
            .map(|e| (named(e.name.unversioned()), e.address))
            .collect();
        let node_at = |address| Some(nodes.at(address)? as u32);
        let mut summary = Summary {
            member: program.member.map(str::to_owned),
            nodes: Vec::new(),
            first_edges: Vec::new(),
            graph: edges::build(&context, &walked),
            entries: (entries(layout, &exports).into_iter())
                .filter_map(|(at, entry)| Some((node_at(at)?, entry)))
                .collect(),
            gives: gives(&context, &walked),
            admitted: initializers.fold(started_by_go(layout, &walked), |cpus, exit| {
                cpus & exit.ways.sure
            }),
            is_go: layout.is_go,
            has_fallbacks: walked.values().flatten().any(|effects| effects.has_check)
                || context.exported.iter().any(has_sse)
                || (1..=FEW_FUNCTIONS).contains(&with_vex) && with_vex < context.exported.len(),
            asks_cpu: !context.near_check.is_empty() || !context.cpuinfo_readers.is_empty(),
            loses_answers: !context.known.fields.is_empty()
                || walked
                    .values()
                    .any(|e| e.as_ref().is_none_or(|e| e.is_stale)),
            legacy_sse_functions: (0..index.outlines.len()).filter(has_sse).count(),
            is_module: exports
                .iter()
                .any(|(name, _)| conventions::marks_module(name))
                || layout.imports.contains(&"napi_module_register"),
            is_program: layout.linkage.program_entry.is_some(),
            is_unlinked: program.image.first_undefined.is_some(),
            exports: exports
                .into_iter()
                .filter_map(|(name, at)| Some((name, node_at(at)?)))
                .collect(),
        };
        summary.keep_what_matters(&context, imports);
        summary
    }

    /// Whether an answer from another file could change it.
    pub(crate) fn is_open(&self) -> bool {
        !self.nodes.is_empty()
    }

    pub(super) fn edges_from(&self, node: u32) -> &[Edge] {
        let [start, end] = [node, node + 1].map(|node| self.first_edges[node as usize] as usize);
        &self.graph.edges[start..end]
    }

    /// Drop the nodes that lead to no feature and no import, and describe the rest.
    fn keep_what_matters(&mut self, context: &Context, imports: bool) {
        let nodes = context.nodes;
        let Edges { edges, needs, .. } = &mut self.graph;
        let mut kept = vec![false; nodes.len()];
        let mut pending: Vec<_> = needs.iter().map(|need| need.node as usize).collect();
        pending.extend(nodes.imports().filter(|_| imports));
        edges.sort_unstable_by_key(|edge| edge.to);
        while let Some(node) = pending.pop() {
            if !std::mem::replace(&mut kept[node], true) {
                let rest = &edges[edges.partition_point(|e| (e.to as usize) < node)..];
                let into = rest.iter().take_while(|edge| edge.to as usize == node);
                pending.extend(into.map(|edge| edge.from as usize));
            }
        }
        let is_plain = match needs.is_empty() {
            true => Vec::new(),
            false => without_hidden_ways(context.layout, context.index, nodes),
        };
        let mut numbers = vec![None; nodes.len()];
        for node in (0..nodes.len()).filter(|&node| kept[node]) {
            numbers[node] = Some(self.nodes.len() as u32);
            self.nodes.push(Node {
                has_no_hidden_way: is_plain.get(node) == Some(&true),
                ..nodes.describe(node)
            });
        }
        let renumber = |node: &mut u32| numbers[*node as usize].map(|new| *node = new).is_some();
        edges.retain_mut(|edge| renumber(&mut edge.to) && renumber(&mut edge.from));
        edges.sort_unstable();
        edges.dedup();
        edges.shrink_to_fit();
        let start = |node| edges.partition_point(|edge| edge.from < node) as u32;
        self.first_edges = (0..=self.nodes.len() as u32).map(start).collect();
        needs.retain_mut(|need| renumber(&mut need.node));
        self.entries.retain_mut(|(node, _)| renumber(node));
        self.exports.retain_mut(|(_, node)| renumber(node));
    }
}

/// The CPUs on which Go's runtime is sure to start. That of a build for a level ends on the others.
fn started_by_go(layout: &Layout, walked: &Walked) -> Cpus {
    let calls = walked.values().flatten().flat_map(|effects| &effects.calls);
    let mut starts = calls.filter(|call| {
        layout.is_go && layout.name_at(call.target).starts_with("runtime.schedinit")
    });
    starts.next().map_or(ALL, |call| call.ways.sure)
}

fn entries(layout: &Layout, exports: &[(Box<str>, u64)]) -> Vec<(u64, Entry)> {
    let initializers = layout.linkage.initializers.iter();
    let mut entries: Vec<_> = initializers.map(|&at| (at, Entry::Initializer)).collect();
    let symbols = layout.program.symbols.all().iter();
    for symbol in symbols.filter(|symbol| symbol.role == Role::Function) {
        let entry = match layout.is_go {
            _ if symbol.name.is("main") && layout.linkage.program_entry.is_some() => {
                Some(Entry::Program)
            }
            true => conventions::entry_of_go_function(&symbol.name.text()),
            false => None,
        };
        entries.extend(entry.map(|entry| (symbol.address, entry)));
    }
    entries.extend((layout.linkage.program_entry).map(|at| (at, Entry::Program)));
    let exports = exports
        .iter()
        .map(|(name, at)| (*at, conventions::entry_of_export(name)));
    entries.extend(exports.filter(|&(_, entry)| entry != Entry::Export));
    entries
}

/// What a function hands its caller of an answer.
fn answer_of(context: &Context, function: usize) -> Option<Value> {
    let exit = context.known.exits.get(&function)?;
    match exit.results.iter().find(|(register, _)| *register == RAX) {
        _ if context.known.arguments.contains_key(&function) => None,
        Some((_, value)) if value.is_flags() => Some(value.clone()),
        Some((_, value)) if context.points_to_answer(value) => Some(Value::LIKELY),
        _ => (!exit.fills.is_empty() && context.near_check.contains(&function))
            .then_some(Value::LIKELY),
    }
}

fn gives(context: &Context, walked: &Walked) -> Exchange {
    let (layout, known) = (context.layout, &context.known);
    let holds_answer = |at, size: u64| {
        let cells = known.variables.touching(span(at, size as usize));
        cells.iter().any(|cell| cell.value.is_flags())
    };
    let mut gives = Exchange::default();
    for export in &layout.linkage.exports {
        let answer = match layout.function_starting(export.address) {
            Some(function) if !layout.is_resolver(export.address) => answer_of(context, function),
            _ => holds_answer(export.address, export.size.max(1)).then_some(Value::LIKELY),
        };
        let name = || String::from_utf8_lossy(export.name.unversioned()).into();
        gives.results.extend(answer.map(|answer| (name(), answer)));
    }
    // It may also set a variable that another file defines.
    for cell in known
        .variables
        .all()
        .iter()
        .filter(|cell| cell.value.is_flags())
    {
        let import = layout.import_at(cell.address);
        (gives.results).extend(import.map(|import| (layout.imports[import].into(), Value::LIKELY)));
    }
    for call in walked.values().flatten().flat_map(|effects| &effects.calls) {
        let told = call
            .arguments
            .iter()
            .filter(|(_, value)| value.is_flags() || context.points_to_answer(value));
        if let Some(import) = layout.import_at(call.target) {
            (gives.arguments)
                .extend(told.map(|(register, _)| (layout.imports[import].into(), *register)));
        }
    }
    gives.fields = known.fields.keys().copied().collect();
    gives
}
