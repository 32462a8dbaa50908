//! Bounds in the code that nothing declares, which is where hand-written assembly often is.

use std::collections::BTreeSet;

use super::ranges::holder;
use super::trace::Trace;
use crate::decode::{Reference, Use};
use crate::formats::{Extent, Image};

/// The places in the gaps that the file's data refers to.
pub(super) fn pointed_to(image: &Image, gaps: &[Extent]) -> Vec<Reference> {
    if gaps.is_empty() {
        return Vec::new();
    }
    let pointers = image.tables.pointers().map(|(_, to)| (to, Use::Address));
    let words = image.plain_words().map(|(_, to)| (to, Use::Label));
    let hull = gaps[0].start..gaps[gaps.len() - 1].end;
    let inside = |(to, _): &(u64, Use)| hull.contains(to) && holder(gaps, *to).is_some();
    let found = pointers.chain(words).filter(inside);
    found.map(|(to, how)| Reference::new(to, how)).collect()
}

/// The functions in the gaps, in order.
pub(super) fn functions(trace: &Trace, gaps: &[Extent]) -> Vec<Extent> {
    let sure_starts = trace.sure_starts();
    let tied = tied_by_branches(trace, &sure_starts);
    let mut functions: Vec<Extent> = Vec::new();
    for gap in gaps {
        // Where the last function's jumps go. None stands for a jump through a table.
        let (first, mut exits) = (functions.len(), BTreeSet::new());
        for piece in trace.pieces(gap, &sure_starts) {
            let has_pointer = trace.uses.get(&piece.start) == Some(&Use::Address);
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
            exits.extend(trace.jumps_from(&piece).iter().map(|jump| jump.to));
        }
    }
    functions
}

/// The ranges that conditional jumps span, sorted and disjoint.
fn tied_by_branches(trace: &Trace, sure_starts: &BTreeSet<u64>) -> Vec<Extent> {
    let conditional = trace.jumps.iter().filter(|jump| jump.conditional);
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
