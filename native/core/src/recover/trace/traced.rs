//! The state of a trace: a mark for each byte, the jumps and uses among them, and what to try next.

use std::collections::{BTreeMap, BTreeSet};

use iced_x86::{Decoder, DecoderOptions};

use crate::decode::{Reference, Use, padding};
use crate::formats::{Extent, Image};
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

/// How far an address is believed to start code, before it is decoded.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Trust {
    /// An aligned address in the middle of data. It must lead to a good deal of code.
    #[default]
    Guess,
    /// It must end in a return or a jump, and hold few odd instructions.
    Possible,
    /// It must only decode.
    Likely,
    /// Control reaches it.
    Sure,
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

    /// Up to 256 bytes of it, so that a long run of padding is not measured from each place in it.
    pub fn padding_at(&self, offset: usize) -> usize {
        padding::length(&self.bytes[offset..self.bytes.len().min(offset + 256)])
    }
}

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

pub(crate) struct Trace<'a> {
    pub(super) image: &'a Image<'a>,
    pub(super) areas: Vec<Area<'a>>,
    /// Whether the one area is a function with known bounds.
    pub(super) is_function: bool,
    /// Whether that function has a jump table, whose cases nothing seems to reach.
    pub(super) has_hidden_cases: bool,
    /// The strongest use of each address in the areas, jumps within them aside.
    pub uses: BTreeMap<u64, Use>,
    /// In address order, once the trace is done.
    pub jumps: Vec<Jump>,
    /// A function's references to outside itself.
    pub outgoing: Vec<Reference>,
    /// Addresses yet to be decoded: those that control reaches, and those that may be code.
    pub(super) reached: Vec<u64>,
    pub(super) candidates: BTreeMap<u64, Trust>,
    /// How many more bytes may be decoded in vain. This keeps the time linear.
    pub(super) retries: usize,
}

impl<'a> Trace<'a> {
    /// The ranges are sorted and disjoint, and each is within one region of code.
    pub fn new(image: &'a Image<'a>, ranges: &[Extent]) -> Self {
        const RETRIES_PER_BYTE: usize = 16;
        let size = |range| image.code_of(range).len();
        let area = |range: &Extent| Area {
            start: range.start,
            bytes: image.code_of(range),
            marks: vec![Mark::Unseen; (range.end - range.start) as usize],
        };
        Trace {
            image,
            areas: ranges.iter().map(area).collect(),
            is_function: false,
            has_hidden_cases: false,
            uses: BTreeMap::new(),
            jumps: Vec::new(),
            outgoing: Vec::new(),
            reached: Vec::new(),
            candidates: BTreeMap::new(),
            retries: RETRIES_PER_BYTE * ranges.iter().map(size).sum::<usize>(),
        }
    }

    /// The index of the area that holds an address, and the offset in it.
    pub(super) fn find(&self, address: u64) -> Option<(usize, usize)> {
        let index = (self.areas.partition_point(|area| area.start <= address)).checked_sub(1)?;
        let offset = (address - self.areas[index].start) as usize;
        (offset < self.areas[index].bytes.len()).then_some((index, offset))
    }

    fn area(&self, address: u64) -> (&Area<'_>, usize) {
        let (index, offset) = self.find(address).expect("a traced address");
        (&self.areas[index], offset)
    }

    /// The addresses that start a function, whatever surrounds them.
    pub fn sure_starts(&self) -> BTreeSet<u64> {
        let is_sure = |&(&address, &how): &(&u64, &Use)| {
            let (area, offset) = self.area(address);
            let mut before = area.marks[..offset].iter().filter(|&&m| m != Mark::Inside);
            let mut is_run_into =
                || matches!(before.next_back(), Some(Mark::Start | Mark::Undecoded));
            match how {
                _ if !matches!(area.marks[offset], Mark::Start | Mark::Stop) => false,
                Use::Address => address.is_multiple_of(16) && !is_run_into(),
                _ => matches!(how, Use::Call | Use::Export),
            }
        };
        let uses = self.uses.iter().filter(is_sure);
        uses.map(|(&address, _)| address).collect()
    }

    pub fn jumps_from(&self, range: &Extent) -> &[Jump] {
        between(&self.jumps, range, |jump| jump.from)
    }

    /// The code in one of the traced ranges, cut after each stop and before each of `cuts`.
    pub fn pieces(&self, range: &Extent, cuts: &BTreeSet<u64>) -> Vec<Extent> {
        let mut cuts = cuts.range(range.clone()).peekable();
        let (mut pieces, mut has_stopped) = (Vec::<Extent>::new(), true);
        for (address, &mark) in range.clone().zip(&self.area(range.start).0.marks) {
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
        let marks = &area.marks[offset..(function.end - area.start) as usize];
        let kind = |mark: &Mark| (mark.is_code(), *mark == Mark::Undecoded);
        let mut holes = Vec::new();
        for marks in marks.chunk_by(|a, b| kind(a) == kind(b)) {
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
