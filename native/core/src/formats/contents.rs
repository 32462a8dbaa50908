//! The bytes of a file, and of the debug file that goes with it.

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::path::Path;
use std::sync::OnceLock;

use memmap2::{Mmap, UncheckedAdvice};

use crate::error::Result;

/// A second file with the symbols that were stripped from the first.
#[derive(Default)]
pub(crate) struct DebugFile {
    pub separate: Option<Contents>,
    /// One that the first file carries, once it is unpacked.
    pub embedded: OnceLock<Vec<u8>>,
}

#[derive(Debug)]
pub(crate) enum Contents {
    Mapped(Mmap),
    Copied(Vec<u8>),
}

impl Contents {
    pub fn map(path: &Path) -> Result<Self> {
        // Opening a FIFO would block.
        if !path.metadata()?.is_file() {
            return Err(io::Error::other("not a regular file").into());
        }
        // SAFETY: as with ld.so, the file must not be rewritten in place while it is mapped.
        Ok(Contents::Mapped(unsafe { Mmap::map(&File::open(path)?)? }))
    }

    /// Give back the pages, so that memory does not grow with the number of open files.
    pub fn release(&self) {
        if let Contents::Mapped(map) = self {
            // SAFETY: the mapping is read-only, so its pages come back from the file unchanged.
            let _ = unsafe { map.unchecked_advise(UncheckedAdvice::DontNeed) };
        }
    }
}

impl Deref for Contents {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        match self {
            Contents::Mapped(map) => map,
            Contents::Copied(bytes) => bytes,
        }
    }
}
