//! Finds a sample's callers in its copy of the stack.
//!
//! Each step tries the unwind tables, then the function's way out, then the frame pointer. It
//! takes the first return address that follows a call instruction.

use std::iter::successors;

use iced_x86::{Instruction, Mnemonic, Register};

use crate::places::Places;
use crate::sample::{BP, IP, Registers, RuntimeAddress, SP, StackCopy};
use crate::{cfi, way_out};

const CALL_LENGTHS: [u64; 7] = [5, 2, 3, 6, 7, 4, 8];
/// Go checks its stack before it makes a frame.
const LONGEST_PROLOGUE: usize = 8;

/// Whether a caller may be missing or wrong, and whether the outermost callers are missing.
pub(crate) type Ending = (bool, bool);

/// A place, and the registers as they were there.
type Frame = (u32, Registers);

enum Step {
    Sure(Frame),
    Unsure(Frame),
    /// The place was interrupted by a signal, and made no call.
    Interrupted(Frame),
    /// It returns to code that made no call, as the first function of a coroutine does.
    Last(Frame),
    Root,
    Stuck,
}

/// Adds the places of the user frames to `chain`. A caller's is the last byte of its call.
pub fn unwind(places: &mut Places, leaf: Registers, bytes: &[u8], chain: &mut Vec<u32>) -> Ending {
    let stack = StackCopy(leaf[SP], bytes);
    let mut frame = (places.at(RuntimeAddress(leaf[IP])), leaf);
    let (mut is_caller, mut uncertain) = (false, false);
    // Damaged tables could lead round in a circle. A real frame takes a word of the stack.
    for depth in 0..=bytes.len() / 8 + 1 {
        chain.push(frame.0);
        match step(places, &frame, is_caller, &stack) {
            Step::Sure(caller) => (frame, is_caller) = (caller, true),
            Step::Unsure(caller) => (frame, is_caller, uncertain) = (caller, true, true),
            Step::Interrupted(next) => (frame, is_caller) = (next, false),
            Step::Last((place, _)) => {
                chain.push(place);
                return (uncertain || depth == 0, false);
            }
            Step::Root => return (uncertain, false),
            Step::Stuck => return (uncertain || depth == 0, depth > 0),
        }
    }
    (true, true)
}

/// The caller that `next` describes, if it lies further up the stack and points into code.
#[inline(always)]
fn above(places: &mut Places, registers: &Registers, next: Option<Registers>) -> Option<Frame> {
    let next = next.filter(|next| next[SP] >= registers[SP])?;
    let place = places.mapped_at(RuntimeAddress(next[IP].wrapping_sub(1)))?;
    Some((place, next))
}

fn step(places: &mut Places, frame: &Frame, is_caller: bool, stack: &StackCopy) -> Step {
    let &(place, ref registers) = frame;
    let (mut doubtful, has_table) = (None, table(places, place).is_some());
    if let Some(rule) = table(places, place) {
        doubtful = match rule.caller(registers, stack) {
            _ if rule.is_root => return Step::Root,
            Some(found) if found[IP] == 0 && is_caller => return Step::Root,
            Some(found) if rule.is_signal => {
                return Step::Interrupted((places.at(RuntimeAddress(found[IP])), found));
            }
            None => return Step::Stuck,
            found => above(places, registers, found),
        };
        if let Some(caller) = doubtful.filter(|caller| ends_call(places, caller.0)) {
            return Step::Sure(caller);
        }
    }

    let is_jit = places.is_jit(place);
    let way_out = places.state(place).way_out[usize::from(is_caller)].get_or_init(|| {
        let (code, address) = places.code(place)?;
        way_out::Rule::find(&code, address + u64::from(is_caller), is_caller)
    });
    let found = way_out.as_ref().map(|rule| rule.caller(registers, stack));
    if let Some(caller) = above(places, registers, found.flatten()) {
        // An interpreter pushes its return addresses by hand.
        if (is_jit && places.is_jit(caller.0)) || ends_call(places, caller.0) {
            return Step::Sure(caller);
        }
        doubtful.get_or_insert(caller);
    }

    let is_chained = match is_jit {
        true => is_caller,
        false => !has_table && has_frame_pointer(places, place),
    };
    if (is_chained || (!has_table && found.is_none()))
        && let Some(caller) = above(places, registers, by_frame_pointer(registers, stack))
    {
        match is_jit || ends_call(places, caller.0) {
            true if is_chained => return Step::Sure(caller),
            true => return Step::Unsure(caller),
            false if is_chained => doubtful = doubtful.or(Some(caller)),
            false => {}
        }
    }
    match doubtful {
        Some(caller) => Step::Last(caller),
        // The ABI has the outermost frame clear the frame pointer.
        None if registers[BP] == 0 && is_caller && found.is_none() => Step::Root,
        None => Step::Stuck,
    }
}

fn table(places: &Places, place: u32) -> Option<&cfi::Rule> {
    let find = || (places.in_module(place)).and_then(|(file, at)| cfi::Rule::find(file, at));
    places.state(place).table.get_or_init(find).as_ref()
}

/// Also true of code that cannot be read, and of the return from a signal handler.
fn ends_call(places: &Places, place: u32) -> bool {
    *places.state(place).ends_call.get_or_init(|| {
        let Some((code, last_byte)) = places.code(place) else {
            return true;
        };
        let ends_here = |length: u64| {
            let call = code.instruction((last_byte + 1).wrapping_sub(length));
            call.is_some_and(|c| c.mnemonic() == Mnemonic::Call && c.len() as u64 == length)
        };
        let is_signal = table(places, place).is_some_and(|rule| rule.is_signal);
        is_signal || CALL_LENGTHS.into_iter().any(ends_here)
    })
}

fn has_frame_pointer(places: &Places, place: u32) -> bool {
    let find = || {
        let (code, address) = places.code(place)?;
        let first = code.instruction(code.function_at(address)?);
        let prologue = successors(first, |i| code.instruction(i.next_ip()));
        let mut passed = (prologue.take(LONGEST_PROLOGUE)).take_while(|i| i.ip() < address);
        let operands = |i: &Instruction| (i.mnemonic(), i.op0_register(), i.op1_register());
        passed.find(|i| operands(i) == (Mnemonic::Mov, Register::RBP, Register::RSP))
    };
    *(places.state(place).has_frame_pointer).get_or_init(|| find().is_some())
}

fn by_frame_pointer(registers: &Registers, stack: &StackCopy) -> Option<Registers> {
    let (mut caller, base) = (*registers, registers[BP]);
    (caller[BP], caller[IP], caller[SP]) = (stack.word(base)?, stack.word(base + 8)?, base + 16);
    Some(caller)
}
