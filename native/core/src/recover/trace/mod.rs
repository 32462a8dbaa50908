//! Tells code from data by following control flow.
//!
//! What a call, a jump or a function symbol leads to is code. Any other bytes may be code or data.
//! Each such candidate is decoded, in address order, and counts as code only if all that it leads
//! to looks like code.

mod traced;
mod walk;

use std::collections::BTreeMap;

use iced_x86::{Decoder, DecoderOptions};

pub(crate) use traced::{Hole, Trace};
pub(crate) use walk::is_odd;

use super::symbols::Symbols;
use crate::decode::{Reference, Use, padding};
use crate::formats::{Extent, Image, Region, Role, Symbol};
use traced::{Mark, Trust};
use walk::Walk;

impl<'a> Trace<'a> {
    pub fn of_function(image: &'a Image, symbols: &Symbols, function: &Extent) -> Self {
        let mut trace = Trace::new(image, std::slice::from_ref(function));
        trace.is_function = true;
        trace.run(symbols, [Reference::new(function.start, Use::Call)])
    }

    /// `known` are the references into the areas from elsewhere.
    pub fn run(mut self, symbols: &Symbols, known: impl IntoIterator<Item = Reference>) -> Self {
        for index in 0..self.areas.len() {
            let (start, size) = (self.areas[index].start, self.areas[index].bytes.len());
            self.note_symbols(symbols.within(&(start..start + size as u64)));
            let opens = |region: &Region| region.address == start && region.section.is_some();
            match self.image.region_at(start).is_some_and(opens) {
                true => self.add_candidate(start, Trust::Likely),
                false => self.add_candidate(start, Trust::Possible),
            }
        }
        known.into_iter().for_each(|reference| self.note(reference));
        // Candidates that may start in data go last, so that they cannot misalign real code.
        let mut deferred = BTreeMap::new();
        loop {
            if let Some(address) = self.reached.pop() {
                self.follow(address, Trust::Sure);
            } else if let Some((address, trust)) = self.candidates.pop_first() {
                self.consider(address, trust, &mut deferred);
            } else if let Some((address, trust)) = deferred.pop_first() {
                self.follow(address, trust);
            } else {
                self.jumps.sort_unstable_by_key(|jump| jump.from);
                return self;
            }
        }
    }

    fn note_symbols(&mut self, symbols: &[Symbol]) {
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

    fn note(&mut self, reference: Reference) {
        let Reference { target, how } = reference;
        let Some((index, offset)) = self.find(target) else {
            return self.outgoing.extend(self.is_function.then_some(reference));
        };
        let strongest = self.uses.entry(target).or_insert(how);
        *strongest = how.max(*strongest);
        match how {
            Use::Load | Use::Store | Use::Through => self.mark_data(target, 1),
            Use::Address if self.note_jump_table(index, offset) => {}
            Use::Address | Use::Label => self.add_candidate(target, Trust::Possible),
            Use::Export => self.add_candidate(target, Trust::Likely),
            Use::Jump | Use::Call => self.reached.push(target),
        }
    }

    /// Recognize a table of 32-bit distances from itself to nearby code, and note its cases.
    fn note_jump_table(&mut self, index: usize, offset: usize) -> bool {
        let (area, table) = (&self.areas[index], self.areas[index].address(offset));
        let entries = area.bytes[offset..].as_chunks().0.iter();
        let unseen = entries.zip(area.marks[offset..].iter().step_by(4));
        let cases: Vec<_> = unseen
            .map_while(|(&entry, &mark)| (mark == Mark::Unseen).then(|| i32::from_le_bytes(entry)))
            .take_while(|distance| (4..1 << 16).contains(&distance.unsigned_abs()))
            .map(|distance| table.wrapping_add_signed(distance.into()))
            .take_while(|&case| self.find(case).is_some_and(|(at, _)| at == index))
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
        if let Some((index, offset)) = self.find(address) {
            let marks = &mut self.areas[index].marks[offset..];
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

    fn consider(&mut self, address: u64, trust: Trust, deferred: &mut BTreeMap<u64, Trust>) {
        let Some((index, offset)) = self.find(address) else {
            return;
        };
        let area = &self.areas[index];
        let how = self.uses.get(&address);
        match area.marks[offset] {
            Mark::Unseen => {}
            Mark::Data => return self.add_candidate_after(index, offset + 1, Trust::Guess),
            _ => return,
        }
        let skipped = area.padding_at(offset);
        if skipped > 0 && how < Some(&Use::Address) {
            return self.add_candidate_after(index, offset + skipped, trust.min(Trust::Possible));
        }
        let (before, after) = area.bytes.split_at(offset);
        let trust = match trust {
            Trust::Guess if padding::ends(before) => Trust::Possible,
            Trust::Possible if self.has_hidden_cases && how.is_none() => Trust::Likely,
            _ => trust,
        };
        let may_start_in_data = || {
            let first = Decoder::new(64, after, DecoderOptions::NONE).into_iter();
            (before.ends_with(&[0]) && !padding::ends(before)) || first.take(3).any(|i| is_odd(&i))
        };
        if trust < Trust::Likely && how.is_none() && may_start_in_data() {
            deferred.insert(address, trust);
        } else {
            self.follow(address, trust);
        }
    }

    fn follow(&mut self, address: u64, trust: Trust) {
        let Some((index, offset)) = self.find(address) else {
            return;
        };
        // Out of retries, all that is left counts as code, so that none of it is missed.
        let trust = match self.retries {
            0 => Trust::Sure,
            _ => trust,
        };
        let mut walk = Walk::default();
        if !walk.finds_code(self, address, trust) {
            for (index, run) in &walk.runs {
                self.areas[*index].marks[run.clone()].fill(Mark::Unseen);
                self.retries = self.retries.saturating_sub(run.len());
            }
            let first_run_end = walk.runs.first().map_or(0, |(_, run)| run.end);
            return self.add_candidate_after(index, first_run_end.max(offset + 1), Trust::Guess);
        }
        let has_switch = walk.jumps.iter().any(|jump| jump.to.is_none());
        self.has_hidden_cases |= self.is_function && has_switch;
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
