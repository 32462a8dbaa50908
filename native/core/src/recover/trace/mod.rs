//! Tells code from data by following control flow.
//!
//! What a call, a jump or a function symbol leads to is code. Any other bytes may be code or data.
//! Each such candidate is decoded, in address order, and counts as code only if all that it leads
//! to looks like code.

mod area;
mod oddity;
mod traced;
mod walk;

use std::collections::BTreeMap;

pub(crate) use oddity::is_odd;
pub(crate) use traced::{Hole, Jump, Traced};

use crate::decode::{Reference, Use, padding};
use crate::formats::{Extent, Image, Role, Symbol};
use area::{Area, Mark, find_area};
use walk::{Trust, Walk};

/// Rejected candidates may decode each byte this many times, which keeps the whole linear.
const RETRIES_PER_BYTE: usize = 16;

pub(crate) struct Tracer<'a> {
    image: &'a Image<'a>,
    areas: Vec<Area<'a>>,
    /// The strongest use of each address in the areas.
    uses: BTreeMap<u64, Use>,
    outgoing: Vec<Reference>,
    jumps: Vec<Jump>,
    reached: Vec<u64>,
    candidates: BTreeMap<u64, Trust>,
    /// Candidates that may start in data. They go last, so that they cannot misalign real code.
    deferred: BTreeMap<u64, Trust>,
    /// Whether the one area is a function with a jump table, whose cases nothing seems to reach.
    has_hidden_cases: bool,
    is_function: bool,
    retries: usize,
}

/// Trace one function with known bounds.
pub(crate) fn function<'a>(image: &'a Image, extent: &Extent, symbols: &[Symbol]) -> Traced<'a> {
    let mut tracer = Tracer::new(image, std::slice::from_ref(extent));
    tracer.is_function = true;
    tracer.note_symbols(symbols);
    tracer.note(Reference::new(extent.start, Use::Call));
    tracer.run()
}

impl<'a> Tracer<'a> {
    /// The ranges are sorted and disjoint, and each is within one region of code.
    pub fn new(image: &'a Image<'a>, ranges: &[Extent]) -> Self {
        let area = |range: &Extent| {
            let bytes = image.code_between(range.start, range.end);
            Area {
                start: range.start,
                bytes,
                marks: vec![Mark::Unseen; bytes.len()],
            }
        };
        let areas: Vec<_> = ranges.iter().map(area).collect();
        Tracer {
            image,
            retries: RETRIES_PER_BYTE * areas.iter().map(|a| a.bytes.len()).sum::<usize>(),
            areas,
            uses: BTreeMap::new(),
            outgoing: Vec::new(),
            jumps: Vec::new(),
            reached: Vec::new(),
            candidates: BTreeMap::new(),
            deferred: BTreeMap::new(),
            has_hidden_cases: false,
            is_function: false,
        }
    }

    pub fn note_symbols(&mut self, symbols: &[Symbol]) {
        let mut data_end = 0;
        for symbol in symbols {
            let how = match symbol.role {
                Role::Function | Role::Resolver => Use::Call,
                Role::Label if symbol.global => Use::Export,
                Role::Label => Use::Label,
                Role::Data => {
                    let start = symbol.address.max(data_end);
                    data_end = start.max(symbol.address.saturating_add(symbol.size));
                    self.mark_data(start, (data_end - start) as usize);
                    Use::Load
                }
            };
            self.note(Reference::new(symbol.address, how));
        }
    }

    pub fn note(&mut self, reference: Reference) {
        let Reference { target, how } = reference;
        if find_area(&self.areas, target).is_none() {
            return self.outgoing.extend(self.is_function.then_some(reference));
        }
        let strongest = self.uses.entry(target).or_insert(how);
        *strongest = how.max(*strongest);
        match how {
            Use::Load => self.mark_data(target, 1),
            Use::Label => self.add_candidate(target, Trust::Possible),
            Use::Address if self.note_jump_table(target) => {}
            Use::Address => self.add_candidate(target, Trust::Possible),
            Use::Export => self.add_candidate(target, Trust::Likely),
            Use::Jump | Use::Call => self.reached.push(target),
        }
    }

    /// Recognize a table of 32-bit distances from itself to nearby code, and note its cases.
    fn note_jump_table(&mut self, table: u64) -> bool {
        let Some((index, offset)) = find_area(&self.areas, table) else {
            return false;
        };
        let area = &self.areas[index];
        let entries = area.bytes[offset..].as_chunks().0.iter();
        let unseen = entries.zip(area.marks[offset..].iter().step_by(4));
        let cases: Vec<_> = unseen
            .map_while(|(&entry, &mark)| (mark == Mark::Unseen).then(|| i32::from_le_bytes(entry)))
            .take_while(|distance| (4..1 << 16).contains(&distance.unsigned_abs()))
            .map(|distance| table.wrapping_add_signed(distance.into()))
            .take_while(|&case| find_area(&self.areas, case).is_some_and(|(at, _)| at == index))
            .collect();
        if cases.len() < 2 {
            return false;
        }
        self.mark_data(table, 4 * cases.len());
        for case in cases {
            self.add_candidate(case, Trust::Possible);
        }
        true
    }

