//! Decodes from an address along every jump, and decides whether those bytes are code.

use std::ops::Range;

use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind};

use super::traced::{Jump, Mark, Trace, Trust};
use crate::decode::{Reference, Use, falls_through, newer, padding};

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
    trust: Trust,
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

impl Walk {
    /// Marks all that `entry` leads to, and returns whether that is code.
    pub fn finds_code(&mut self, trace: &mut Trace, entry: u64, trust: Trust) -> bool {
        self.trust = trust;
        self.doubt = DOUBT_OF_A_GUESS * usize::from(trust == Trust::Guess);
        self.pending.push(entry);
        while let Some(address) = self.pending.pop() {
            let Some((index, start)) = trace.find(address) else {
                self.references.push(Reference::new(address, Use::Jump));
                continue;
            };
            let mut end = start;
            let outcome = self.run(trace, index, &mut end);
            if end > start {
                self.runs.push((index, start..end));
            }
            if outcome.is_err() {
                return false;
            }
        }
        self.doubt += DOUBT_OF_UNKNOWNS * usize::from(self.has_unknowns);
        !(self.has_unknowns && self.has_oddities)
            && (trust >= Trust::Likely || self.doubt <= self.instructions)
    }

    fn refute_below(&self, trust: Trust) -> Result<(), Refuted> {
        (self.trust >= trust).then_some(()).ok_or(Refuted)
    }

    /// Moves `end` on through an area, until control stops or meets code that is already known.
    fn run(&mut self, trace: &mut Trace, index: usize, end: &mut usize) -> Result<(), Refuted> {
        let (start, bytes) = (trace.areas[index].start, trace.areas[index].bytes);
        let mut decoder = Decoder::new(64, bytes, DecoderOptions::NONE);
        let mut instruction = Instruction::default();
        loop {
            let (at, address) = (*end, start + *end as u64);
            match trace.areas[index].marks.get(at) {
                None => return self.refute_below(Trust::Likely),
                Some(Mark::Unseen) => {}
                Some(Mark::Data) => self.refute_below(Trust::Sure)?,
                // glibc jumps over a `lock` prefix when it has one thread.
                Some(Mark::Inside) if bytes[at - 1] != 0xf0 => {
                    return self.refute_below(Trust::Sure);
                }
                Some(_) => return Ok(()),
            }
            decoder.set_position(at).map_err(|_| Refuted)?;
            decoder.set_ip(address);
            decoder.decode_out(&mut instruction);
            let is_blank = instruction.code() == Code::Add_rm8_r8
                && trace.image.code_between(address, address + 64) == BLANK;
            let mut length = instruction.len();
            if is_blank || instruction.is_invalid() {
                length = self.step_over(trace, index, at)?;
                instruction = newer::stand_in(&bytes[at..], address).unwrap_or_default();
            }
            let marks = &mut trace.areas[index].marks[at..at + length];
            if marks.iter().any(|&mark| mark != Mark::Unseen) {
                self.refute_below(Trust::Sure)?;
                if marks.iter().any(|mark| mark.is_code()) {
                    return Ok(());
                }
            }
            *end += length;
            self.instructions += 1;
            if instruction.is_invalid() {
                marks.fill(Mark::Undecoded);
                continue;
            }
            marks.fill(Mark::Inside);
            self.take(trace, &instruction)?;
            let goes_on = match instruction.mnemonic() {
                Mnemonic::Call => !ends_code(trace, index, *end),
                // Data is full of these bytes, and must not pass for code by ending early.
                Mnemonic::Int3 | Mnemonic::Hlt => self.trust < Trust::Sure,
                _ => falls_through(&instruction),
            };
            trace.areas[index].marks[at] = if goes_on { Mark::Start } else { Mark::Stop };
            if !goes_on {
                return Ok(());
            }
        }
    }

