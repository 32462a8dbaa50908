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
        // So each aligned address has a bit, which is set if it is called or pointed to.
        let words = (gap.end - gap.start) / ALIGNMENT / 64 + 1;
        let entries: Vec<_> = (0..words).map(|_| AtomicU64::new(0)).collect();
        let bit = |address: u64| {
            let is_entry = gap.contains(&address) && address.is_multiple_of(ALIGNMENT);
            let index = is_entry.then(|| (address - gap.start) / ALIGNMENT)?;
            Some((&entries[index as usize / 64], 1 << (index % 64)))
        };
        let add = |address| bit(address).map(|(word, mask)| word.fetch_or(mask, Relaxed));
        let mut pieces = padded_pieces(image, gap);
        let counts = pieces.par_chunks(functions_per_task(&pieces));
        let counts = counts.flat_map_iter(|pieces| {
            skim(image, pieces, |index, Reference { target, how }| {
                if how == Use::Call || (how >= Use::Address && !pieces[index].contains(&target)) {
                    add(target);
                }
            })
        });
        let sound: Vec<_> = counts.map(|count| count.is_some()).collect();
        // A piece also fails if its "padding" is part of a constant, and then the next starts wrong.
        let mut trusted = (0..sound.len()).map(|at| sound[at] && sound[at.saturating_sub(1)]);
        pieces.retain(|_| trusted.next() == Some(true));
        for (_, pointer) in image.tables.pointers().take_while(|_| !pieces.is_empty()) {
            add(pointer);
        }
        let is_entry = |&at: &u64| bit(at).is_some_and(|(word, m)| word.load(Relaxed) & m != 0);
        for piece in symbols.split(pieces.into_iter()) {
            let first = piece.start.next_multiple_of(ALIGNMENT);
            let aligned = (first..piece.end).step_by(ALIGNMENT as usize);
            functions.extend(cut(piece, aligned.filter(is_entry)));
        }
    }
    functions
}

/// The stretches that end in two or more `int3` and then an aligned address.
fn padded_pieces(image: &Image, gap: &Extent) -> Vec<Extent> {
    let code = image.code_of(gap);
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
