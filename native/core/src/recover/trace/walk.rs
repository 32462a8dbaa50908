//! Decodes from an address along every jump, and decides whether those bytes are code.

use std::collections::BTreeMap;
use std::ops::Range;

use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic};

use super::oddity;
use super::traced::{Area, Jump, Mark, Traced, find_area};
use crate::decode::{Reference, Use, newer, padding};
use crate::formats::Image;

/// How far an address is believed to start code before the walk.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Trust {
    /// An aligned address in the middle of data. It must lead to a good deal of code.
    Guess,
    /// It must end in a return or a jump, and hold few instructions that `oddity` suspects.
    Possible,
    /// It must only decode.
    Likely,
    /// Control reaches it.
    Sure,
}

// A walk needs this many instructions to outweigh each reason for doubt.
const DOUBT_OF_A_GUESS: usize = 16;
const DOUBT_OF_AN_ODDITY: usize = 24;
/// For instructions newer than the decoder. It counts once, as data seldom looks like several.
const DOUBT_OF_UNKNOWNS: usize = 4;

/// A walk is given up once its doubt exceeds its instruction count by this much.
const HOPELESS: usize = 200;

/// Zeros decode, but where control reaches this many, the code has been wiped out.
const BLANK: [u8; 64] = [0; 64];

/// The bytes cannot be code.
struct Refuted;

#[derive(Default)]
pub(super) struct Walk {
    pub is_code: bool,
    /// If so, it may have begun in data, and reached real instruction boundaries only later.
    pub has_oddities: bool,
    /// The offsets that it covered, each with the index of their area.
    pub runs: Vec<(usize, Range<usize>)>,
    pub jumps: Vec<Jump>,
    /// All but its jumps within the areas.
    pub references: Vec<Reference>,
    /// The targets of jumps, not yet visited.
    pending: Vec<u64>,
    instructions: usize,
    doubt: usize,
    has_unknowns: bool,
}

struct Walker<'w> {
    walk: &'w mut Walk,
    trust: Trust,
    image: &'w Image<'w>,
    uses: &'w BTreeMap<u64, Use>,
}

impl Walk {
    /// Mark the code that `entry` leads to. If it proves not to be code, the marks are taken back.
    pub fn from(entry: u64, trust: Trust, image: &Image, traced: &mut Traced) -> Walk {
        let (mut result, uses) = (Walk::default(), &traced.uses);
        let walk = &mut result;
        walk.pending.push(entry);
        walk.doubt = DOUBT_OF_A_GUESS * usize::from(trust == Trust::Guess);
        let decodes = Walker {
            walk,
            trust,
            image,
            uses,
        }
        .visit_all(&mut traced.areas);
        let is_sound = decodes.is_ok() && !(walk.has_unknowns && walk.has_oddities);
        walk.doubt += DOUBT_OF_UNKNOWNS * usize::from(walk.has_unknowns);
        walk.is_code = is_sound && (trust >= Trust::Likely || walk.doubt <= walk.instructions);
        for (index, run) in walk.runs.iter().filter(|_| !walk.is_code) {
            traced.areas[*index].marks[run.clone()].fill(Mark::Unseen);
        }
        result
    }
}