    /// How many bytes to pass where nothing decodes.
    fn step_over(&mut self, trace: &Trace, index: usize, at: usize) -> Result<usize, Refuted> {
        let (area, address) = (&trace.areas[index], trace.areas[index].address(at));
        if let Some(length) = newer::length(&area.bytes[at..]) {
            let mut inside = trace.uses.range(address + 1..address + length as u64);
            if inside.next().is_some() || trace.image.may_hold_any_data(address) {
                self.refute_below(Trust::Likely)?;
            }
            self.has_unknowns = true;
            return Ok(length);
        }
        self.refute_below(Trust::Sure)?;
        let rest = area.bytes[at..].iter().zip(&area.marks[at..]);
        let zeros = rest.take_while(|&(&byte, &mark)| byte == 0 && mark == Mark::Unseen);
        Ok(zeros.count().max(1))
    }

    /// Weighs an instruction, and notes where it leads.
    fn take(&mut self, trace: &Trace, instruction: &Instruction) -> Result<(), Refuted> {
        if self.trust < Trust::Likely && is_odd(instruction) {
            self.has_oddities = true;
            self.doubt += DOUBT_OF_AN_ODDITY;
            if self.doubt > self.instructions + HOPELESS {
                return Err(Refuted);
            }
        }
        let (image, flow) = (trace.image, instruction.flow_control());
        let jump = |to| Jump {
            from: instruction.ip(),
            to,
            conditional: flow == FlowControl::ConditionalBranch,
        };
        let Some(Reference { target, how }) = Reference::made_by(instruction) else {
            if flow == FlowControl::IndirectBranch {
                self.jumps.push(jump(None));
            }
            return Ok(());
        };
        match how {
            Use::Jump | Use::Call if image.is_undefined(target) => {}
            Use::Jump | Use::Call if !image.is_code(target) => self.refute_below(Trust::Likely)?,
            Use::Jump => {
                self.jumps.push(jump(Some(target)));
                self.pending.push(target);
            }
            Use::Label if !image.is_position_dependent() => {}
            _ => self.references.push(Reference { target, how }),
        }
        Ok(())
    }
}

/// Whether a call that returns to this offset of an area has nothing to return to.
fn ends_code(trace: &Trace, index: usize, offset: usize) -> bool {
    let area = &trace.areas[index];
    let next = offset + area.padding_at(offset);
    let has_zeros = !padding::is_all_instructions(&area.bytes[offset..next]);
    matches!(area.bytes[offset..], [0, 0, ..] | [0xcc, ..])
        || (has_zeros && area.address(next).is_multiple_of(4))
        || area.marks.get(next).is_none_or(|&mark| mark == Mark::Data)
        || (next > offset && trace.uses.get(&area.address(next)) >= Some(&Use::Address))
}

/// Valid, but far more likely in data than in a program.
pub(crate) fn is_odd(instruction: &Instruction) -> bool {
    use Code::{Add_rm8_r8, Mov_AL_moffs8, Mov_EAX_moffs32, Mov_moffs8_AL, Mov_moffs32_EAX};
    use Mnemonic::*;
    let has_odd_form = match instruction.code() {
        // Zeros.
        Add_rm8_r8 => instruction.op0_kind() == OpKind::Memory,
        Mov_AL_moffs8 | Mov_moffs8_AL | Mov_EAX_moffs32 | Mov_moffs32_EAX => true,
        code => matches!(code, Code::Retnq_imm16 | Code::Xchg_r32_EAX),
    };
    has_odd_form
        || instruction.is_privileged()
        || instruction.op0_register().is_segment_register()
        || instruction.op1_register().is_segment_register()
        || instruction.is_jmp_far_indirect()
        || instruction.is_call_far_indirect()
        || instruction.is_loopcc()
        || matches!(
            instruction.mnemonic(),
            Retf | Iret | Iretd | Int | Int1 | Enter | Xlatb | Sahf | Lahf | Cmc | Std | Wait
        )
}
