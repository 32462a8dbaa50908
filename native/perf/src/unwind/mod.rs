//! Finds a sample's callers in its copy of the stack.
//!
//! Each step tries the unwind tables, then the function's way out, then the frame pointer. It
//! takes the first return address that follows a call instruction.

pub(crate) mod cfi;
mod state;
mod way_out;

use std::cell::OnceCell;
use std::io;

use iced_x86::{Decoder, DecoderOptions, Instruction, Mnemonic, Register};

use crate::address::{ImageAddress, RuntimeAddress};
use crate::module::Module;
use crate::places::Places;
use state::{BP, SP, StackCopy};
pub(crate) use state::{IP, Registers};
use way_out::Instructions;

const CALL_LENGTHS: [u64; 7] = [5, 2, 3, 6, 7, 4, 8];
/// Go checks its stack before it makes a frame.
const LONGEST_PROLOGUE: usize = 8;

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct Ending {
    /// A caller may be missing or wrong.
    pub uncertain: bool,
    /// The outermost callers are missing.
    pub cut_short: bool,
}

/// What has been worked out about one place.
#[derive(Default)]
struct Findings {
    table: OnceCell<Option<cfi::Rule>>,
    /// From an instruction that was interrupted, and from the last byte of a call.
    way_out: [OnceCell<Option<way_out::Rule>>; 2],
    ends_call: OnceCell<bool>,
    has_frame_pointer: OnceCell<bool>,
}

#[derive(Clone, Copy)]
struct Frame {
    registers: Registers,
    place: u32,
    is_caller: bool,
}

enum Step {
    Sure(Frame),
    Unsure(Frame),
    /// It returns to code that made no call, as the first function of a coroutine does.
    Last(Frame),
    Root,
    Stuck,
}

#[derive(Default)]
pub(crate) struct Unwinder(Vec<Findings>);

impl Unwinder {
    /// Adds the places of the user frames to `chain`. A caller's is the last byte of its call.
    pub fn unwind(
        &mut self,
        places: &mut Places,
        registers: Registers,
        bytes: &[u8],
        chain: &mut Vec<u32>,
    ) -> io::Result<Ending> {
        let stack = StackCopy::new(&registers, bytes);
        let mut frame = self.interrupted(places, registers)?;
        let mut ending = Ending::default();
        // Damaged tables could lead round in a circle. A real frame takes a word of the stack.
        for depth in 0..=bytes.len() / 8 + 1 {
            chain.push(frame.place);
            match self.step(places, &frame, &stack)? {
                Step::Sure(caller) => frame = caller,
                Step::Unsure(caller) => (frame, ending.uncertain) = (caller, true),
                Step::Root => return Ok(ending),
                Step::Last(caller) => {
                    chain.push(caller.place);
                    ending.uncertain |= depth == 0;
                    return Ok(ending);
                }
                Step::Stuck => {
                    ending.uncertain |= depth == 0;
                    ending.cut_short = depth > 0;
                    return Ok(ending);
                }
            }
        }
        (ending.uncertain, ending.cut_short) = (true, true);
        Ok(ending)
    }

    fn interrupted(&mut self, places: &mut Places, registers: Registers) -> io::Result<Frame> {
        let place = places.at(RuntimeAddress(registers[IP]))?;
        Ok(self.frame(place, registers, false))
    }

    #[inline(always)]
    fn frame(&mut self, place: u32, registers: Registers, is_caller: bool) -> Frame {
        if self.0.len() <= place as usize {
            self.0.resize_with(place as usize + 1, Findings::default);
        }
        Frame {
            registers,
            place,
            is_caller,
        }
    }

    /// The frame that these registers describe, if they lie further up and point into code.
    #[inline(always)]
    fn above(
        &mut self,
        places: &mut Places,
        frame: &Frame,
        found: Option<Registers>,
    ) -> io::Result<Option<Frame>> {
        let Some(next) = found.filter(|next| next[SP] >= frame.registers[SP]) else {
            return Ok(None);
        };
        let place = places.mapped_at(RuntimeAddress(next[IP].wrapping_sub(1)))?;
        Ok(place.map(|place| self.frame(place, next, true)))
    }