impl Walker<'_> {
    fn refute_below(&self, trust: Trust) -> Result<(), Refuted> {
        (self.trust >= trust).then_some(()).ok_or(Refuted)
    }

    fn visit_all(mut self, areas: &mut [Area]) -> Result<(), Refuted> {
        while let Some(address) = self.walk.pending.pop() {
            let Some((index, start)) = find_area(areas, address) else {
                (self.walk.references).push(Reference::new(address, Use::Jump));
                continue;
            };
            let mut run = start..start;
            let outcome = self.run(&mut areas[index], &mut run);
            if !run.is_empty() {
                self.walk.runs.push((index, run));
            }
            outcome?;
        }
        Ok(())
    }

    /// Extend `run` in a straight line, until control stops or meets code that is already known.
    fn run(&mut self, area: &mut Area, run: &mut Range<usize>) -> Result<(), Refuted> {
        let mut decoder = Decoder::with_ip(64, area.bytes, area.start, DecoderOptions::NONE);
        let mut instruction = Instruction::default();
        loop {
            let at = run.end;
            match area.marks.get(at) {
                None => return self.refute_below(Trust::Likely),
                Some(Mark::Unseen) => {}
                Some(Mark::Data) => self.refute_below(Trust::Sure)?,
                // glibc jumps over a `lock` prefix when it has one thread.
                Some(Mark::Inside) if area.bytes[at - 1] != 0xf0 => {
                    return self.refute_below(Trust::Sure);
                }
                Some(_) => return Ok(()),
            }
            decoder.set_position(at).map_err(|_| Refuted)?;
            decoder.set_ip(area.address(at));
            decoder.decode_out(&mut instruction);
            let mut is_unknown = instruction.is_invalid() || self.is_blank(&instruction);
            let length = match is_unknown {
                true => self.step_over(area, at)?,
                false => instruction.len(),
            };
            if is_unknown && let Some(known) = newer::stand_in(&area.bytes[at..], area.address(at))
            {
                (instruction, is_unknown) = (known, false);
            }
            let marks = &mut area.marks[at..at + length];
            if marks.iter().any(|&mark| mark != Mark::Unseen) {
                self.refute_below(Trust::Sure)?;
                if marks.iter().any(|mark| mark.is_code()) {
                    return Ok(());
                }
            }
            run.end += length;
            self.walk.instructions += 1;
            if is_unknown {
                marks.fill(Mark::Undecoded);
                continue;
            }
            marks.fill(Mark::Inside);
            let goes_on = self.take(&instruction)?
                && !(instruction.mnemonic() == Mnemonic::Call && self.ends_code(area, run.end));
            area.marks[at] = if goes_on { Mark::Start } else { Mark::Stop };
            if !goes_on {
                return Ok(());
            }
        }
    }

    fn is_blank(&self, instruction: &Instruction) -> bool {
        let start = instruction.ip();
        instruction.code() == Code::Add_rm8_r8
            && self.image.code_between(start, start + BLANK.len() as u64) == BLANK
    }

    /// How many bytes to pass where nothing decodes.
    fn step_over(&mut self, area: &Area, at: usize) -> Result<usize, Refuted> {
        let address = area.address(at);
        if let Some(length) = newer::length(&area.bytes[at..]) {
            let mut inside = self.uses.range(address + 1..address + length as u64);
            if inside.next().is_some() || self.image.may_hold_any_data(address) {
                self.refute_below(Trust::Likely)?;
            }
            self.walk.has_unknowns = true;
            return Ok(length);
        }
        self.refute_below(Trust::Sure)?;
        let rest = area.bytes[at..].iter().zip(&area.marks[at..]);
        let zeros = rest.take_while(|&(&byte, &mark)| byte == 0 && mark == Mark::Unseen);
        Ok(zeros.count().max(1))
    }

    /// Note where an instruction leads. Returns whether control goes on to the next one.
    fn take(&mut self, instruction: &Instruction) -> Result<bool, Refuted> {
        if self.trust < Trust::Likely && oddity::is_odd(instruction) {
            self.walk.has_oddities = true;
            self.walk.doubt += DOUBT_OF_AN_ODDITY;
            if self.walk.doubt > self.walk.instructions + HOPELESS {
                return Err(Refuted);
            }
        }
        let flow = instruction.flow_control();
        let (from, conditional) = (instruction.ip(), flow == FlowControl::ConditionalBranch);
        let mut jump = |to| {
            self.walk.jumps.push(Jump {
                from,
                to,
                conditional,
            })
        };
        match Reference::made_by(instruction) {
            Some(Reference { target, how }) if how >= Use::Jump => {
                let is_code = self.image.is_code(target);
                if how == Use::Jump && is_code {
                    jump(Some(target));
                    self.walk.pending.push(target);
                } else if is_code {
                    self.walk.references.push(Reference { target, how });
                } else if !self.image.is_undefined(target) {
                    self.refute_below(Trust::Likely)?;
                }
            }
            Some(made) if made.how == Use::Label && !self.image.is_position_dependent() => {}
            Some(reference) => self.walk.references.push(reference),
            None if flow == FlowControl::IndirectBranch => jump(None),
            None => {}
        }
        Ok(match flow {
            FlowControl::UnconditionalBranch | FlowControl::IndirectBranch => false,
            FlowControl::Return | FlowControl::Exception => false,
            _ => !matches!(instruction.code(), Code::Int3 | Code::Hlt) || self.trust < Trust::Sure,
        })
    }

    /// Whether a call that returns to this offset has nothing to return to.
    fn ends_code(&self, area: &Area, offset: usize) -> bool {
        let ahead = &area.bytes[offset..area.bytes.len().min(offset + 256)];
        let next = offset + padding::length(ahead);
        let is_padded = next > offset;
        let has_zeros = !padding::is_all_instructions(&area.bytes[offset..next]);
        ahead.starts_with(&[0, 0])
            || (has_zeros && area.address(next).is_multiple_of(4))
            || ahead.starts_with(&[0xcc])
            || area.marks.get(next).is_none_or(|&mark| mark == Mark::Data)
            || (is_padded && self.uses.get(&area.address(next)) >= Some(&Use::Address))
    }
}