    fn mark_data(&mut self, address: u64, size: usize) {
        if let Some((index, offset)) = find_area(&self.areas, address) {
            let marks = self.areas[index].marks[offset..].iter_mut().take(size);
            marks
                .filter(|mark| !mark.is_code())
                .for_each(|mark| *mark = Mark::Data);
            self.add_candidate_after(index, offset.saturating_add(size), Trust::Guess);
        }
    }

    fn add_candidate(&mut self, address: u64, trust: Trust) {
        let strongest = self.candidates.entry(address).or_insert(trust);
        *strongest = trust.max(*strongest);
    }

    /// The bytes at an offset are a candidate. A guess moves on to the next aligned address.
    fn add_candidate_after(&mut self, index: usize, offset: usize, trust: Trust) {
        let area = &self.areas[index];
        if area.marks.get(offset).is_none_or(|mark| mark.is_code()) {
            return;
        }
        let address = match trust {
            Trust::Guess => area.address(offset).next_multiple_of(16),
            _ => area.address(offset),
        };
        self.add_candidate(address, trust);
    }

    pub fn run(mut self) -> Traced<'a> {
        for index in 0..self.areas.len() {
            let start = self.areas[index].start;
            let opens_section = (self.image.region_at(start))
                .is_some_and(|region| region.address == start && region.section.is_some());
            let trust = if opens_section {
                Trust::Likely
            } else {
                Trust::Possible
            };
            self.add_candidate(start, trust);
        }
        loop {
            if let Some(address) = self.reached.pop() {
                self.follow(address, Trust::Sure);
            } else if let Some((address, trust)) = self.candidates.pop_first() {
                self.consider(address, trust);
            } else if let Some((address, trust)) = self.deferred.pop_first() {
                self.try_candidate(address, trust);
            } else {
                break;
            }
        }
        self.jumps.sort_unstable_by_key(|jump| jump.from);
        Traced {
            areas: self.areas,
            uses: self.uses,
            jumps: self.jumps,
            outgoing: self.outgoing,
            is_function: self.is_function,
        }
    }

    fn consider(&mut self, address: u64, trust: Trust) {
        let Some((index, offset)) = find_area(&self.areas, address) else {
            return;
        };
        let area = &self.areas[index];
        let is_mentioned = self.uses.contains_key(&address);
        match area.marks[offset] {
            Mark::Unseen => {}
            Mark::Data => return self.add_candidate_after(index, offset + 1, Trust::Guess),
            _ => return,
        }
        // A step at a time, so that a long run of padding is not measured from each place in it.
        let ahead = &area.bytes[offset..area.bytes.len().min(offset + 256)];
        let skipped = padding::length(ahead);
        if skipped > 0
            && self
                .uses
                .get(&address)
                .is_none_or(|&how| how < Use::Address)
        {
            return self.add_candidate_after(index, offset + skipped, trust.min(Trust::Possible));
        }
        let trust = match trust {
            Trust::Guess if padding::ends(&area.bytes[..offset]) => Trust::Possible,
            Trust::Possible if self.has_hidden_cases && !is_mentioned => Trust::Likely,
            _ => trust,
        };
        if trust < Trust::Likely && !is_mentioned && oddity::may_start_in_data(area.bytes, offset) {
            self.deferred.insert(address, trust);
        } else {
            self.try_candidate(address, trust);
        }
    }

    fn try_candidate(&mut self, address: u64, trust: Trust) {
        // Out of retries, all that is left counts as code, so that none of it is missed.
        let trust = match self.retries {
            0 => Trust::Sure,
            _ => trust,
        };
        self.follow(address, trust);
    }

    fn follow(&mut self, address: u64, trust: Trust) {
        let Some((index, offset)) = find_area(&self.areas, address) else {
            return;
        };
        let walk = Walk::from(address, trust, self.image, &mut self.areas, &self.uses);
        if !walk.is_code {
            self.retries = self.retries.saturating_sub(walk.bytes());
            let first_run_end = walk.runs.first().map_or(0, |(_, run)| run.end);
            return self.add_candidate_after(index, first_run_end.max(offset + 1), Trust::Guess);
        }
        self.has_hidden_cases |= self.is_function && walk.jumps.iter().any(|j| j.to.is_none());
        self.jumps.extend(walk.jumps);
        for (index, run) in walk.runs {
            self.add_candidate_after(index, run.end, Trust::Possible);
        }
        // In megabytes of data, some will pass for code. What it seems to call is only a candidate.
        let may_be_data =
            walk.has_oddities || (trust < Trust::Likely && self.image.may_hold_any_data(address));
        for mut reference in walk.references {
            if may_be_data {
                reference.how = reference.how.min(Use::Address);
            }
            self.note(reference);
        }
    }
}
