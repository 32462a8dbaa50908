//! What is known of memory: the values that were stored, by address.

use std::ops::Range;
use std::sync::Arc;

use super::cpus::{ALL, Cpus};
use super::value::{Operation, Value, mask};
use crate::recover::between;

/// The vector registers and the stack are kept as memory, at made-up addresses from here on.
pub(super) const VECTORS: u64 = 0x7e00 << 32;
pub(super) const VECTOR_BYTES: u64 = 64;

#[derive(Clone, PartialEq)]
pub(super) struct Cell {
    pub address: u64,
    pub bytes: usize,
    pub value: Value,
    /// The CPUs on which it has been stored.
    pub written: Cpus,
}

impl Cell {
    /// A cell that is set on all CPUs.
    pub fn new(address: u64, bytes: usize, value: Value) -> Self {
        Cell {
            address,
            bytes,
            value,
            written: ALL,
        }
    }

    pub fn extent(&self) -> Range<u64> {
        span(self.address, self.bytes)
    }

    fn part(&self, extent: Range<u64>) -> Option<Cell> {
        let bytes = usize::try_from(extent.end.checked_sub(extent.start)?).ok()?;
        let shifted =
            || (self.value).with(Operation::ShiftRight, 8 * (extent.start - self.address));
        (bytes > 0).then(|| Cell {
            address: extent.start,
            bytes,
            value: shifted().low(bytes),
            written: self.written,
        })
    }
}

pub(super) fn span(address: u64, bytes: usize) -> Range<u64> {
    address..address.saturating_add(bytes as u64)
}

/// Sorted and disjoint. A state is copied at each branch, and most blocks store nothing, so the
/// copies share their cells until one changes them.
#[derive(Clone, Default)]
pub(super) struct Cells(Arc<Vec<Cell>>);

impl Cells {
    pub fn all(&self) -> &[Cell] {
        &self.0
    }

    pub fn starting_in(&self, extent: Range<u64>) -> &[Cell] {
        between(&self.0, &extent, |cell| cell.address)
    }

    /// Whether any of some bytes holds an answer that is all about the CPU.
    pub fn has_flags(&self, address: u64, bytes: u64) -> bool {
        let cells = self.touching(span(address, bytes as usize));
        cells.iter().any(|cell| cell.value.is_flags())
    }

    pub fn at(&self, address: u64) -> Option<&Cell> {
        self.starting_in(span(address, 1)).first()
    }

    pub fn touching(&self, extent: Range<u64>) -> &[Cell] {
        &self.0[self.overlapping(extent)]
    }

    fn overlapping(&self, extent: Range<u64>) -> Range<usize> {
        let first = (self.0).partition_point(|cell| cell.extent().end <= extent.start);
        let rest = self.0[first..].iter();
        first..first + rest.take_while(|cell| cell.address < extent.end).count()
    }

    /// `beneath` gives what is there where nothing was stored. None if nothing was at all.
    pub fn load(&self, address: u64, bytes: usize, beneath: impl Fn() -> Value) -> Option<Value> {
        let mut result: Option<Value> = None;
        for cell in self.touching(span(address, bytes)) {
            if (cell.address, cell.bytes, cell.written) == (address, bytes, ALL) {
                return Some(cell.value.clone());
            }
            let (shift, distance) = match cell.address < address {
                true => (Operation::ShiftRight, address - cell.address),
                false => (Operation::ShiftLeft, cell.address - address),
            };
            let covered = Value::exactly(mask(cell.bytes)).with(shift, 8 * distance);
            let old = result.unwrap_or_else(&beneath);
            let rest = match covered.with(Operation::Xor, !0).low(bytes) {
                none if none.exact() == Some(0) => none,
                uncovered => old.apply(Operation::And, &uncovered),
            };
            let part = cell.value.with(shift, 8 * distance);
            let new = rest.apply(Operation::Or, &part.apply(Operation::And, &covered));
            result = Some(new.merge(cell.written, &old, ALL & !cell.written));
        }
        result.map(|value| value.low(bytes))
    }

    /// What is left of the cells that a store overlaps is kept.
    pub fn store(&mut self, cell: Cell) {
        let (extent, replaced) = (cell.extent(), self.overlapping(cell.extent()));
        let old = &self.0[replaced.clone()];
        let is_blank = matches!(cell.value, Value::Plain(b) if b.known & mask(cell.bytes) == 0);
        let new = [
            (old.first()).and_then(|old| old.part(old.address..extent.start)),
            (!is_blank || cell.address < VECTORS).then_some(cell),
            (old.last()).and_then(|old| old.part(extent.end..old.extent().end)),
        ];
        if !old.iter().eq(new.iter().flatten()) {
            Arc::make_mut(&mut self.0).splice(replaced, new.into_iter().flatten());
        }
    }

    pub fn retain(&mut self, is_kept: impl Fn(&Cell) -> bool) {
        if !self.0.iter().all(&is_kept) {
            Arc::make_mut(&mut self.0).retain(is_kept);
        }
    }

    /// Join the cells of another path to these. A cell that only the other path has is ignored,
    /// unless `adopts` wants it. `merge` is called for each cell that differs, with the other
    /// path's value and the CPUs that stored that, and says whether to keep the cell.
    pub fn merge(
        &mut self,
        other: &Cells,
        adopts: impl Fn(&Cell) -> bool,
        mut merge: impl FnMut(&mut Cell, Value, Cpus) -> bool,
    ) {
        if Arc::ptr_eq(&self.0, &other.0) || self.0 == other.0 {
            return;
        }
        let (cells, mut own) = (Arc::make_mut(&mut self.0), 0);
        for theirs in other.0.iter() {
            own += ending_by(&cells[own..], theirs.address);
            let is_new = (cells.get(own)).is_none_or(|cell| cell.address >= theirs.extent().end);
            if is_new && adopts(theirs) {
                let mut blank = Cell::new(theirs.address, theirs.bytes, Value::UNKNOWN);
                blank.written = if theirs.address < VECTORS { 0 } else { ALL };
                cells.insert(own, blank);
            }
        }
        let mut rest = &other.0[..];
        cells.retain_mut(|cell| {
            rest = &rest[ending_by(rest, cell.address)..];
            let Some(theirs) = (rest.first()).filter(|theirs| theirs.address < cell.extent().end)
            else {
                return merge(cell, Value::UNKNOWN, 0);
            };
            let value = match theirs.extent() == cell.extent() {
                true if theirs == cell => return true,
                true => Some(theirs.value.clone()),
                false => other.load(cell.address, cell.bytes, || Value::UNKNOWN),
            };
            merge(cell, value.unwrap_or(Value::UNKNOWN), theirs.written)
        });
    }
}

/// How many of the first cells end by an address.
fn ending_by(cells: &[Cell], address: u64) -> usize {
    let before = cells.iter().take_while(|cell| cell.extent().end <= address);
    before.count()
}
