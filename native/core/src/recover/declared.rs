//! Where functions begin and end. Each source has a file, and they merge in order of trust.

mod debug_file;
mod eh_frame;
pub(crate) mod gaps;
mod go_pclntab;
mod mini_debug_info;
mod padding;
mod symbols;

use std::ops::Range;

use rayon::prelude::*;

pub(crate) use debug_file::DebugSymbols;
pub(crate) use symbols::Symbols;

use crate::elf::Image;
use crate::error::Result;
use crate::trace::filler;

pub(crate) type Extent = Range<u64>;

/// What the file shows of its functions, before any tracing.
pub(crate) struct Declared<'a> {
    pub symbols: Symbols<'a>,
    /// The ranges that have unwind data, sorted and disjoint.
    pub unwound: Vec<Extent>,
    /// Sorted and disjoint, and each within one region of code.
    pub functions: Vec<Extent>,
    /// The rest of the code, filler aside.
    pub gaps: Vec<Extent>,
}

pub(crate) fn declared<'a>(image: &Image<'a>, debug: &'a DebugSymbols) -> Result<Declared<'a>> {
    let (symbols, unwound) = rayon::join(
        || Symbols::gather(image, debug),
        || disjoint(image, eh_frame::ranges(image)),
    );
    let symbols = symbols?;
    let mut functions = disjoint(image, symbols.sized_functions().collect());
    let unnamed = uncovered(&unwound, &functions).into_par_iter();
    functions.par_extend(unnamed.flat_map_iter(|range| {
        let is_whole = holder(&unwound, range.start).is_some_and(|at| unwound[at] == range);
        let skipped = match is_whole {
            true => 0,
            false => filler::length(image.code_between(range.start, range.end)),
        };
        symbols.split(range.start + skipped as u64..range.end)
    }));
    functions.sort_by_key(|function| function.start);
    let mut gaps = gaps::find(image, &functions);
    let padded = padding::functions(image, &symbols, &gaps)?;
    if !padded.is_empty() {
        functions.extend(padded);
        functions.sort_by_key(|function| function.start);
        gaps = gaps::find(image, &functions);
    }
    Ok(Declared {
        symbols,
        unwound,
        functions,
        gaps,
    })
}

/// Keep what is in code. A range inside another is dropped; one that overlaps the next is cut.
fn disjoint(image: &Image, mut ranges: Vec<Extent>) -> Vec<Extent> {
    ranges.sort_by_key(|range| (range.start, !range.end));
    let mut kept: Vec<Extent> = Vec::with_capacity(ranges.len());
    for Range { start, end } in ranges {
        let end = start + image.code_between(start, end).len() as u64;
        match kept.last_mut() {
            _ if start == end => continue,
            Some(last) if end <= last.end => continue,
            Some(last) => last.end = last.end.min(start),
            None => {}
        }
        kept.push(start..end);
    }
    kept
}

/// The parts of `ranges` outside `covered`. Both are sorted and disjoint.
fn uncovered(ranges: &[Extent], covered: &[Extent]) -> Vec<Extent> {
    let mut parts = Vec::new();
    let mut covers = covered.iter().peekable();
    for range in ranges {
        let mut next = range.start;
        while let Some(cover) = covers.peek().filter(|cover| cover.start < range.end) {
            if next < cover.start {
                parts.push(next..cover.start);
            }
            next = next.max(cover.end);
            if cover.end > range.end {
                break;
            }
            covers.next();
        }
        if next < range.end {
            parts.push(next..range.end);
        }
    }
    parts
}

/// Cut a range at addresses inside it, which come in order.
fn cut(range: Extent, addresses: impl Iterator<Item = u64>) -> impl Iterator<Item = Extent> {
    let mut start = range.start;
    let pieces =
        (addresses.chain([range.end])).map(move |end| std::mem::replace(&mut start, end)..end);
    pieces.filter(|piece| !piece.is_empty())
}

/// The index of the range that holds an address, among sorted and disjoint ones.
pub(crate) fn holder(ranges: &[Extent], address: u64) -> Option<usize> {
    let index = ranges.partition_point(|range| range.end <= address);
    ranges.get(index)?.contains(&address).then_some(index)
}

/// How many functions a thread takes at a time: enough to fill its lanes, and to leave others some.
pub(crate) fn share(functions: &[Extent]) -> usize {
    (functions.len() / 64).clamp(8, 256)
}
