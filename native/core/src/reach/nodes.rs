//! Numbers a file's functions, then its tables of pointers, then its imports.

use std::ops::Range;

use super::index::Index;
use super::layout::Layout;
use crate::formats::Extent;
use crate::recover::holder;

/// What is kept of a node once its file is closed.
#[derive(Debug, Default)]
pub(super) struct Node {
    pub address: u64,
    pub symbol: Option<Box<str>>,
    pub section: Option<Box<str>>,
    pub is_data: bool,
    pub is_import: bool,
    /// If nothing in the graph leads to it, it never runs.
    pub has_no_hidden_way: bool,
    pub has_vex: bool,
}

pub(super) struct Nodes<'n> {
    layout: &'n Layout<'n>,
    index: &'n Index,
    /// A table runs from an address that something refers to, up to the next such address.
    tables: Vec<Extent>,
}

impl<'n> Nodes<'n> {
    pub fn new(layout: &'n Layout<'n>, index: &'n Index) -> Self {
        let exported = layout.linkage.exports.iter();
        let sections = layout.linkage.data.iter();
        let mut bounds: Vec<_> = (index.taken(0..u64::MAX))
            .chain(layout.pointers.all.iter().map(|&(_, target)| target))
            .chain(exported.flat_map(|e| [e.address, e.address.saturating_add(e.size)]))
            .chain(sections.flat_map(|section| [section.extent.start, section.extent.end]))
            .collect();
        bounds.sort_unstable();
        bounds.dedup();
        let is_table = |extent: &Extent| {
            let first = layout.pointers_in(extent.clone()).first();
            first.is_some_and(|&(place, _)| !layout.is_slot(place))
                && layout.section_at(extent.start).is_some()
        };
        let pieces = bounds.windows(2).map(|pair| pair[0]..pair[1]);
        Nodes {
            layout,
            index,
            tables: pieces.filter(is_table).collect(),
        }
    }

    fn function_count(&self) -> usize {
        self.index.outlines.len()
    }

    pub fn tables(&self) -> Range<usize> {
        self.function_count()..self.imports().start
    }

    pub fn imports(&self) -> Range<usize> {
        let first = self.function_count() + self.tables.len();
        first..first + self.layout.imports.len()
    }

    pub fn len(&self) -> usize {
        self.imports().end
    }

    pub fn table_holding(&self, address: u64) -> Option<usize> {
        Some(self.function_count() + holder(&self.tables, address)?)
    }

    /// The tables that hold a pointer to an address.
    pub fn tables_with(&self, target: u64) -> impl Iterator<Item = Extent> {
        let places = self.layout.places_of(target);
        places.filter_map(|place| Some(self.tables[holder(&self.tables, place)?].clone()))
    }

    pub fn at(&self, address: u64) -> Option<usize> {
        let import = || Some(self.imports().start + self.layout.import_at(address)?);
        (self.layout.function_holding(address))
            .or_else(import)
            .or_else(|| self.table_holding(address))
    }

    /// Of a function or a table.
    pub fn extent(&self, node: usize) -> Extent {
        match node.checked_sub(self.function_count()) {
            None => self.layout.program.functions[node].clone(),
            Some(table) => self.tables[table].clone(),
        }
    }

    pub fn describe(&self, number: usize, has_no_hidden_way: bool) -> Node {
        let (program, mut node) = (self.layout.program, Node::default());
        node.has_no_hidden_way = has_no_hidden_way;
        if let Some(import) = number.checked_sub(self.imports().start) {
            (node.symbol, node.is_import) = (Some(self.layout.imports[import].into()), true);
        } else if let Some(outline) = self.index.outlines.get(number) {
            let extent = self.extent(number);
            let region = program.region_of(&extent);
            (node.address, node.has_vex) = (extent.start - region.bias, outline.has_vex);
            node.symbol = program.symbol_at(extent.start).map(Into::into);
            let section = region.section.filter(|_| region.bias != 0);
            node.section = section.map(|name| name.text().into());
        } else {
            (node.address, node.is_data) = (self.extent(number).start, true);
        }
        node
    }
}
