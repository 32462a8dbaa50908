//! Operations on sorted ranges of addresses.

use crate::formats::Extent;

/// The parts of `ranges` outside `covered`. Both are sorted and disjoint.
pub(super) fn uncovered(ranges: &[Extent], covered: &[Extent]) -> Vec<Extent> {
    let (mut parts, mut rest) = (Vec::new(), covered);
    for range in ranges {
        rest = &rest[rest.iter().take_while(|c| c.end <= range.start).count()..];
        let mut next = range.start;
        for cover in rest.iter().take_while(|cover| cover.start < range.end) {
            parts.extend((next < cover.start).then_some(next..cover.start));
            next = cover.end;
        }
        parts.extend((next < range.end).then_some(next..range.end));
    }
    parts
}

/// Cut a range at addresses inside it, which come in order.
pub(super) fn cut(
    range: Extent,
    addresses: impl Iterator<Item = u64>,
) -> impl Iterator<Item = Extent> {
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

/// The items whose address lies in a range, among those that are sorted by it.
pub(crate) fn between<'i, T>(items: &'i [T], range: &Extent, at: impl Fn(&T) -> u64) -> &'i [T] {
    let rest = &items[items.partition_point(|item| at(item) < range.start)..];
    &rest[..rest.partition_point(|item| at(item) < range.end)]
}
