//! The stack of a thread that is stopped, for a tracer.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use avxkit_core::FileOffset;

use crate::address::{Position, RuntimeAddress};
use crate::module::Module;
use crate::places::{Code, File, Places};
use crate::unwind::Unwinder;

/// Each frame in a file, leaf first, as the index of its mapping and its address in that file.
///
/// `registers` are in DWARF's order, and `stack` is a copy from the stack pointer on.
pub fn backtrace(
    mappings: &[(Range<u64>, FileOffset, Arc<Module>)],
    registers: [u64; 17],
    stack: &[u8],
) -> io::Result<Vec<(usize, u64)>> {
    let mut open = |file: &File| Ok(Code::Module(mappings[file.inode as usize].2.clone()));
    let mut places = Places::new(&mut open, false);
    for (index, (range, offset, _)) in mappings.iter().enumerate() {
        let file = File {
            inode: index as u64,
            ..File::default()
        };
        let start = RuntimeAddress(range.start);
        places.map(0, start, range.end - range.start, *offset, file);
    }
    let mut chain = Vec::new();
    Unwinder::default().unwind(&mut places, registers, stack, &mut chain)?;
    let frames = chain.into_iter().filter_map(|place| {
        let place = &places.all[place as usize];
        let index = places.files[place.file? as usize].0.inode as usize;
        let Position::InFile(offset) = place.position else {
            return None;
        };
        Some((index, mappings[index].2.address_of(offset)?.0))
    });
    Ok(frames.collect())
}
