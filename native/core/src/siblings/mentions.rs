//! Which functions mention each address of a file, and which pointers its data holds.

use std::ops::Range;

use iced_x86::{Instruction, Mnemonic, OpKind, Register};
use rayon::prelude::*;

use crate::formats::Image;
use crate::recover::Program;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum How {
    Read,
    Written,
    /// It is used as a pointer, or as the start of an array.
    Taken,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Mention {
    pub address: u64,
    /// Its index in the program.
    pub function: usize,
    pub how: How,
}

pub(super) struct Mentions {
    /// Sorted.
    mentions: Vec<Mention>,
    /// Each pointer in data: where it is stored, and its value. Sorted.
    pointers: Vec<(u64, u64)>,
}

impl Mentions {
    pub fn new(program: &Program) -> Self {
        let mut index = Mentions {
            mentions: Vec::new(),
            pointers: pointers(&program.image),
        };
        let functions = program.functions.par_iter().enumerate();
        let by_function = functions.flat_map_iter(|(function, extent)| {
            let mut found = Vec::new();
            let mut note = |address, how| {
                found.push(Mention {
                    address,
                    function,
                    how,
                })
            };
            program.decode(extent, |instruction, _| {
                let [operand, immediate] = addresses_in(&program.image, instruction);
                immediate
                    .into_iter()
                    .for_each(|address| note(address, How::Taken));
                if let Some(address) = operand.filter(|address| !extent.contains(address)) {
                    note(past_stub(program, address), how_used(instruction));
                    // Code that loads a pointer, as from the GOT, takes the address in it.
                    index
                        .pointers_from(address, 1)
                        .for_each(|target| note(target, How::Taken));
                }
            });
            found.sort_unstable();
            found.dedup();
            found
        });
        index.mentions = by_function.collect();
        index.mentions.par_sort_unstable();
        index
    }

    /// Each mention of an address in the range, by rising address.
    pub fn within(&self, range: Range<u64>) -> &[Mention] {
        let from = |address| self.mentions.partition_point(|m| m.address < address);
        &self.mentions[from(range.start)..from(range.end)]
    }

    pub fn of(&self, address: u64) -> impl Iterator<Item = usize> {
        let found = self.within(address..address.saturating_add(1));
        found.iter().map(|mention| mention.function)
    }

    /// The pointers in so many words of data. They end where code mentions another variable.
    pub fn pointers_from(&self, start: u64, words: usize) -> impl Iterator<Item = u64> {
        let end = start.saturating_add(8 * words as u64);
        let others = self.within(start.saturating_add(1)..end).first();
        let end = others.map_or(end, |next| next.address);
        let rest = &self.pointers[self.pointers.partition_point(|&(at, _)| at < start)..];
        rest.iter()
            .take_while(move |&&(at, _)| at < end)
            .map(|&(_, target)| target)
    }

    pub fn pointer_at(&self, place: u64) -> Option<u64> {
        let index = self.pointers.binary_search_by_key(&place, |&(at, _)| at);
        Some(self.pointers[index.ok()?].1)
    }

    /// Where data holds a pointer to an address.
    pub fn places_of(&self, target: u64) -> impl Iterator<Item = u64> {
        let found = self.pointers.iter().filter(move |&&(_, to)| to == target);
        found.map(|&(at, _)| at)
    }
}

/// The function of this file that a PLT stub leads to. Any other address stays as it is.
pub(super) fn past_stub(program: &Program, address: u64) -> u64 {
    let slot = program
        .slot_of_stub(address)
        .and_then(|slot| program.image.slots.get(&slot));
    slot.and_then(|binding| binding.address).unwrap_or(address)
}

fn how_used(instruction: &Instruction) -> How {
    match instruction.mnemonic() {
        Mnemonic::Lea => How::Taken,
        _ if instruction.memory_index() != Register::None => How::Taken,
        Mnemonic::Cmp | Mnemonic::Test => How::Read,
        _ if instruction.op0_kind() == OpKind::Memory => How::Written,
        _ => How::Read,
    }
}

fn pointers(image: &Image) -> Vec<(u64, u64)> {
    let slots = image.slots.iter().map(|(&at, &binding)| (at, binding));
    let bound = slots.chain(image.tables.linkage().bound_pointers);
    let mut all: Vec<_> = bound
        .filter_map(|(at, binding)| Some((at, binding.address?)))
        .collect();
    all.extend(image.tables.pointers());
    if let Some(span) = &image.fixed_span {
        let words = image.memory.words();
        all.extend(
            words.filter(|(at, word)| span.contains(word) && image.region_at(*at).is_none()),
        );
    }
    all.sort_unstable();
    all.dedup_by_key(|(at, _)| *at);
    all
}

/// The address in its memory operand or branch target, and the one in its immediate operand.
pub(super) fn addresses_in(image: &Image, instruction: &Instruction) -> [Option<u64>; 2] {
    let plain =
        |number| Some(number).filter(|n| image.fixed_span.iter().any(|span| span.contains(n)));
    let operand = match instruction.memory_base() {
        Register::RIP => Some(instruction.memory_displacement64()),
        _ if instruction.op0_kind() == OpKind::NearBranch64 => Some(instruction.near_branch64()),
        _ => plain(instruction.memory_displacement64()),
    };
    [operand, instruction.try_immediate(1).ok().and_then(plain)]
}
