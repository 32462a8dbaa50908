//! The stack of a thread that is stopped, for a tracer.

use std::ops::Range;
use std::sync::Arc;

use crate::module::Module;
use crate::places::Places;
use crate::unwind::unwind;

/// Each frame in a file, leaf first, as the index of its mapping and its address in that file.
///
/// A mapping is its addresses, its file offset and its file. `registers` are in DWARF's order, and
/// `stack` is a copy from the stack pointer on.
pub fn backtrace(
    mappings: impl Iterator<Item = (Range<u64>, u64, Arc<Module>)>,
    registers: [u64; 17],
    stack: &[u8],
) -> Vec<(usize, u64)> {
    let (mut places, mut chain) = (Places::default(), Vec::new());
    for (index, (range, offset, module)) in mappings.enumerate() {
        let file = (Default::default(), None, Some(index as u64), None);
        places.map(0, [range.start, range.end - range.start, offset], file);
        places.files[index].module = Some(module);
    }
    unwind(&mut places, registers, stack, &mut chain);
    let in_file = |at: u32| Some((places.place(at).file?, places.code(at)?.1));
    chain.into_iter().filter_map(in_file).collect()
}
