//! The function bounds that a file states. Their sources are merged in order of trust.

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic};
use rayon::prelude::*;

use super::int3_bounds;
use super::ranges::uncovered;
use super::symbols::Symbols;
use super::trace::is_odd;
use crate::decode::padding;
use crate::formats::{Extent, Image};

/// The functions that the file shows before any tracing: sorted, disjoint, and each within one
/// region of code. Also the rest of the code, padding aside. `unwound` is sorted and disjoint.
pub(super) fn declared(image: &Image, symbols: &Symbols, unwound: &[Extent]) -> [Vec<Extent>; 2] {
    let mut functions = disjoint(image, symbols.sized_functions().collect());
    let mut entries = unwound.iter().peekable();
    let unnamed = uncovered(unwound, &functions).into_iter().map(|range| {
        while entries.next_if(|entry| entry.end <= range.start).is_some() {}
        let skipped = match entries.peek() == Some(&&range) {
            true => 0,
            false => padding::length(image.code_of(&range)),
        };
        range.start + skipped as u64..range.end
    });
    functions.extend(symbols.split(unnamed));
    functions.sort_by_key(|function| function.start);
    let likely = disjoint(image, image.likely_functions.clone());
    let likely = uncovered(&likely, &functions).into_par_iter();
    functions.par_extend(likely.filter_map(|range| if_all_code(image, range)));
    functions.sort_by_key(|function| function.start);
    let mut gaps = gaps_between(image, &functions);
    let padded = int3_bounds::functions(image, symbols, &gaps);
    if !padded.is_empty() {
        functions.extend(padded);
        functions.sort_by_key(|function| function.start);
        gaps = gaps_between(image, &functions);
    }
    [functions, gaps]
}

/// The stretches of code outside all `functions` that hold more than padding.
fn gaps_between(image: &Image, functions: &[Extent]) -> Vec<Extent> {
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

/// The range without its padding, if it decodes whole and does not run on. Others are traced.
fn if_all_code(image: &Image, range: Extent) -> Option<Extent> {
    let code = image.code_of(&range);
    let mut last = Instruction::default();
    for instruction in Decoder::with_ip(64, code, range.start, DecoderOptions::NONE) {
        let rest = &code[(instruction.ip() - range.start) as usize..];
        match instruction.mnemonic() {
            _ if last.flow_control() != FlowControl::Next && padding::is_all(rest) => break,
            _ if instruction.is_invalid() || is_odd(&instruction) => return None,
            Mnemonic::Nop | Mnemonic::Int3 => {}
            _ => last = instruction,
        }
    }
    let flow = last.flow_control();
    let runs_on = matches!(flow, FlowControl::Next | FlowControl::ConditionalBranch);
    (!runs_on && !last.is_invalid()).then(|| range.start..last.next_ip())
}

/// Keep what is in code. A range inside another is dropped; one that overlaps the next is cut.
pub(super) fn disjoint(image: &Image, mut ranges: Vec<Extent>) -> Vec<Extent> {
    ranges.par_sort_unstable_by_key(|range| (range.start, !range.end));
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
