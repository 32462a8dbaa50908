//! What a trace found.

use std::collections::{BTreeMap, BTreeSet};

use iced_x86::{Decoder, DecoderOptions};

use super::area::{Area, Mark, find_area};
use crate::decode::{Reference, Use, padding};
use crate::formats::Extent;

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

pub(crate) struct Traced<'a> {
    pub(super) areas: Vec<Area<'a>>,
    pub(super) is_function: bool,
    /// The strongest use of each address in the traced ranges, jumps within them aside.
    pub uses: BTreeMap<u64, Use>,
    /// In address order.
    pub jumps: Vec<Jump>,
    /// A function's references to outside itself.
    pub outgoing: Vec<Reference>,
}

impl Traced<'_> {
    fn area(&self, address: u64) -> (&Area<'_>, usize) {
        let (index, offset) = find_area(&self.areas, address).expect("a traced address");
        (&self.areas[index], offset)
    }

    pub fn starts_instruction(&self, address: u64) -> bool {
        let (area, offset) = self.area(address);
        area.marks[offset].starts_instruction()
    }

    /// Whether code starts here that the code before does not run into.
    pub fn follows_a_stop(&self, address: u64) -> bool {
        let (area, offset) = self.area(address);
        let before = area.marks[..offset].iter().rfind(|&&m| m != Mark::Inside);
        self.starts_instruction(address) && !matches!(before, Some(Mark::Start | Mark::Undecoded))
    }

    pub fn jumps_from(&self, range: &Extent) -> &[Jump] {
        let rest = &self.jumps[self.jumps.partition_point(|j| j.from < range.start)..];
        &rest[..rest.partition_point(|jump| jump.from < range.end)]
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
