//! A file as a small graph: its entries, exports and imports, and what leads to which feature.

use super::context::{Context, Exchange};
use super::conventions::{Entry, entry_of_export, entry_of_go_function, marks_module};
use super::cpus::{ALL, Cpus, Lineup};
use super::dead_code::without_hidden_ways;
use super::edges::{self, Edge, Edges};
use super::effects::Effects;
use super::follow::follow;
use super::index::Index;
use super::knowledge::{Walked, all_calls};
use super::layout::Layout;
use super::nodes::{Node, Nodes};

use super::value::Value;
use crate::formats::{Role, Symbol};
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
        let mut context = Context::new(lineup, layout, index, nodes, given);
        let walked = follow(&mut context);
        let has_sse = |&f: &usize| index.outlines[f].has_legacy_sse && !index.outlines[f].has_vex;
        let exported = &context.exported;
        let with_vex = (exported.iter().filter(|&&f| index.outlines[f].has_vex)).count();
        let name = |export: &Symbol| String::from_utf8_lossy(export.name.unversioned()).into();
        let exports = Vec::from_iter((layout.linkage.exports.iter()).map(|e| (name(e), e.address)));
        let node_at = |address| Some(nodes.at(address)? as u32);
        let entries = entries(layout, &exports).into_iter();
        let is_whole = |effects: &Option<Effects>| effects.as_ref().is_some_and(|e| !e.is_stale);
        let mut summary = Summary {
            member: program.member.map(str::to_owned),
            nodes: Vec::new(),
            first_edges: Vec::new(),
            graph: edges::build(&context, &walked),
            entries: (entries.filter_map(|(at, entry)| Some((node_at(at)?, entry)))).collect(),
            gives: gives(&context, &walked, &exports),
            admitted: admitted(&context, &walked),
            is_go: layout.is_go,
            has_fallbacks: walked.values().flatten().any(|effects| effects.has_check)
                || exported.iter().any(has_sse)
                || (1..=FEW_FUNCTIONS).contains(&with_vex) && with_vex < exported.len(),
            asks_cpu: !context.near_check.is_empty() || !context.cpuinfo_readers.is_empty(),
            loses_answers: !context.known.fields.is_empty() || !walked.values().all(is_whole),
            legacy_sse_functions: (0..index.outlines.len()).filter(has_sse).count(),
            is_module: exports.iter().any(|(name, _)| marks_module(name))
                || layout.imports.contains(&"napi_module_register"),
            is_program: layout.linkage.program_entry.is_some(),
            is_unlinked: program.image.first_undefined.is_some(),
            exports: (exports
                .into_iter()
                .filter_map(|(n, at)| Some((n, node_at(at)?))))
            .collect(),
        };
        summary.keep_what_matters(&context, imports);
        summary
    }

    /// Whether an answer from another file could change it.
    pub(crate) fn is_open(&self) -> bool {
        !self.nodes.is_empty()
    }

    /// Those of its imports and exports.
    pub(super) fn names(&self) -> impl Iterator<Item = &Box<str>> {
        let imports = self.nodes.iter().filter(|node| node.is_import);
        let exports = self.exports.iter().map(|(name, _)| name);
        imports.flat_map(|node| &node.symbol).chain(exports)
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
            let has_no_hidden_way = is_plain.get(node) == Some(&true);
            self.nodes.push(nodes.describe(node, has_no_hidden_way));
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

/// See `Summary::admitted`.
fn admitted(context: &Context, walked: &Walked) -> Cpus {
    let layout = context.layout;
    // The runtime of a Go build for a level ends the program on older CPUs, before this call.
    let is_start = |at| layout.is_go && layout.name_at(at).starts_with("runtime.schedinit");
    let start = all_calls(walked).find(|call| is_start(call.target));
    let exit = |&at: &u64| context.known.exits.get(&layout.function_starting(at)?);
    let exits = layout.linkage.initializers.iter().filter_map(exit);
    let all = exits.map(|exit| exit.ways).chain(start.map(|c| c.ways));
    all.fold(ALL, |cpus, ways| cpus & ways.sure)
}

fn entries(layout: &Layout, exports: &[(Box<str>, u64)]) -> Vec<(u64, Entry)> {
    let (initializers, start) = (&layout.linkage.initializers, layout.linkage.program_entry);
    let mut entries = Vec::from_iter(initializers.iter().map(|&at| (at, Entry::Initializer)));
    for symbol in layout.program.symbols.all() {
        let entry = match layout.is_go {
            _ if symbol.role != Role::Function => None,
            _ if symbol.name.is("main") && start.is_some() => Some(Entry::Program),
            true => entry_of_go_function(&symbol.name.text()),
            false => None,
        };
        entries.extend(entry.map(|entry| (symbol.address, entry)));
    }
    entries.extend(start.map(|at| (at, Entry::Program)));
    entries.extend((exports.iter()).filter_map(|(name, at)| Some((*at, entry_of_export(name)?))));
    entries
}

/// What a function hands its caller of an answer.
fn answer_of(context: &Context, function: usize) -> Option<Value> {
    let exit = context.known.exits.get(&function)?;
    let fills = !exit.fills.is_empty() && context.near_check.contains(&function);
    match exit.result() {
        _ if context.known.arguments.contains_key(&function) => None,
        Some(value) if value.is_flags() => Some(value.clone()),
        Some(value) if context.points_to_answer(value) => Some(Value::LIKELY),
        _ => fills.then_some(Value::LIKELY),
    }
}

fn gives(context: &Context, walked: &Walked, names: &[(Box<str>, u64)]) -> Exchange {
    let (layout, variables) = (context.layout, &context.known.variables);
    let import_at = |at| Some(Box::from(layout.imports[layout.import_at(at)?]));
    let mut gives = Exchange::default();
    for (export, (name, at)) in layout.linkage.exports.iter().zip(names) {
        let answer = match layout.function_starting(*at) {
            Some(function) if !layout.resolvers.contains(at) => answer_of(context, function),
            _ => (variables.has_flags(*at, export.size.max(1))).then_some(Value::LIKELY),
        };
        (gives.results).extend(answer.map(|answer| (name.clone(), answer)));
    }
    // It may also set a variable that another file defines.
    for cell in variables.all().iter().filter(|cell| cell.value.is_flags()) {
        (gives.results).extend(import_at(cell.address).map(|name| (name, Value::LIKELY)));
    }
    for call in all_calls(walked) {
        for (register, value) in &call.arguments {
            if value.is_flags() || context.points_to_answer(value) {
                (gives.arguments).extend(import_at(call.target).map(|name| (name, *register)));
            }
        }
    }
    gives.fields = context.known.fields.keys().copied().collect();
    gives
}
