//! What a trace has found: a mark for each byte, and the jumps and uses among them.

use std::collections::{BTreeMap, BTreeSet};

use iced_x86::{Decoder, DecoderOptions};

use crate::decode::{Reference, Use, padding};
use crate::formats::Extent;
use crate::recover::ranges::between;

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
    pub fn is_code(self) -> bool {
        !matches!(self, Mark::Unseen | Mark::Data)
    }
}

/// A stretch of executable bytes.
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
    let index = (areas.partition_point(|area| area.start <= address)).checked_sub(1)?;
    let offset = (address - areas[index].start) as usize;
    (offset < areas[index].bytes.len()).then_some((index, offset))
}

#[derive(Clone, Copy)]
pub(crate) struct Jump {
    pub from: u64,
    /// None for a jump through a register or a table.
    pub to: Option<u64>,
    pub conditional: bool,
}

/// Bytes inside a function that are not known instructions.
pub(crate) struct Hole {
    pub extent: Extent,
    /// If not, they may be code that the decoder does not know.
    pub is_data: bool,
}

#[derive(Default)]
pub(crate) struct Traced<'a> {
    pub(super) areas: Vec<Area<'a>>,
    pub(super) is_function: bool,
    /// The strongest use of each address in the traced ranges, jumps within them aside.
    pub uses: BTreeMap<u64, Use>,
    /// In address order, once the trace is done.
    pub jumps: Vec<Jump>,
    /// A function's references to outside itself.
    pub outgoing: Vec<Reference>,
}

impl Traced<'_> {
    pub(super) fn find(&self, address: u64) -> Option<(usize, usize)> {
        find_area(&self.areas, address)
    }

    fn area(&self, address: u64) -> (&Area<'_>, usize) {
        let (index, offset) = find_area(&self.areas, address).expect("a traced address");
        (&self.areas[index], offset)
    }

    pub fn starts_instruction(&self, address: u64) -> bool {
        let (area, offset) = self.area(address);
        matches!(area.marks[offset], Mark::Start | Mark::Stop)
    }

    /// Whether code starts here that the code before does not run into.
    pub fn follows_a_stop(&self, address: u64) -> bool {
        let (area, offset) = self.area(address);
        let before = area.marks[..offset].iter().rfind(|&&m| m != Mark::Inside);
        self.starts_instruction(address) && !matches!(before, Some(Mark::Start | Mark::Undecoded))
    }

    pub fn jumps_from(&self, range: &Extent) -> &[Jump] {
        between(&self.jumps, range, |jump| jump.from)
    }

    /// The code in a traced range, cut after each stop and before each of `cuts`.
    pub fn pieces(&self, range: &Extent, cuts: &BTreeSet<u64>) -> Vec<Extent> {
        let (area, _) = self.area(range.start);
        let mut cuts = cuts.range(range.clone()).peekable();
        let mut pieces: Vec<Extent> = Vec::new();
        let mut has_stopped = true;
        for offset in area.offsets(range) {
            let (address, mark) = (area.address(offset), area.marks[offset]);
            has_stopped |= cuts.next_if_eq(&&address).is_some() || !mark.is_code();
            match pieces.last_mut() {
                _ if !mark.is_code() => continue,
                Some(last) if mark == Mark::Inside || !has_stopped => last.end = address + 1,
                _ => pieces.push(address..address + 1),
            }
            if mark != Mark::Inside {
                has_stopped = mark == Mark::Stop;
            }
        }
        pieces
    }

    /// The holes in a function. Padding instructions make none.
    pub fn holes(&self, function: &Extent) -> Vec<Hole> {
        let (area, mut offset) = self.area(function.start);
        let kind = |mark: &Mark| (mark.is_code(), *mark == Mark::Undecoded);
        let mut holes = Vec::new();
        for marks in area.marks[area.offsets(function)].chunk_by(|a, b| kind(a) == kind(b)) {
            let bytes = &area.bytes[offset..offset + marks.len()];
            let extent = area.address(offset)..area.address(offset + marks.len());
            offset += marks.len();
            let is_data = match marks[0] {
                Mark::Undecoded => false,
                mark if mark.is_code() || padding::is_all_instructions(bytes) => continue,
                _ => !self.is_function || self.is_surely_data(&extent, bytes, marks),
            };
            holes.push(Hole { extent, is_data });
        }
        holes
    }

    /// Bytes in a declared function that nothing reaches might still be code that is not known.
    fn is_surely_data(&self, extent: &Extent, bytes: &[u8], marks: &[Mark]) -> bool {
        let before = self.jumps_from(&(extent.start.saturating_sub(5)..extent.start));
        marks.contains(&Mark::Data)
            || before.iter().any(|jump| jump.to == Some(extent.end))
            || self.uses.range(extent.clone()).next().is_some()
            || padding::is_all(bytes)
            || (Decoder::new(64, bytes, DecoderOptions::NONE).iter()).all(|i| !i.is_invalid())
    }
}
