//! One image, cut into functions.

use std::collections::HashMap;
use std::sync::OnceLock;

use iced_x86::{Decoder, DecoderOptions, Instruction};
use rayon::prelude::*;

use super::declared::declared;
use super::gaps;
use super::ranges::holder;
use super::symbols::Symbols;
use super::trace::{self, Hole};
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
    pub resolvers: OnceLock<HashMap<u64, Vec<u64>>>,
    /// The pointers to functions that relocations store, by where they are stored.
    pub function_pointers: OnceLock<HashMap<u64, u64>>,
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
        let mut survey = Survey::default();
        let leads_into_gap = |reference: &Reference| {
            holder(gaps, reference.target).is_some()
                && (reference.how != Use::Label || image.is_position_dependent())
        };
        let mut skimmed = Vec::new();
        let counts = skim(image, functions, |index, reference| {
            if leads_into_gap(&reference) {
                skimmed.push((index, reference));
            }
        });
        let sound = skimmed.into_iter().filter(|&(at, _)| counts[at].is_some());
        survey.into_gaps = sound.map(|(_, reference)| reference).collect();
        for (function, count) in functions.iter().zip(&counts) {
            if count.is_none() {
                let traced = trace::function(image, function, symbols.within(function));
                survey.holes.extend(traced.holes(function));
                (survey.into_gaps).extend(traced.outgoing.into_iter().filter(leads_into_gap));
            }
        }
        survey.baseline = counts;
        survey.into_gaps.sort_unstable_by_key(|r| (r.target, r.how));
        survey.into_gaps.dedup();
        survey.into_gaps.shrink_to_fit();
        survey
    }
}

impl<'a> Program<'a> {
    pub fn new(mut image: Image<'a>, member: Option<&'a str>) -> Self {
        let symbols = std::mem::take(&mut image.symbols);
        let declared = declared(&image, symbols);
        let (symbols, gaps) = (declared.symbols, declared.gaps);
        let share = functions_per_task(&declared.functions);
        let survey = |functions| Survey::new(&image, &symbols, functions, &gaps);
        let (from_data, surveys): (_, Vec<_>) = rayon::join(
            || gaps::pointed_to(&image, &gaps),
            || declared.functions.par_chunks(share).map(survey).collect(),
        );
        let from_code = surveys.iter().flat_map(|s| s.into_gaps.iter().copied());
        let references = from_code.chain(from_data);
        let (recovered, mut holes) = gaps::recover(&image, &symbols, &gaps, references);

        let count = declared.functions.len() + recovered.len();
        let mut merged = (Vec::with_capacity(count), Vec::with_capacity(count));
        let mut recovered = recovered.into_iter().map(|f| (f, None)).peekable();
        let counts = surveys.iter().flat_map(|s| s.baseline.iter().copied());
        for (function, count) in declared.functions.into_iter().zip(counts) {
            while let Some(earlier) = recovered.next_if(|(f, _)| f.start < function.start) {
                merged.extend([earlier]);
            }
            merged.extend([(function, count)]);
        }
        merged.extend(recovered);
        let (functions, baseline) = merged;
        holes.extend(surveys.into_iter().flat_map(|survey| survey.holes));
        holes.sort_by_key(|hole| hole.extent.start);
        Program {
            image,
            member,
            symbols,
            functions,
            baseline,
            unwound: declared.unwound,
            holes,
            resolvers: OnceLock::new(),
            function_pointers: OnceLock::new(),
        }
    }

    pub fn function_at(&self, address: u64) -> Option<&Extent> {
        holder(&self.functions, address).map(|index| &self.functions[index])
    }

    /// The raw symbols of the function that starts at an address, the best first.
    pub fn names(&self, address: u64) -> Vec<String> {
        let names = self.symbols.names(address).into_iter();
        names
            .map(|name| String::from_utf8_lossy(name).into())
            .collect()
    }

    pub fn region_of(&self, function: &Extent) -> &Region<'a> {
        (self.image.region_at(function.start)).expect("functions lie in code")
    }

    pub fn has_unwind_data(&self, function: &Extent) -> bool {
        let after = self.unwound.partition_point(|r| r.end <= function.start);
        (self.unwound.get(after)).is_some_and(|range| range.start < function.end)
    }

    pub fn holes(&self, function: &Extent) -> &[Hole] {
        let rest = &self.holes[self
            .holes
            .partition_point(|h| h.extent.end <= function.start)..];
        &rest[..rest.partition_point(|hole| hole.extent.start < function.end)]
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
