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

use crate::address::{ImageAddress, Position, RuntimeAddress};
use crate::module::Module;
use crate::places::{Code, Places};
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
        let (leaf, mut ending) = (chain.len(), Ending::default());
        loop {
            chain.push(frame.place);
            let is_leaf = chain.len() == leaf + 1;
            frame = match self.step(places, &frame, &stack)? {
                Step::Sure(caller) => caller,
                Step::Unsure(caller) => {
                    ending.uncertain = true;
                    caller
                }
                Step::Last(caller) => {
                    chain.push(caller.place);
                    ending.uncertain |= is_leaf;
                    return Ok(ending);
                }
                Step::Root => return Ok(ending),
                Step::Stuck => {
                    ending.uncertain |= is_leaf;
                    return Ok(Ending {
                        cut_short: !is_leaf,
                        ..ending
                    });
                }
            };
            // Damaged tables could lead round in a circle.
            if chain.len() - leaf > bytes.len() / 8 + 1 {
                return Ok(Ending {
                    uncertain: true,
                    cut_short: true,
                });
            }
        }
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

        let in_memory = matches!(places.code_of(frame.place), Code::InMemory);
        let way_out = self.0[index].way_out[usize::from(frame.is_caller)].get_or_init(|| {
            let (mut code, address) = Reader::at(places, frame.place)?;
            way_out::Rule::find(
                &mut code,
                address + u64::from(frame.is_caller),
                frame.is_caller,
            )
        });
        let found = way_out.as_ref().map(|rule| rule.caller(registers, stack));
        if let Some(caller) = self.above(places, frame, found.flatten())? {
            // An interpreter pushes its return addresses by hand.
            let in_jit = in_memory && matches!(places.code_of(caller.place), Code::InMemory);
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
        let find = || match (
            places.code_of(frame.place),
            places.all[frame.place as usize].position,
        ) {
            (Code::Module(module), Position::InFile(at)) => {
                module.unwind_rule(module.address_of(at)?)
            }
            _ => None,
        };
        self.0[frame.place as usize]
            .table
            .get_or_init(find)
            .as_ref()
    }

    /// Also true of code that cannot be read, and of the return from a signal handler.
    fn was_called_by(&self, places: &mut Places, caller: &Frame) -> bool {
        *self.0[caller.place as usize].ends_call.get_or_init(|| {
            let is_signal = self
                .table(places, caller)
                .is_some_and(|rule| rule.is_signal);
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

    fn has_frame_pointer(&self, places: &mut Places, frame: &Frame) -> bool {
        let find = |places| {
            let (mut code, address) = Reader::at(places, frame.place)?;
            let Reader::File(module) = &code else {
                return None;
            };
            let start = module.function_extent(ImageAddress(address))?.start;
            let prologue = std::iter::successors(code.at(start), |last| code.at(last.next_ip()));
            let mut passed = prologue
                .take(LONGEST_PROLOGUE)
                .take_while(|i| i.ip() < address);
            let operands = |i: &Instruction| (i.mnemonic(), i.op0_register(), i.op1_register());
            passed.find(|i| operands(i) == (Mnemonic::Mov, Register::RBP, Register::RSP))
        };
        *(self.0[frame.place as usize].has_frame_pointer).get_or_init(|| find(places).is_some())
    }
}

fn by_frame_pointer(registers: &Registers, stack: &StackCopy) -> Option<Registers> {
    let (mut caller, base) = (*registers, registers[BP]);
    (caller[BP], caller[IP], caller[SP]) = (stack.word(base)?, stack.word(base + 8)?, base + 16);
    Some(caller)
}

enum Reader<'p, 'a> {
    File(std::sync::Arc<Module>),
    Memory(&'p mut Places<'a>),
}

impl<'p, 'a> Reader<'p, 'a> {
    /// With the place's address as the reader counts. None if its code cannot be read.
    fn at(places: &'p mut Places<'a>, place: u32) -> Option<(Self, u64)> {
        match (places.code_of(place), places.all[place as usize].position) {
            (Code::Module(module), Position::InFile(offset)) => {
                let address = module.address_of(offset)?;
                Some((Reader::File(module), address.0))
            }
            (Code::InMemory, Position::InMemory(address)) => {
                (places.read(address, &mut [0]) == 1).then_some((Reader::Memory(places), address.0))
            }
            _ => None,
        }
    }
}

impl Instructions for Reader<'_, '_> {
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
        let Reader::File(module) = self else {
            return false;
        };
        (module.function_extent(ImageAddress(address))).is_some_and(|f| f.start == address)
    }

    fn may_be_interpreter(&self) -> bool {
        matches!(self, Reader::Memory(_))
    }
}
