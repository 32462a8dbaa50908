//! Bounds from the `int3` padding between functions, for large programs with no unwind data.
//!
//! Tracing is serial and keeps a mark for each byte. This first takes from a large gap, in
//! parallel, the padded functions that decode as baseline x86-64. The tracer gets the rest.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use rayon::prelude::*;

use super::ranges::cut;
use super::symbols::Symbols;
use crate::decode::{Reference, Use, functions_per_task, padding, skim};
use crate::formats::{Extent, Image};

const LARGE_GAP: u64 = 1 << 20;
const ALIGNMENT: u64 = 16;

pub(super) fn functions(image: &Image, symbols: &Symbols, gaps: &[Extent]) -> Vec<Extent> {
    let large = gaps.iter().filter(|gap| gap.end - gap.start >= LARGE_GAP);
    let mut functions = Vec::new();
    for gap in large {
        // A function that ends at or next to an aligned address has too little padding to show.
        let entries = Entries::new(gap);
        let mut pieces = padded_pieces(image, gap);
        let sound: Vec<_> = (pieces.par_chunks(functions_per_task(&pieces)))
            .flat_map_iter(|pieces| which_are_baseline(image, pieces, &entries))
            .collect();
        // A piece also fails if its "padding" is part of a constant, and then the next starts wrong.
        let mut trusted = (0..sound.len()).map(|at| sound[at] && sound[at.saturating_sub(1)]);
        pieces.retain(|_| trusted.next() == Some(true));
        if !pieces.is_empty() {
            (image.tables.pointers()).for_each(|(_, pointer)| entries.add(pointer));
        }
        let pieces = symbols.split(pieces.into_iter()).into_iter();
        functions.extend(pieces.flat_map(|piece| entries.split(piece)));
    }
    functions
}

/// The stretches that end in two or more `int3` and then an aligned address.
fn padded_pieces(image: &Image, gap: &Extent) -> Vec<Extent> {
    let code = image.code_between(gap.start, gap.end);
    let first = (gap.start.next_multiple_of(ALIGNMENT) - gap.start) as usize;
    let aligned = (first..=code.len()).step_by(ALIGNMENT as usize);
    let mut start = padding::length(code);
    let mut pieces = Vec::new();
    for end in aligned.filter(|&end| code[..end].ends_with(&[0xcc, 0xcc])) {
        let length = padding::length_before_int3(code.get(start..end).unwrap_or_default());
        if length > 0 {
            pieces.push(gap.start + start as u64..gap.start + (start + length) as u64);
        }
        start = start.max(end);
    }
    pieces
}

fn which_are_baseline(image: &Image, pieces: &[Extent], entries: &Entries) -> Vec<bool> {
    let counts = skim(image, pieces, |index, Reference { target, how }| {
        if how == Use::Call || (how >= Use::Address && !pieces[index].contains(&target)) {
            entries.add(target);
        }
    });
    counts.iter().map(Option::is_some).collect()
}

/// The aligned addresses of a gap that are called or pointed to, a bit for each.
struct Entries {
    first: u64,
    bits: Vec<AtomicU64>,
}

impl Entries {
    fn new(gap: &Extent) -> Self {
        let words = (gap.end - gap.start) / ALIGNMENT / 64 + 2;
        Entries {
            first: gap.start / ALIGNMENT,
            bits: (0..words).map(|_| AtomicU64::new(0)).collect(),
        }
    }

    fn bit(&self, address: u64) -> Option<(&AtomicU64, u64)> {
        let index = (address / ALIGNMENT).checked_sub(self.first)?;
        let word = self.bits.get((index / 64) as usize)?;
        address
            .is_multiple_of(ALIGNMENT)
            .then_some((word, 1 << (index % 64)))
    }

    fn add(&self, address: u64) {
        if let Some((word, mask)) = self.bit(address) {
            word.fetch_or(mask, Relaxed);
        }
    }

    fn split(&self, piece: Extent) -> impl Iterator<Item = Extent> {
        let is_entry = |&at: &u64| {
            self.bit(at)
                .is_some_and(|(word, mask)| word.load(Relaxed) & mask != 0)
        };
        let aligned =
            (piece.start.next_multiple_of(ALIGNMENT)..piece.end).step_by(ALIGNMENT as usize);
        cut(piece, aligned.filter(is_entry))
    }
}
