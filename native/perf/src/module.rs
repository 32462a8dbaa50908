//! An executable or shared library that ran.

use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::OnceLock;

use avxkit_core::{Binary, FileOffset, Result};
use object::read::elf::ElfFile64;
use object::{LittleEndian, Object, ObjectSection, ObjectSegment};

const MOST_THREADS: usize = 4;

/// An address as the file's own symbols and unwind tables count.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ImageAddress(pub u64);

/// Unwinding by its tables needs no scan, so a large library does not hold up the samples.
pub struct Module {
    pub has_lines: bool,
    binary: Binary,
    scanned: OnceLock<()>,
    /// The address of each loaded segment, and where it lies in the file.
    segments: Vec<(u64, Range<u64>)>,
    eh_frame: Option<(u64, Range<u64>)>,
    /// The first address that each entry of `.eh_frame` covers, and where that entry is. Sorted.
    pub(crate) unwind_index: OnceLock<Vec<(u64, usize)>>,
}

impl Module {
    pub fn open(path: &Path, debug_file: Option<&Path>) -> Result<Self> {
        let mut binary = Binary::open(path)?;
        if let Some(debug_file) = debug_file {
            binary = binary.with_debug_file(debug_file)?;
        }
        let (mut segments, mut eh_frame, mut has_lines) = (Vec::new(), None, false);
        if let Ok(elf) = ElfFile64::<LittleEndian>::parse(binary.bytes()) {
            let span = |(offset, size): (u64, u64)| offset..offset.saturating_add(size);
            segments.extend(elf.segments().map(|s| (s.address(), span(s.file_range()))));
            has_lines = elf.section_by_name(".debug_line").is_some();
            let section = elf.section_by_name(".eh_frame");
            eh_frame = section.and_then(|s| Some((s.address(), span(s.file_range()?))));
        }
        Ok(Module {
            has_lines,
            binary,
            scanned: OnceLock::new(),
            segments,
            eh_frame,
            unwind_index: OnceLock::new(),
        })
    }

    /// With its functions found.
    pub fn binary(&self) -> Result<&Binary> {
        if self.scanned.get().is_none() {
            in_parallel(|| self.scanned.get_or_init(|| drop(self.binary.extent_at(0))))?;
        }
        Ok(&self.binary)
    }

    pub(crate) fn address_of(&self, FileOffset(offset): FileOffset) -> Option<ImageAddress> {
        let (address, span) = self.segments.iter().find(|(_, s)| s.contains(&offset))?;
        Some(ImageAddress(address.wrapping_add(offset - span.start)))
    }

    /// From an address to the end of the file.
    pub(crate) fn bytes_from(&self, ImageAddress(address): ImageAddress) -> Option<&[u8]> {
        let offset = self.segments.iter().find_map(|(start, span)| {
            let offset = address.checked_sub(*start)?.checked_add(span.start)?;
            span.contains(&offset).then_some(offset)
        })?;
        self.binary.bytes().get(offset as usize..)
    }

    /// The section's address and its bytes.
    pub(crate) fn eh_frame(&self) -> Option<(u64, &[u8])> {
        let (address, span) = self.eh_frame.as_ref()?;
        let span = span.start as usize..span.end as usize;
        Some((*address, self.binary.bytes().get(span)?))
    }
}

/// On threads that end with the work, because rayon's own would not survive a fork.
pub(crate) fn in_parallel<T: Send>(work: impl Send + FnOnce() -> T) -> io::Result<T> {
    let threads = std::thread::available_parallelism().map_or(1, usize::from);
    let pool = rayon::ThreadPoolBuilder::new().num_threads(threads.min(MOST_THREADS));
    Ok(pool.build().map_err(io::Error::other)?.install(work))
}
