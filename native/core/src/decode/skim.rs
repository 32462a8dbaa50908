//! The fast path. Most functions hold only baseline instructions, and need only be counted.
//!
//! An instruction's start is known only once the one before it is measured. So four functions are
//! decoded at once, each with its own cursor, and the CPU can overlap their length look-ups.

use iced_x86::{Decoder, DecoderOptions};

use super::features::features;
use super::reference::Reference;
use super::shape::{Head, Shape};
use crate::formats::{Extent, Image};

const CURSORS: usize = 4;
const BATCH: usize = 64;

/// How many functions a thread takes at a time: enough for all its cursors, and few enough to share.
pub(crate) fn functions_per_task(functions: &[Extent]) -> usize {
    (functions.len() / 64).clamp(8, 256)
}

/// The number of instructions in each function that decodes to its very end as baseline x86-64.
///
/// `note` gets their references, short jumps aside, with the function's index and in no set order.
/// It may also get some from a function that turns out not to be baseline.
pub(crate) fn skim(
    image: &Image,
    functions: &[Extent],
    note: impl FnMut(usize, Reference),
) -> Vec<Option<u32>> {
    let code = |function: &Extent| image.code_between(function.start, function.end);
    let mut skimmer = Skimmer {
        functions,
        code: functions.iter().map(code).collect(),
        counts: vec![None; functions.len() + 1],
        started: 0,
        note,
    };
    // The cursors jump about too much for the CPU's prefetcher, so read ahead in order.
    let lines = skimmer.code.iter().flat_map(|code| code.iter().step_by(64));
    std::hint::black_box(lines.fold(0, |all, byte| all ^ byte));
    let mut cursors = [(); CURSORS].map(|()| skimmer.next_cursor());
    skimmer.run(&mut cursors);
    cursors
        .into_iter()
        .for_each(|cursor| skimmer.run(&mut [cursor]));
    skimmer.counts.truncate(functions.len());
    skimmer.counts
}

struct Cursor<'a> {
    function: usize,
    rest: &'a [u8],
    count: u32,
}

impl<'a> Cursor<'a> {
    fn advance(&mut self, rest: &'a [u8]) {
        self.rest = rest;
        self.count = self.count.wrapping_add(1);
    }

    fn referrer(&self, shape: Shape) -> Referrer {
        Referrer {
            function: self.function,
            bytes_after: self.rest.len(),
            shape,
        }
    }
}

/// An instruction that ends in a reference.
#[derive(Clone, Copy, Default)]
struct Referrer {
    function: usize,
    bytes_after: usize,
    shape: Shape,
}

struct Skimmer<'a, Note> {
    functions: &'a [Extent],
    code: Vec<&'a [u8]>,
    counts: Vec<Option<u32>>,
    started: usize,
    note: Note,
}

impl<'a, Note: FnMut(usize, Reference)> Skimmer<'a, Note> {
    /// Past the last function comes an empty one.
    fn next_cursor(&mut self) -> Cursor<'a> {
        let function = self.started;
        self.started = self.code.len().min(function + 1);
        Cursor {
            function,
            rest: self.code.get(function).copied().unwrap_or_default(),
            count: 0,
        }
    }

    /// Advance the cursors until one finds no function left to take.
    fn run<const N: usize>(&mut self, cursors: &mut [Cursor<'a>; N]) {
        // Noting a reference at once would take a branch that cannot be predicted.
        let mut batch = [Referrer::default(); BATCH];
        let mut has_work = true;
        while has_work {
            let mut batched = 0;
            while has_work && batched + N <= BATCH {
                for cursor in &mut *cursors {
                    if let Some(head) = cursor.rest.first_chunk().map(Head::new)
                        && let Some(shape) = head.shape()
                        && let Some(rest) = cursor.rest.get(head.length(shape)..)
                    {
                        cursor.advance(rest);
                        batch[batched % BATCH] = cursor.referrer(shape);
                        batched += usize::from(shape.has_reference());
                    } else {
                        has_work &= self.step_slowly(cursor);
                    }
                }
            }
            batch[..batched].iter().for_each(|at| self.read(at));
        }
    }

    fn address(&self, function: usize, bytes_after: usize) -> u64 {
        self.functions[function].start + (self.code[function].len() - bytes_after) as u64
    }

    fn read(&mut self, at: &Referrer) {
        let code = self.code[at.function];
        if let Some(&field) = code[..code.len() - at.bytes_after].last_chunk() {
            let end = self.address(at.function, at.bytes_after);
            (self.note)(at.function, at.shape.reference(field, end));
        }
    }

    /// Take an instruction of unknown shape, or the last few and then the next function.
    /// Returns whether the cursor still has work.
    #[cold]
    fn step_slowly(&mut self, cursor: &mut Cursor<'a>) -> bool {
        loop {
            if cursor.rest.is_empty() {
                self.counts[cursor.function] = Some(cursor.count);
                break;
            }
            match self.step(cursor) {
                Some(()) if cursor.rest.len() >= 8 => return true,
                Some(()) => {}
                None => break,
            }
        }
        *cursor = self.next_cursor();
        cursor.function < self.code.len()
    }

    fn step(&mut self, cursor: &mut Cursor<'a>) -> Option<()> {
        let padded = std::array::from_fn(|at| cursor.rest.get(at).copied().unwrap_or(0));
        let head = Head::new(&padded);
        if head.shape().is_none() {
            let address = self.address(cursor.function, cursor.rest.len());
            let mut decoder = Decoder::with_ip(64, cursor.rest, address, DecoderOptions::NONE);
            let instruction = decoder.decode();
            // Zeros decode, but are more likely data, or code that has been wiped out.
            if instruction.is_invalid()
                || cursor.rest.starts_with(&[0, 0])
                || !features(&instruction).is_empty()
            {
                return None;
            }
            // A new shape is read back from the table, so that its first use acts like later ones.
            if !head.learn(&instruction) {
                if let Some(reference) = Reference::made_by(&instruction) {
                    (self.note)(cursor.function, reference);
                }
                cursor.advance(&cursor.rest[instruction.len()..]);
                return Some(());
            }
        }
        let shape = head.shape()?;
        cursor.advance(cursor.rest.get(head.length(shape)..)?);
        if shape.has_reference() {
            self.read(&cursor.referrer(shape));
        }
        Some(())
    }
}
