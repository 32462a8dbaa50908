//! Finds the functions that can only be reached in ways that the graph shows. With no way to them
//! there, they never run.

use rustc_hash::FxHashMap;

use super::index::Index;
use super::layout::Layout;
use super::nodes::Nodes;

/// By function, whether a compiler made it, and no offset in the file leads to it. The graph has
/// every call and pointer, but code can also be found by its distance from something else.
pub(super) fn without_hidden_ways(layout: &Layout, index: &Index, nodes: &Nodes) -> Vec<bool> {
    let mut is_plain = vec![false; index.outlines.len()];
    if index.outlines.iter().any(|outline| outline.has_far_offset) {
        return is_plain;
    }
    let image = &layout.program.image;
    let offsets_from = |at: u64| {
        let words = image
            .memory
            .bytes_from(at)
            .unwrap_or_default()
            .as_chunks()
            .0;
        words.iter().map(|&word| i32::from_le_bytes(word) as i64)
    };
    // In `.eh_frame`, the word before a function's offset is the distance back to a header.
    let is_unwind_entry = |place: u64| {
        let back = (offsets_from(place.wrapping_sub(4)).next()).filter(|&back| back > 0);
        back.is_some_and(|back| offsets_from(place.wrapping_sub(back as u64)).next() == Some(0))
    };
    let starts = FxHashMap::from_iter((0..is_plain.len()).map(|f| (layout.start_of(f), f)));
    let is_in_graph = |place| nodes.table_holding(place).is_some() || layout.is_slot(place);
    let loose = (layout.pointers.all.iter()).filter(|&&(place, _)| !is_in_graph(place));
    let mut hidden = Vec::from_iter(loose.map(|&(_, target)| target));
    hidden.extend(&layout.resolvers);
    for section in layout.linkage.data.iter().filter(|data| !data.writable) {
        let extent = section.extent.start.next_multiple_of(4)..section.extent.end;
        for (place, offset) in extent.clone().step_by(4).zip(offsets_from(extent.start)) {
            let target = place.wrapping_add_signed(offset);
            match starts.get(&target) {
                Some(&function) if is_unwind_entry(place) => is_plain[function] = true,
                Some(_) => hidden.push(target),
                None => {}
            }
        }
        // The cases of a `switch` count from its table, and may lie in another function.
        for table in index.taken(extent) {
            let cases = offsets_from(table).map(|offset| table.wrapping_add_signed(offset));
            let next = index.taken(table + 1..section.extent.end).next();
            let cases = cases.take((next.unwrap_or(section.extent.end) - table) as usize / 4);
            hidden.extend(cases.take_while(|&case| layout.function_holding(case).is_some()));
        }
    }
    for function in hidden.iter().flat_map(|&at| layout.function_holding(at)) {
        is_plain[function] = false;
    }
    is_plain
}
