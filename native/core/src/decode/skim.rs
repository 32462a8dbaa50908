//! The fast path. Most functions hold only baseline instructions, and need only be counted.
//!
//! An instruction's start is known only once the one before it is measured. So four functions are
//! decoded at once, each with its own cursor, and the CPU can overlap their length look-ups.

use std::ops::Range;

use iced_x86::{Decoder, DecoderOptions};

use super::features::features;
use super::operand::Reference;
use super::shape::{Head, Shape};
use crate::formats::{Extent, Image};

const CURSORS: usize = 4;
const BATCH: usize = 256;

/// How many functions a thread takes at a time: enough for all its cursors, and few enough to share.
pub(crate) fn functions_per_task(functions: &[Extent]) -> usize {
    (functions.len() / 64).clamp(8, 256)
}

/// The number of instructions in each function that decodes to its very end as baseline x86-64.
/// The functions are sorted, and each lies in one region of code.
///
/// `note` gets their references, short jumps aside, with the function's index and in no set order.
/// It may also get some from a function that turns out not to be baseline.
pub(crate) fn skim(
    image: &Image,
    functions: &[Extent],
    mut note: impl FnMut(usize, Reference),
) -> Vec<Option<u32>> {
    let (mut counts, mut start) = (vec![None; functions.len()], 0);
    while let Some(region) = functions.get(start).and_then(|f| image.region_at(f.start)) {
        let end = functions.partition_point(|function| function.start < region.end());
        // A cursor holds an offset in 32 bits. Larger code is left to the decoder.
        if region.bytes.len() < 1 << 31 {
            let skimmer = Skimmer {
                functions,
                counts: &mut counts,
                waiting: start..end,
                code: &region.bytes,
                address: region.address,
                decoder: Decoder::new(64, &region.bytes, DecoderOptions::NONE),
                round: 0,
                note: &mut note,
            };
            skimmer.take_waiting();
        }
        start = end;
    }
    counts
}

/// A function's index and an offset in the code, in one word so that the hot loop stores them at once.
#[derive(Clone, Copy, Default)]
struct Place(u64);

impl Place {
    fn new(function: usize, offset: usize) -> Self {
        Place((function as u64) << 32 | offset as u64)
    }

    fn function(self) -> usize {
        (self.0 >> 32) as usize
    }

    fn offset(self) -> usize {
        self.0 as u32 as usize
    }

    fn after(self, length: usize) -> Self {
        Place(self.0 + length as u64)
    }
}

#[derive(Clone, Copy)]
struct Cursor {
    next: Place,
    end: Place,
    /// The round before its function's first. It takes one instruction in each, so this counts them.
    since: u32,
}

struct Skimmer<'a, Note> {
    functions: &'a [Extent],
    counts: &'a mut [Option<u32>],
    /// The functions that no cursor has started on. They all lie in `code`.
    waiting: Range<usize>,
    code: &'a [u8],
    address: u64,
    decoder: Decoder<'a>,
    round: u32,
    note: Note,
}

impl<Note: FnMut(usize, Reference)> Skimmer<'_, Note> {
    fn take_waiting(mut self) {
        // The cursors jump about too much for the CPU's prefetcher, so read ahead in order.
        let code = self.waiting.clone().map(|f| &self.code[self.offsets(f)]);
        let lines = code.flat_map(|code| code.iter().step_by(64));
        std::hint::black_box(lines.fold(0, |all, byte| all ^ byte));
        let cursors = [(); CURSORS].map(|()| self.next_cursor());
        let (cursors, round) = (self.run(cursors), self.round);
        for cursor in cursors {
            self.round = round;
            self.run([cursor]);
        }
    }

    fn offsets(&self, function: usize) -> Range<usize> {
        let Range { start, end } = self.functions[function];
        (start - self.address) as usize..(end - self.address) as usize
    }

    /// Once no function is left, one that is empty and has no count.
    fn next_cursor(&mut self) -> Cursor {
        let (function, offsets) = match self.waiting.next() {
            Some(function) => (function, self.offsets(function)),
            None => (self.counts.len(), 0..0),
        };
        Cursor {
            next: Place::new(function, offsets.start),
            end: Place::new(function, offsets.end),
            since: self.round,
        }
    }

    /// Advance the cursors until one finds no function left to take.
    fn run<const N: usize>(&mut self, mut cursors: [Cursor; N]) -> [Cursor; N] {
        // Noting a reference at once would take a branch that cannot be predicted.
        let (mut ends, mut shapes) = ([Place::default(); BATCH], [Shape::default(); BATCH]);
        let (code, mut has_work) = (self.code, true);
        while has_work {
            let mut batched = 0;
            while has_work && batched + N <= BATCH {
                self.round = self.round.wrapping_add(1);
                for cursor in &mut cursors {
                    let at = cursor.next.offset();
                    if cursor.next.0 < cursor.end.0
                        && let Some(bytes) = code.get(at..at + 8).and_then(<[u8]>::first_chunk)
                        && let head = Head::new(bytes)
                        && let Some(shape) = head.shape()
                    {
                        cursor.next = cursor.next.after(head.length(shape));
                        (ends[batched % BATCH], shapes[batched % BATCH]) = (cursor.next, shape);
                        batched += usize::from(shape.has_reference());
                    } else {
                        *cursor = self.step_slowly(*cursor);
                        has_work &= cursor.next.function() < self.counts.len();
                    }
                }
            }
            for (&end, &shape) in ends[..batched].iter().zip(&shapes) {
                self.read(end, shape);
            }
        }
        cursors
    }

    /// Note the reference in the last four bytes of an instruction.
    #[inline(always)]
    fn read(&mut self, end: Place, shape: Shape) {
        if let Some(&field) = self.code.get(..end.offset()).and_then(<[u8]>::last_chunk) {
            let address = self.address + end.offset() as u64;
            (self.note)(end.function(), shape.reference(field, address));
        }
    }

    /// Take an instruction of unknown shape, or go on to the next function.
    #[cold]
    fn step_slowly(&mut self, cursor: Cursor) -> Cursor {
        if cursor.next.0 < cursor.end.0
            && let Some(next) = self.step(cursor.next)
        {
            return Cursor { next, ..cursor };
        }
        if cursor.next.0 == cursor.end.0
            && let Some(count) = self.counts.get_mut(cursor.next.function())
        {
            *count = Some(self.round.wrapping_sub(cursor.since) - 1);
        }
        self.next_cursor()
    }

    /// Decodes one instruction, and returns its end if it is baseline.
    fn step(&mut self, at: Place) -> Option<Place> {
        let first = std::array::from_fn(|i| self.code.get(at.offset() + i).copied().unwrap_or(0));
        self.decoder.set_position(at.offset()).ok()?;
        self.decoder.set_ip(self.address + at.offset() as u64);
        let instruction = self.decoder.decode();
        // Zeros decode, but are more likely data, or code that has been wiped out.
        let is_sound = !instruction.is_invalid() && !first.starts_with(&[0, 0]);
        if !is_sound || !features(&instruction).is_empty() {
            return None;
        }
        let end = at.after(instruction.len());
        match (
            Head::new(&first).learn(&instruction),
            Reference::made_by(&instruction),
        ) {
            // A new shape's first use must act like later ones.
            (Some(shape), _) if shape.has_reference() => self.read(end, shape),
            (None, Some(reference)) => (self.note)(at.function(), reference),
            _ => {}
        }
        Some(end)
    }
}
