//! Tells code from data by following control flow.
//!
//! What a call, a jump or a function symbol leads to is code. Any other bytes may be code or data.
//! Each such candidate is decoded, in address order, and counts as code only if all that it leads
//! to looks like code.

mod oddity;
mod traced;
mod walk;

use std::collections::BTreeMap;

pub(crate) use oddity::is_odd;
pub(crate) use traced::{Hole, Traced};

use crate::decode::{Reference, Use, padding};
use crate::formats::{Extent, Image, Region, Role, Symbol};
use traced::{Area, Mark};
use walk::{Trust, Walk};

/// Rejected candidates may decode each byte this many times, which keeps the whole linear.
const RETRIES_PER_BYTE: usize = 16;

pub(crate) struct Tracer<'a> {
    image: &'a Image<'a>,
    traced: Traced<'a>,
    reached: Vec<u64>,
    candidates: BTreeMap<u64, Trust>,
    /// Candidates that may start in data. They go last, so that they cannot misalign real code.
    deferred: BTreeMap<u64, Trust>,
    /// Whether the one area is a function with a jump table, whose cases nothing seems to reach.
    has_hidden_cases: bool,
    retries: usize,
}

/// Trace one function with known bounds.
pub(crate) fn function<'a>(image: &'a Image, extent: &Extent, symbols: &[Symbol]) -> Traced<'a> {
    let mut tracer = Tracer::new(image, std::slice::from_ref(extent));
    tracer.traced.is_function = true;
    tracer.note_symbols(symbols);
    tracer.note(Reference::new(extent.start, Use::Call));
    tracer.run()
}

impl<'a> Tracer<'a> {
    /// The ranges are sorted and disjoint, and each is within one region of code.
    pub fn new(image: &'a Image<'a>, ranges: &[Extent]) -> Self {
        let mut traced = Traced::default();
        for range in ranges {
            let (start, bytes) = (range.start, image.code_of(range));
            let marks = vec![Mark::Unseen; bytes.len()];
            traced.areas.push(Area {
                start,
                bytes,
                marks,
            });
        }
        Tracer {
            image,
            retries: (traced
                .areas
                .iter()
                .map(|area| RETRIES_PER_BYTE * area.bytes.len()))
            .sum(),
            traced,
            reached: Vec::new(),
            candidates: BTreeMap::new(),
            deferred: BTreeMap::new(),
            has_hidden_cases: false,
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
        if self.traced.find(target).is_none() {
            return (self.traced.outgoing).extend(self.traced.is_function.then_some(reference));
        }
        let strongest = self.traced.uses.entry(target).or_insert(how);
        *strongest = how.max(*strongest);
        match how {
            Use::Load | Use::Store | Use::Through => self.mark_data(target, 1),
            Use::Address if self.note_jump_table(target) => {}
            Use::Address | Use::Label => self.add_candidate(target, Trust::Possible),
            Use::Export => self.add_candidate(target, Trust::Likely),
            Use::Jump | Use::Call => self.reached.push(target),
        }
    }

    /// Recognize a table of 32-bit distances from itself to nearby code, and note its cases.
    fn note_jump_table(&mut self, table: u64) -> bool {
        let Some((index, offset)) = self.traced.find(table) else {
            return false;
        };
        let area = &self.traced.areas[index];
        let entries = area.bytes[offset..].as_chunks().0.iter();
        let unseen = entries.zip(area.marks[offset..].iter().step_by(4));
        let cases: Vec<_> = unseen
            .map_while(|(&entry, &mark)| (mark == Mark::Unseen).then(|| i32::from_le_bytes(entry)))
            .take_while(|distance| (4..1 << 16).contains(&distance.unsigned_abs()))
            .map(|distance| table.wrapping_add_signed(distance.into()))
            .take_while(|&case| self.traced.find(case).is_some_and(|(at, _)| at == index))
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
        if let Some((index, offset)) = self.traced.find(address) {
            let marks = &mut self.traced.areas[index].marks[offset..];
            let unseen = marks.iter_mut().take(size).filter(|mark| !mark.is_code());
            unseen.for_each(|mark| *mark = Mark::Data);
            self.add_candidate_after(index, offset.saturating_add(size), Trust::Guess);
        }
    }

    fn add_candidate(&mut self, address: u64, trust: Trust) {
        let strongest = self.candidates.entry(address).or_insert(trust);
        *strongest = trust.max(*strongest);
    }

    /// The bytes at an offset are a candidate. A guess moves on to the next aligned address.
    fn add_candidate_after(&mut self, index: usize, offset: usize, trust: Trust) {
        let area = &self.traced.areas[index];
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
        for index in 0..self.traced.areas.len() {
            let start = self.traced.areas[index].start;
            let opens = |region: &Region| region.address == start && region.section.is_some();
            match self.image.region_at(start).is_some_and(opens) {
                true => self.add_candidate(start, Trust::Likely),
                false => self.add_candidate(start, Trust::Possible),
            }
        }
        loop {
            if let Some(address) = self.reached.pop() {
                self.follow(address, Trust::Sure);
            } else if let Some((address, trust)) = self.candidates.pop_first() {
                self.consider(address, trust);
            } else if let Some((address, trust)) = self.deferred.pop_first() {
                self.follow(address, trust);
            } else {
                break;
            }
        }
        self.traced.jumps.sort_unstable_by_key(|jump| jump.from);
        self.traced
    }

    fn consider(&mut self, address: u64, trust: Trust) {
        let Some((index, offset)) = self.traced.find(address) else {
            return;
        };
        let area = &self.traced.areas[index];
        let how = self.traced.uses.get(&address);
        let is_mentioned = how.is_some();
        match area.marks[offset] {
            Mark::Unseen => {}
            Mark::Data => return self.add_candidate_after(index, offset + 1, Trust::Guess),
            _ => return,
        }
        // A step at a time, so that a long run of padding is not measured from each place in it.
        let ahead = &area.bytes[offset..area.bytes.len().min(offset + 256)];
        let skipped = padding::length(ahead);
        if skipped > 0 && how < Some(&Use::Address) {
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
            self.follow(address, trust);
        }
    }

    fn follow(&mut self, address: u64, trust: Trust) {
        let Some((index, offset)) = self.traced.find(address) else {
            return;
        };
        // Out of retries, all that is left counts as code, so that none of it is missed.
        let trust = match self.retries {
            0 => Trust::Sure,
            _ => trust,
        };
        let walk = Walk::from(address, trust, self.image, &mut self.traced);
        if !walk.is_code {
            let bytes = walk.runs.iter().map(|(_, run)| run.len()).sum();
            self.retries = self.retries.saturating_sub(bytes);
            let first_run_end = walk.runs.first().map_or(0, |(_, run)| run.end);
            return self.add_candidate_after(index, first_run_end.max(offset + 1), Trust::Guess);
        }
        let has_switch = walk.jumps.iter().any(|jump| jump.to.is_none());
        self.has_hidden_cases |= self.traced.is_function && has_switch;
        self.traced.jumps.extend(walk.jumps);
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
