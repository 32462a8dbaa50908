//! A stretch of executable bytes, and what is known of each.

use crate::formats::Extent;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Mark {
    Unseen,
    Data,
    /// The first byte of an instruction.
    Start,
    /// The first byte of an instruction that control does not pass beyond.
    Stop,
    Inside,
    /// Control reaches it, but the decoder does not know it.
    Undecoded,
}

impl Mark {
    pub fn starts_instruction(self) -> bool {
        matches!(self, Mark::Start | Mark::Stop)
    }

    pub fn is_code(self) -> bool {
        !matches!(self, Mark::Unseen | Mark::Data)
    }
}

pub(super) struct Area<'a> {
    pub start: u64,
    pub bytes: &'a [u8],
    pub marks: Vec<Mark>,
}

impl Area<'_> {
    pub fn address(&self, offset: usize) -> u64 {
        self.start + offset as u64
    }

    pub fn offsets(&self, range: &Extent) -> std::ops::Range<usize> {
        (range.start - self.start) as usize..(range.end - self.start) as usize
    }
}

/// The index of the area that holds an address, and the offset in it.
pub(super) fn find_area(areas: &[Area], address: u64) -> Option<(usize, usize)> {
    let index = areas
        .partition_point(|area| area.start <= address)
        .checked_sub(1)?;
    let offset = (address - areas[index].start) as usize;
    (offset < areas[index].bytes.len()).then_some((index, offset))
}
