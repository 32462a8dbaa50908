//! The bytes of a recording.

use std::borrow::Cow;
use std::io::{self, Read, Seek, SeekFrom};

use memmap2::{Mmap, UncheckedAdvice};

/// A mapped file's pages are let go in steps of this size, one step behind the reader.
const RELEASE_STEP: usize = 8 << 20;
/// A damaged file may state any size, so no more than this is allocated before it has been read.
const LARGEST_RECORD: u64 = 1 << 16;

/// One in the pipe format is never asked to seek.
pub trait Source: Read + Seek {}

impl<T: Read + Seek> Source for T {}

pub enum Input<'a> {
    /// With the position in it. Most of a recording is copies of stacks, of which the unwinder
    /// needs a few words each. Mapping the file spares copying the rest.
    Mapped(&'a Mmap, usize),
    Streamed(Box<dyn Source + 'a>),
}

impl<'a> Input<'a> {
    /// Gives fewer bytes only at the end.
    pub(crate) fn take(&mut self, size: u64) -> io::Result<Cow<'a, [u8]>> {
        match self {
            Input::Mapped(map, position) => {
                let start = map.len().min(*position);
                *position = map.len().min(start.saturating_add(size as usize));
                let step = *position / RELEASE_STEP;
                if step > start / RELEASE_STEP && step >= 2 {
                    let (advice, from) = (UncheckedAdvice::DontNeed, (step - 2) * RELEASE_STEP);
                    // SAFETY: nothing wrote to these pages, so they come back the same if read.
                    unsafe { map.unchecked_advise_range(advice, from, RELEASE_STEP)? };
                }
                Ok(Cow::Borrowed(&map[start..*position]))
            }
            Input::Streamed(source) => {
                let mut bytes = Vec::with_capacity(size.min(LARGEST_RECORD) as usize);
                source.take(size).read_to_end(&mut bytes)?;
                Ok(Cow::Owned(bytes))
            }
        }
    }

    pub(crate) fn seek(&mut self, to: u64) -> io::Result<()> {
        match self {
            Input::Mapped(_, position) => *position = to as usize,
            Input::Streamed(source) => drop(source.seek(SeekFrom::Start(to))?),
        }
        Ok(())
    }
}

pub(crate) fn damage(what: &str) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, what)
}
