//! A file as a small graph: its entries, exports and imports, and what leads to which feature.

use std::collections::BTreeSet;

use super::context::Context;
use super::conventions::{self, Entry};
use super::cpus::{Cpus, OLDEST};
use super::edges;
use super::index::{How, Index};
use super::layout::{Layout, address_of_import};
use super::nodes::{NEAREST_POINTERS, Nodes};
use crate::formats::Role;
use crate::recover::Program;

/// Fewer functions than this may just be a few kernels.
pub(super) const MANY: usize = 16;

/// How much an edge proves.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Link {
    /// The target runs if the source does.
    Calls,
    /// The target is meant to run on these CPUs, however the source is reached: it was chosen
    /// for them by a check, or it is a module's method.
    Chooses,
    /// The source has the target's address, and may or may not use it.
    Refers,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Edge {
    pub from: u32,
    pub to: u32,
    pub link: Link,
    pub sure: Cpus,
    pub open: Cpus,
}

/// A feature or a width that a function needs, and the CPUs that get to it from its entry.
#[derive(Debug)]
pub(super) struct Need {
    pub node: u32,
    pub feature: &'static str,
    pub address: u64,
    pub sure: Cpus,
    pub open: Cpus,
    /// The CPUs on which this is chosen by a check in the same function.
    pub chosen: Cpus,
}

#[derive(Debug, Default)]
pub(super) struct Node {
    pub address: u64,
    pub symbol: Option<Box<str>>,
    pub is_data: bool,
    pub is_import: bool,
    pub has_branch: bool,
    pub has_vex: bool,
    pub has_legacy_sse: bool,
    /// It holds something past the baseline before any check of its own.
    pub is_extended: bool,
    pub section: Option<Box<str>>,
}

/// All that is kept of a file, or of a member of an archive, for the verdicts.
#[derive(Debug, Default)]
pub struct Summary {
    pub(super) member: Option<String>,
    pub(super) nodes: Vec<Node>,
    /// Sorted.
    pub(super) edges: Vec<Edge>,
    /// Sorted by node.
    pub(super) needs: Vec<Need>,
    pub(super) entries: Vec<(u32, Entry)>,
    pub(super) exports: Vec<(Box<str>, u32)>,
    /// The exported functions and variables that give the answer of a CPU check.
    pub(super) answers: Vec<Box<str>>,
    pub(super) exported_functions: usize,
    pub(super) legacy_sse_functions: usize,
    pub(super) has_check: bool,
    /// It picks among many variants that it also exports, and so may export their helpers too.
    pub(super) exports_variants: bool,
    /// It imports something that is named like a CPU check.
    pub(super) consults_library: bool,
    pub(super) is_module: bool,
    pub(super) is_program: bool,
    pub(super) is_unlinked: bool,
}

impl Summary {
    /// Without `imports`, calls into other files are left out, as when those are all exempt.
    pub(crate) fn new(program: &Program, imports: bool) -> Self {
        let layout = Layout::new(program);
        let index = Index::new(&layout);
        let nodes = Nodes::new(&layout, &index);
        let is_go = program.symbols.function_named("runtime.main").is_some();
        let mut entries = entries(&layout, is_go);
        let starters = starters(&layout, &index);
        let distances = nodes.distances();
        let mut context = Context::new(&layout, &index, &distances, is_go);
        let walked = context.follow(worth_walking(&layout, &index, &nodes, &distances));
        let mut summary = edges::build(&layout, &index, &nodes, &walked, &starters);
        let named = |name: &[u8]| Box::from(String::from_utf8_lossy(name));
        for export in &layout.linkage.exports {
            let (name, function) = (
                export.name.unversioned(),
                layout.function_starting(export.address),
            );
            let is_answer = match function {
                Some(function) => context
                    .exit(function)
                    .is_some_and(|(_, result)| result.is_flags()),
                None => context.is_answer(export.address, export.size),
            };
            summary.answers.extend(is_answer.then(|| named(name)));
            summary.is_module |= name.starts_with(b"PyInit_");
            let is_own = !matches!(name, b"_init" | b"_fini");
            summary.exported_functions += usize::from(function.is_some() && is_own);
            if let Some(node) = nodes.at(export.address) {
                let name = named(name);
                let entry = conventions::entry_of_export(&name);
                entries.extend((entry != Entry::Export).then_some((export.address, entry)));
                summary.exports.push((name, node as u32));
            }
        }
        let at = |(address, entry)| Some((nodes.at(address)? as u32, entry));
        summary.entries = entries.into_iter().filter_map(at).collect();
        let is_legacy = |o: &&super::index::Outline| o.has_legacy_sse && !o.has_vex;
        summary.legacy_sse_functions = index.outlines.iter().filter(is_legacy).count();
        summary.has_check |= !layout.resolvers.is_empty();
        let is_check = |name: &&str| conventions::tells_cpu(name) && !name.ends_with("getauxval");
        summary.consults_library = layout.imports.iter().any(is_check);
        summary.is_program = layout.linkage.program_entry.is_some();
        summary.is_unlinked = program.image.first_undefined.is_some();
        summary.member = program.member.map(str::to_owned);
        summary.keep_what_matters(&nodes, imports);
        summary
    }

