//! One image, cut into functions.

use std::collections::HashMap;
use std::mem::take;
use std::sync::OnceLock;

use iced_x86::{Decoder, DecoderOptions, Instruction};
use rayon::prelude::*;

use super::declared::{declared, disjoint};
use super::gaps;
use super::pointers::Pointers;
use super::ranges::{between, holder};
use super::symbols::Symbols;
use super::trace::{Hole, Trace};
use crate::decode::{Reference, Use, functions_per_task, newer, skim};
use crate::formats::{Extent, Image, Region};

pub(crate) struct Program<'a> {
    pub image: Image<'a>,
    /// Its name in an archive.
    pub member: Option<&'a str>,
    pub symbols: Symbols<'a>,
    /// Sorted and disjoint.
    pub functions: Vec<Extent>,
    /// For each function that is all baseline x86-64, its number of instructions.
    pub baseline: Vec<Option<u32>>,
    unwound: Vec<Extent>,
    holes: Vec<Hole>,
    /// The resolvers that can pick each IFUNC variant.
    pub(super) variants: OnceLock<HashMap<u64, Vec<u64>>>,
    pointers: OnceLock<Pointers>,
}

/// A first pass over some of the declared functions.
#[derive(Default)]
struct Survey {
    baseline: Vec<Option<u32>>,
    holes: Vec<Hole>,
    into_gaps: Vec<Reference>,
}

impl Survey {
    fn new(image: &Image, symbols: &Symbols, functions: &[Extent], gaps: &[Extent]) -> Self {
        let leads_into_gap = |reference: &Reference| {
            holder(gaps, reference.target).is_some()
                && (reference.how != Use::Label || image.is_position_dependent())
        };
        let (mut survey, mut skimmed) = (Survey::default(), Vec::new());
        survey.baseline = skim(image, functions, |index, reference| {
            if leads_into_gap(&reference) {
                skimmed.push((index, reference));
            }
        });
        skimmed.retain(|&(index, _)| survey.baseline[index].is_some());
        survey.into_gaps = skimmed.iter().map(|&(_, reference)| reference).collect();
        for index in (0..functions.len()).filter(|&index| survey.baseline[index].is_none()) {
            let trace = Trace::of_function(image, symbols, &functions[index]);
            survey.holes.extend(trace.holes(&functions[index]));
            (survey.into_gaps).extend(trace.outgoing.into_iter().filter(leads_into_gap));
        }
        survey.into_gaps.sort_unstable_by_key(|r| (r.target, r.how));
        survey.into_gaps.dedup();
        survey.into_gaps.shrink_to_fit();
        survey
    }
}

impl<'a> Program<'a> {
    pub fn new(mut image: Image<'a>, member: Option<&'a str>) -> Self {
        let (symbols, ranges) = (take(&mut image.symbols), take(&mut image.unwind_ranges));
        let unwound = || disjoint(&image, ranges);
        let (symbols, unwound) = rayon::join(|| Symbols::new(&image, symbols), unwound);
        let [mut functions, gaps] = declared(&image, &symbols, &unwound);
        let share = functions_per_task(&functions);
        let survey = |functions| Survey::new(&image, &symbols, functions, &gaps);
        let (from_data, surveys): (_, Vec<_>) = rayon::join(
            || gaps::pointed_to(&image, &gaps),
            || functions.par_chunks(share).map(survey).collect(),
        );
        let entries = (image.entries.iter()).map(|&at| Reference::new(at, Use::Call));
        let from_code = surveys.iter().flat_map(|s| s.into_gaps.iter().copied());
        let references = entries.chain(from_code).chain(from_data);
        let trace = Trace::new(&image, &gaps).run(&symbols, references);
        let recovered = gaps::functions(&trace, &gaps);
        let mut holes: Vec<_> = recovered.iter().flat_map(|f| trace.holes(f)).collect();
        drop(trace);

        // Recovered functions have not been skimmed, and so have no count.
        functions.extend_from_slice(&recovered);
        functions.sort_by_key(|function| function.start);
        let mut counts = surveys.iter().flat_map(|survey| &survey.baseline);
        let mut recovered = recovered.iter().peekable();
        let count = |function| match recovered.next_if_eq(&function) {
            Some(_) => None,
            None => *counts.next()?,
        };
        let baseline = functions.iter().map(count).collect();
        holes.extend(surveys.into_iter().flat_map(|survey| survey.holes));
        holes.sort_by_key(|hole| hole.extent.start);
        Program {
            image,
            member,
            symbols,
            functions,
            baseline,
            unwound,
            holes,
            variants: OnceLock::new(),
            pointers: OnceLock::new(),
        }
    }

    pub fn function_at(&self, address: u64) -> Option<&Extent> {
        holder(&self.functions, address).map(|index| &self.functions[index])
    }

    pub fn pointers(&self) -> &Pointers {
        self.pointers.get_or_init(|| Pointers::of(&self.image))
    }

    pub fn symbol_at(&self, address: u64) -> Option<&'a str> {
        str::from_utf8(self.symbols.first_name(address)?).ok()
    }

    pub fn region_of(&self, function: &Extent) -> &Region<'a> {
        (self.image.region_at(function.start)).expect("functions lie in code")
    }

    pub fn has_unwind_data(&self, function: &Extent) -> bool {
        let after = self.unwound.partition_point(|r| r.end <= function.start);
        (self.unwound.get(after)).is_some_and(|range| range.start < function.end)
    }

    pub fn holes(&self, function: &Extent) -> &[Hole] {
        between(&self.holes, function, |hole| hole.extent.start)
    }

    pub fn instructions(&self, function: &Extent) -> Vec<Instruction> {
        let mut instructions = Vec::new();
        self.decode(function, |instruction, _| instructions.push(*instruction));
        instructions
    }

    /// Decode a function from start to end, around its holes. The decoder has just read each one.
    pub fn decode(&self, function: &Extent, mut visit: impl FnMut(&Instruction, &Decoder)) {
        let holes = self.holes(function).iter().map(|hole| hole.extent.clone());
        let mut instruction = Instruction::default();
        let mut start = function.start;
        for hole in holes.chain(std::iter::once(function.end..function.end)) {
            let code = self.image.code_between(start, hole.start);
            let mut decoder = Decoder::with_ip(64, code, start, DecoderOptions::NONE);
            while decoder.can_decode() {
                decoder.decode_out(&mut instruction);
                if instruction.is_invalid() {
                    let at = (instruction.ip() - start) as usize;
                    if let Some(stand_in) = newer::stand_in(&code[at..], instruction.ip()) {
                        instruction = stand_in;
                        decoder.set_ip(stand_in.next_ip());
                        (decoder.set_position(at + stand_in.len())).expect("it lies in the code");
                    }
                }
                visit(&instruction, &decoder);
            }
            start = hole.end;
        }
    }
}
