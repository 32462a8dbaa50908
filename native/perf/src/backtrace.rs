//! The stack of a thread that is stopped, for a tracer.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use avxkit_core::FileOffset;

use crate::module::Module;
use crate::places::Places;
use crate::unwind::Unwinder;

/// Each frame in a file, leaf first, as the index of its mapping and its address in that file.
///
/// `registers` are in DWARF's order, and `stack` is a copy from the stack pointer on.
pub fn backtrace(
    mappings: &[(Range<u64>, FileOffset, Arc<Module>)],
    registers: [u64; 17],
    stack: &[u8],
) -> io::Result<Vec<(usize, u64)>> {
    let mut places = Places::default();
    for (index, (range, offset, module)) in mappings.iter().enumerate() {
        let file = (Default::default(), None, Some(index as u64), None);
        places.map(0, [range.start, range.end - range.start, offset.0], file);
        places.files[index].module = Some(module.clone());
    }
    let mut chain = Vec::new();
    Unwinder::default().unwind(&mut places, registers, stack, &mut chain);
    let in_file = |at: u32| Some((places.place(at).file?, places.code(at)?.1));
    Ok(chain.into_iter().filter_map(in_file).collect())
}