    /// Drop the nodes that lead to no feature and no import, and describe the rest.
    fn keep_what_matters(&mut self, nodes: &Nodes, imports: bool) {
        let mut kept = vec![false; nodes.len()];
        let mut pending: Vec<_> = self.needs.iter().map(|need| need.node as usize).collect();
        pending.extend(nodes.imports().filter(|_| imports));
        self.edges.sort_unstable_by_key(|edge| edge.to);
        while let Some(node) = pending.pop() {
            if !std::mem::replace(&mut kept[node], true) {
                let rest = &self.edges[self.edges.partition_point(|e| (e.to as usize) < node)..];
                let into = rest.iter().take_while(|edge| edge.to as usize == node);
                pending.extend(into.map(|edge| edge.from as usize));
            }
        }
        let mut numbers = vec![None; nodes.len()];
        for node in (0..nodes.len()).filter(|&node| kept[node]) {
            numbers[node] = Some(self.nodes.len() as u32);
            self.nodes.push(nodes.describe(node));
        }
        let renumber = |node: &mut u32| numbers[*node as usize].map(|new| *node = new).is_some();
        (self.edges).retain_mut(|edge| renumber(&mut edge.to) && renumber(&mut edge.from));
        self.edges.sort_unstable();
        self.edges.dedup();
        self.edges.shrink_to_fit();
        self.entries.retain_mut(|(node, _)| renumber(node));
        self.exports.retain_mut(|(_, node)| renumber(node));
        for need in &mut self.needs {
            renumber(&mut need.node);
            self.nodes[need.node as usize].is_extended |= need.open & OLDEST != 0;
        }
        let extended = self
            .exports
            .iter()
            .filter(|e| self.nodes[e.1 as usize].is_extended);
        self.exports_variants = self.has_check && extended.count() >= MANY;
    }
}

fn entries(layout: &Layout, is_go: bool) -> Vec<(u64, Entry)> {
    let initializers = layout.linkage.initializers.iter();
    let mut entries: Vec<_> = initializers.map(|&at| (at, Entry::Initializer)).collect();
    let symbols = layout.program.symbols.all().iter();
    for symbol in symbols.filter(|symbol| symbol.role == Role::Function) {
        let entry = match is_go {
            _ if symbol.name.is("main") && layout.linkage.program_entry.is_some() => {
                Some(Entry::Program)
            }
            true => conventions::entry_of_go_function(&symbol.name.text()),
            false => None,
        };
        entries.extend(entry.map(|entry| (symbol.address, entry)));
    }
    entries.extend((layout.linkage.program_entry).map(|at| (at, Entry::Program)));
    entries
}

/// The functions that only hand the program's own `main` to a runtime: `_start`, and Rust's `main`.
fn starters(layout: &Layout, index: &Index) -> Vec<usize> {
    let first = layout.linkage.program_entry;
    let first = first.and_then(|entry| layout.function_holding(entry));
    let mentions = first.iter().flat_map(|&f| &index.outlines[f].mentions);
    let mains = mentions.filter_map(|&(address, _)| layout.function_starting(address));
    let is_straight = |&f: &usize| {
        let (outline, extent) = (&index.outlines[f], &layout.program.functions[f]);
        let count = |wanted: How| {
            let mentions = outline
                .mentions
                .iter()
                .filter(|mention| mention.1 == wanted);
            mentions
                .filter(|m| wanted != How::Address || layout.function_starting(m.0).is_some())
                .count()
        };
        !(outline.has_branch || outline.asks_cpu || outline.has_indirect_call)
            && extent.end - extent.start < 80
            && [How::Address, How::Call, How::Store].map(count) == [1, 1, 0]
    };
    first.into_iter().chain(mains.filter(is_straight)).collect()
}

/// The functions that ask another file about the CPU, or whose use of a pointer decides a verdict.
fn worth_walking(
    layout: &Layout,
    index: &Index,
    nodes: &Nodes,
    distances: &[u8],
) -> BTreeSet<usize> {
    let resolvers = layout.resolvers.iter();
    let mut chosen: BTreeSet<_> = resolvers
        .filter_map(|&at| layout.function_starting(at))
        .collect();
    let callbacks = layout.imports.iter().enumerate();
    for (import, _) in callbacks.filter(|(_, name)| conventions::calls_back(name)) {
        chosen.extend(index.users_of(address_of_import(import), How::Call));
    }
    // Where most functions hold such code, direct calls show enough of it.
    let extended = index.outlines.iter().filter(|o| !o.first_use.is_empty());
    let is_sparse = extended.count() < 1000 + index.outlines.len() / 20;
    for (function, outline) in index.outlines.iter().enumerate() {
        let decides = |&(address, how): &(u64, How)| match how {
            _ if layout.tells_cpu(address) => true,
            How::Call => false,
            _ if !(is_sparse && distances[function] <= NEAREST_POINTERS + 1) => false,
            _ => nodes.at(address).is_some_and(|node| {
                distances[node] <= NEAREST_POINTERS
                    && (nodes.is_function(node) || outline.has_indirect_call)
            }),
        };
        chosen.extend(outline.mentions.iter().any(decides).then_some(function));
    }
    chosen
}