    fn step(&mut self, places: &mut Places, frame: &Frame, stack: &StackCopy) -> io::Result<Step> {
        let (registers, index) = (&frame.registers, frame.place as usize);
        let mut doubtful = None;
        let has_table = self.table(places, frame).is_some();
        if let Some(rule) = self.table(places, frame) {
            let is_signal = rule.is_signal;
            let found = match rule.caller(registers, stack) {
                _ if rule.is_root => return Ok(Step::Root),
                Some(found) if found[IP] == 0 && frame.is_caller => return Ok(Step::Root),
                Some(found) if is_signal => {
                    return self.interrupted(places, found).map(Step::Sure);
                }
                None => return Ok(Step::Stuck),
                found => found,
            };
            doubtful = self.above(places, frame, found)?;
            if let Some(caller) = doubtful.filter(|caller| self.was_called_by(places, caller)) {
                return Ok(Step::Sure(caller));
            }
        }

        let in_memory = places.in_jit(frame.place).is_some();
        let way_out = self.0[index].way_out[usize::from(frame.is_caller)].get_or_init(|| {
            let (mut code, address) = Reader::at(places, frame.place)?;
            let next = address + u64::from(frame.is_caller);
            way_out::Rule::find(&mut code, next, frame.is_caller)
        });
        let found = way_out.as_ref().map(|rule| rule.caller(registers, stack));
        if let Some(caller) = self.above(places, frame, found.flatten())? {
            // An interpreter pushes its return addresses by hand.
            let in_jit = in_memory && places.in_jit(caller.place).is_some();
            if in_jit || self.was_called_by(places, &caller) {
                return Ok(Step::Sure(caller));
            }
            doubtful.get_or_insert(caller);
        }

        let is_chained = match in_memory {
            true => frame.is_caller,
            false => !has_table && self.has_frame_pointer(places, frame),
        };
        if is_chained || (!has_table && found.is_none()) {
            let found = by_frame_pointer(registers, stack);
            if let Some(caller) = self.above(places, frame, found)? {
                match in_memory || self.was_called_by(places, &caller) {
                    true if is_chained => return Ok(Step::Sure(caller)),
                    true => return Ok(Step::Unsure(caller)),
                    false if is_chained => doubtful = doubtful.or(Some(caller)),
                    false => {}
                }
            }
        }
        Ok(match doubtful {
            Some(caller) => Step::Last(caller),
            // The ABI has the outermost frame clear the frame pointer.
            None if registers[BP] == 0 && frame.is_caller && found.is_none() => Step::Root,
            None => Step::Stuck,
        })
    }

    fn table(&self, places: &Places, frame: &Frame) -> Option<&cfi::Rule> {
        let table = &self.0[frame.place as usize].table;
        let find = || (places.in_module(frame.place)).and_then(|(file, at)| file.unwind_rule(at));
        table.get_or_init(find).as_ref()
    }

    /// Also true of code that cannot be read, and of the return from a signal handler.
    fn was_called_by(&self, places: &mut Places, caller: &Frame) -> bool {
        *self.0[caller.place as usize].ends_call.get_or_init(|| {
            let is_signal = (self.table(places, caller)).is_some_and(|rule| rule.is_signal);
            let Some((mut code, last_byte)) = Reader::at(places, caller.place) else {
                return true;
            };
            let ends_here = |length: u64| {
                let call = code.at((last_byte + 1).wrapping_sub(length));
                call.is_some_and(|c| c.mnemonic() == Mnemonic::Call && c.len() as u64 == length)
            };
            is_signal || CALL_LENGTHS.into_iter().any(ends_here)
        })
    }

    fn has_frame_pointer(&self, places: &Places, frame: &Frame) -> bool {
        let find = || {
            let (module, address) = places.in_module(frame.place)?;
            let start = module.function_extent(address)?.start;
            let code = module.bytes_from(ImageAddress(start));
            let prologue = Decoder::with_ip(64, code, start, DecoderOptions::NONE).into_iter();
            let mut passed = (prologue.take(LONGEST_PROLOGUE)).take_while(|i| i.ip() < address.0);
            let operands = |i: &Instruction| (i.mnemonic(), i.op0_register(), i.op1_register());
            passed.find(|i| operands(i) == (Mnemonic::Mov, Register::RBP, Register::RSP))
        };
        *(self.0[frame.place as usize].has_frame_pointer).get_or_init(|| find().is_some())
    }
}

fn by_frame_pointer(registers: &Registers, stack: &StackCopy) -> Option<Registers> {
    let (mut caller, base) = (*registers, registers[BP]);
    (caller[BP], caller[IP], caller[SP]) = (stack.word(base)?, stack.word(base + 8)?, base + 16);
    Some(caller)
}

enum Reader<'a> {
    File(std::sync::Arc<Module>),
    Memory(&'a mut Places),
}

impl<'a> Reader<'a> {
    /// With the place's address as the reader counts. None if its code cannot be read.
    fn at(places: &'a mut Places, place: u32) -> Option<(Self, u64)> {
        if let Some((module, address)) = places.in_module(place) {
            return Some((Reader::File(module), address.0));
        }
        let address = places.in_jit(place)?;
        (places.read(address, &mut [0]) == 1).then_some((Reader::Memory(places), address.0))
    }
}

impl Instructions for Reader<'_> {
    fn at(&mut self, address: u64) -> Option<Instruction> {
        let mut copy = [0; 15];
        let bytes = match self {
            Reader::File(module) => module.bytes_from(ImageAddress(address)),
            Reader::Memory(places) => {
                let count = places.read(RuntimeAddress(address), &mut copy);
                &copy[..count]
            }
        };
        let instruction = Decoder::with_ip(64, bytes, address, DecoderOptions::NONE).decode();
        (!instruction.is_invalid()).then_some(instruction)
    }

    fn starts_function(&self, address: u64) -> bool {
        let extent = |module: &Module| module.function_extent(ImageAddress(address));
        matches!(self, Reader::File(module) if extent(module).is_some_and(|f| f.start == address))
    }

    fn may_be_interpreter(&self) -> bool {
        matches!(self, Reader::Memory(_))
    }
}
