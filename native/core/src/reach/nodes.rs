//! Numbers a file's functions, then its tables of pointers, then its imports.

use std::ops::Range;

use super::index::{How, Index};
use super::layout::{Layout, address_of_import};
use super::summary::Node;
use crate::formats::Extent;
use crate::recover::holder;

const FARTHEST: u8 = 8;
/// Pointers are followed only this near to that code.
pub(super) const NEAREST_POINTERS: u8 = 2;

pub(super) struct Nodes<'n> {
    layout: &'n Layout<'n>,
    index: &'n Index,
    /// A table runs from an address that something refers to, up to the next such address.
    tables: Vec<Extent>,
}

impl<'n> Nodes<'n> {
    pub fn new(layout: &'n Layout<'n>, index: &'n Index) -> Self {
        let mentions = index.outlines.iter().flat_map(|outline| &outline.mentions);
        let taken = mentions.filter_map(|&(address, how)| (how == How::Address).then_some(address));
        let exported = layout.linkage.exports.iter();
        let sections = layout.linkage.data.iter();
        let mut bounds: Vec<_> = taken
            .chain(layout.pointers.iter().map(|&(_, target)| target))
            .chain(exported.flat_map(|e| [e.address, e.address.saturating_add(e.size)]))
            .chain(sections.flat_map(|section| [section.extent.start, section.extent.end]))
            .collect();
        bounds.sort_unstable();
        bounds.dedup();
        let slots = &layout.program.image.slots;
        let is_table = |extent: &Extent| {
            let first = layout.pointers_in(extent.clone()).first();
            first.is_some_and(|(place, _)| !slots.contains_key(place))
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

    pub fn is_function(&self, node: usize) -> bool {
        node < self.function_count()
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

    pub fn at(&self, address: u64) -> Option<usize> {
        let import = || Some(self.imports().start + self.layout.import_at(address)?);
        (self.layout.function_holding(address))
            .or_else(import)
            .or_else(|| self.table_holding(address))
    }

    fn extent(&self, node: usize) -> Extent {
        match node.checked_sub(self.function_count()) {
            None => self.layout.program.functions[node].clone(),
            Some(table) => self.tables[table].clone(),
        }
    }

    /// For each node, how many calls or pointers lie between it and code past the baseline. A check
    /// is seldom far from what it guards, so longer distances read as `u8::MAX`.
    pub fn distances(&self) -> Vec<u8> {
        let is_extended = |&f: &usize| !self.index.outlines[f].first_use.is_empty();
        let mut last: Vec<_> = (0..self.function_count()).filter(is_extended).collect();
        let mut distances = vec![u8::MAX; self.len()];
        last.iter().for_each(|&function| distances[function] = 0);
        for distance in 0..FARTHEST {
            let mut next = Vec::new();
            if distance < NEAREST_POINTERS {
                let is_leading = |&&(_, to): &&(u64, u64)| {
                    self.layout
                        .function_starting(to)
                        .is_some_and(|f| distances[f] == distance)
                };
                let places = self.layout.pointers.iter().filter(is_leading);
                next.extend(places.filter_map(|&(place, _)| self.table_holding(place)));
            }
            for &node in &last {
                let users = self.index.users(self.extent(node));
                let near =
                    users.filter(|&(_, how)| how == How::Call || distance <= NEAREST_POINTERS);
                next.extend(near.map(|(function, _)| function));
            }
            next.retain(|&node| {
                let is_new = distances[node] == u8::MAX;
                distances[node] = distances[node].min(distance + 1);
                is_new
            });
            last = next;
        }
        distances
    }

    pub fn describe(&self, node: usize) -> Node {
        let program = self.layout.program;
        if let Some(import) = node.checked_sub(self.imports().start) {
            return Node {
                symbol: Some(self.layout.name_at(address_of_import(import)).into()),
                is_import: true,
                ..Node::default()
            };
        }
        let extent = self.extent(node);
        let Some(outline) = self.index.outlines.get(node) else {
            return Node {
                address: extent.start,
                is_data: true,
                ..Node::default()
            };
        };
        let region = program.region_of(&extent);
        let section = region.section.filter(|_| region.bias != 0);
        Node {
            address: extent.start - region.bias,
            symbol: program.symbol_at(extent.start).map(Into::into),
            has_branch: outline.has_branch,
            has_vex: outline.has_vex,
            has_legacy_sse: outline.has_legacy_sse,
            section: section.map(|name| name.text().into()),
            ..Node::default()
        }
    }
}
