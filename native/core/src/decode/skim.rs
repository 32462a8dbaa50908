//! The fast path. Most functions hold only baseline instructions, and need only be counted.
//!
//! Where an instruction starts depends on the one before it, so one function leaves most of the
//! CPU idle. Several advance in turn, each in a lane.

mod shape;

use iced_x86::{Decoder, DecoderOptions};

use crate::bounds::Extent;
use crate::classify;
use crate::elf::Image;
use crate::trace::Reference;
use shape::{Head, Shape};

const LANES: usize = 4;
const BATCH: usize = 64;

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
    // The lanes jump about too much for the CPU's prefetcher, so read ahead in order.
    let lines = skimmer.code.iter().flat_map(|code| code.iter().step_by(64));
    std::hint::black_box(lines.fold(0, |all, byte| all ^ byte));
    let mut lanes = [(); LANES].map(|()| skimmer.next_lane());
    skimmer.run(&mut lanes);
    lanes.into_iter().for_each(|lane| skimmer.run(&mut [lane]));
    skimmer.counts.truncate(functions.len());
    skimmer.counts
}

struct Lane<'a> {
    function: usize,
    rest: &'a [u8],
    count: u32,
}

impl<'a> Lane<'a> {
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
    fn next_lane(&mut self) -> Lane<'a> {
        let function = self.started;
        self.started = self.code.len().min(function + 1);
        Lane {
            function,
            rest: self.code.get(function).copied().unwrap_or_default(),
            count: 0,
        }
    }

    /// Advance the lanes until one finds no function left to take.
    fn run<const N: usize>(&mut self, lanes: &mut [Lane<'a>; N]) {
        // Noting a reference at once would take a branch that cannot be predicted.
        let mut batch = [Referrer::default(); BATCH];
        let mut has_work = true;
        while has_work {
            let mut batched = 0;
            while has_work && batched + N <= BATCH {
                for lane in &mut *lanes {
                    if let Some(head) = lane.rest.first_chunk().map(Head::new)
                        && let Some(shape) = head.shape()
                        && let Some(rest) = lane.rest.get(head.length(shape)..)
                    {
                        lane.advance(rest);
                        batch[batched % BATCH] = lane.referrer(shape);
                        batched += usize::from(shape.has_reference());
                    } else {
                        has_work &= self.step_with_care(lane);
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
    /// Returns whether the lane still has work.
    #[cold]
    fn step_with_care(&mut self, lane: &mut Lane<'a>) -> bool {
        loop {
            if lane.rest.is_empty() {
                self.counts[lane.function] = Some(lane.count);
                break;
            }
            match self.step(lane) {
                Some(()) if lane.rest.len() >= 8 => return true,
                Some(()) => {}
                None => break,
            }
        }
        *lane = self.next_lane();
        lane.function < self.code.len()
    }

    fn step(&mut self, lane: &mut Lane<'a>) -> Option<()> {
        let padded = std::array::from_fn(|at| lane.rest.get(at).copied().unwrap_or(0));
        let head = Head::new(&padded);
        if head.shape().is_none() {
            let address = self.address(lane.function, lane.rest.len());
            let mut decoder = Decoder::with_ip(64, lane.rest, address, DecoderOptions::NONE);
            let instruction = decoder.decode();
            // Zeros decode, but are more likely data, or code that has been wiped out.
            if instruction.is_invalid()
                || lane.rest.starts_with(&[0, 0])
                || !classify::features(&instruction).is_empty()
            {
                return None;
            }
            // What is learned is taken from the table, so no result depends on what came before.
            if !head.learn(&instruction) {
                if let Some(reference) = Reference::made_by(&instruction) {
                    (self.note)(lane.function, reference);
                }
                lane.advance(&lane.rest[instruction.len()..]);
                return Some(());
            }
        }
        let shape = head.shape()?;
        lane.advance(lane.rest.get(head.length(shape)..)?);
        if shape.has_reference() {
            self.read(&lane.referrer(shape));
        }
        Some(())
    }
}
