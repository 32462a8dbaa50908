//! Bounds in the code that nothing declares, which is where hand-written assembly often is.

use std::collections::BTreeSet;

use rayon::prelude::*;

use super::ranges::{holder, uncovered};
use super::symbols::Symbols;
use super::trace::{Hole, Traced, Tracer};
use crate::decode::{Reference, Use, padding};
use crate::formats::{Extent, Image};

/// The stretches of code outside all `functions` that hold more than padding.
pub(super) fn find(image: &Image, functions: &[Extent]) -> Vec<Extent> {
    let regions: Vec<_> = image.code.iter().map(|r| r.address..r.end()).collect();
    let gaps = uncovered(&regions, functions);
    let kept = gaps.par_chunks(256).flat_map_iter(|gaps| {
        let contents: Vec<_> = gaps.iter().map(|gap| image.code_of(gap)).collect();
        // Each gap is a cache miss. In a loop with no branch on the bytes, the misses overlap.
        let firsts = contents.iter().filter_map(|bytes| bytes.first());
        std::hint::black_box(firsts.fold(0, |all, byte| all ^ byte));
        let with_code = (gaps.iter().zip(contents)).filter(|(_, bytes)| !padding::is_all(bytes));
        with_code.map(|(gap, _)| gap.clone())
    });
    kept.collect()
}

/// The places in the gaps that the file's data refers to.
pub(super) fn pointed_to(image: &Image, gaps: &[Extent]) -> Vec<Reference> {
    let (Some(first), Some(last)) = (gaps.first(), gaps.last()) else {
        return Vec::new();
    };
    let pointers = image.tables.pointers();
    let mut references: Vec<_> = (pointers.filter(|&(_, to)| holder(gaps, to).is_some()))
        .map(|(_, pointer)| Reference::new(pointer, Use::Address))
        .collect();
    if image.is_position_dependent() {
        let words = image.memory.words().map(|(_, word)| word);
        let inside = words.filter(|word| (first.start..last.end).contains(word));
        references.extend(inside.map(|word| Reference::new(word, Use::Label)));
    }
    references
}

/// The functions in the gaps, in order, given the references to them from declared functions and from data.
pub(super) fn recover(
    image: &Image,
    symbols: &Symbols,
    gaps: &[Extent],
    references: impl Iterator<Item = Reference>,
) -> (Vec<Extent>, Vec<Hole>) {
    if gaps.is_empty() {
        return Default::default();
    }
    let mut tracer = Tracer::new(image, gaps);
    for gap in gaps {
        tracer.note_symbols(symbols.within(gap));
    }
    let entries = (image.entries.iter()).map(|&entry| Reference::new(entry, Use::Call));
    (entries.chain(references)).for_each(|reference| tracer.note(reference));
    let traced = tracer.run();
    let functions = cut_into_functions(&traced, gaps);
    let holes = functions.iter().flat_map(|f| traced.holes(f)).collect();
    (functions, holes)
}

fn cut_into_functions(traced: &Traced, gaps: &[Extent]) -> Vec<Extent> {
    // These start a function, whatever surrounds them.
    let is_sure = |address: u64, how| match how {
        Use::Call | Use::Export => traced.starts_instruction(address),
        Use::Address => address.is_multiple_of(16) && traced.follows_a_stop(address),
        _ => false,
    };
    let uses = traced.uses.iter().filter(|&(&at, &how)| is_sure(at, how));
    let sure_starts: BTreeSet<u64> = uses.map(|(&address, _)| address).collect();
    let tied = tied_by_branches(traced, &sure_starts);
    let mut functions: Vec<Extent> = Vec::new();
    for gap in gaps {
        // Where the last function's jumps go. None stands for a jump through a table.
        let (first, mut exits) = (functions.len(), BTreeSet::new());
        for piece in traced.pieces(gap, &sure_starts) {
            let has_pointer = traced.uses.get(&piece.start) == Some(&Use::Address);
            let continues = holder(&tied, piece.start).is_some()
                || exits.contains(&Some(piece.start))
                || (exits.contains(&None) && !has_pointer);
            match functions[first..].last_mut() {
                Some(last) if continues && !sure_starts.contains(&piece.start) => {
                    last.end = piece.end
                }
                _ => {
                    functions.push(piece.clone());
                    exits.clear();
                }
            }
            exits.extend(traced.jumps_from(&piece).iter().map(|jump| jump.to));
        }
    }
    functions
}

/// The ranges that conditional jumps span, sorted and disjoint.
fn tied_by_branches(traced: &Traced, sure_starts: &BTreeSet<u64>) -> Vec<Extent> {
    let conditional = traced.jumps.iter().filter(|jump| jump.conditional);
    let mut spans: Vec<Extent> = conditional
        .filter_map(|jump| Some(jump.from.min(jump.to?) + 1..jump.from.max(jump.to?) + 1))
        .filter(|span| sure_starts.range(span.clone()).next().is_none())
        .collect();
    spans.sort_unstable_by_key(|span| span.start);
    spans.dedup_by(|next, kept| {
        let overlaps = next.start <= kept.end;
        if overlaps {
            kept.end = kept.end.max(next.end);
        }
        overlaps
    });
    spans
}
