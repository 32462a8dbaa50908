//! Which functions mention each address of a file.

use std::ops::Range;
use std::sync::Mutex;

use iced_x86::{Instruction, OpKind, Register};
use rayon::prelude::*;

use crate::decode::{Reference, Use, functions_per_task, skim};
use crate::formats::Image;
use crate::recover::{Program, between};

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[repr(C, packed)] // A large program has millions.
pub(crate) struct Mention<Key: Copy = u64> {
    /// Or a shorter key that stands for it.
    pub address: Key,
    function: u32,
    /// The start of an array counts as `Address`, and so does a number that is an address.
    pub how: Use,
}

impl<Key: Copy> Mention<Key> {
    /// Its index in the program.
    pub fn function(&self) -> usize {
        self.function as usize
    }
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Reading {
    Exact,
    /// Several times as fast. Baseline code is only skimmed, which leaves out short jumps, absolute
    /// memory operands, and those before an immediate.
    Quick,
}

/// Sorted. Jumps and calls within a function are left out.
pub(crate) struct Mentions<Key: Copy = u64>(Vec<Mention<Key>>);

impl<Key: Copy + Ord + Send + Into<u64>> Mentions<Key> {
    /// `keep` gives the address under which to file a mention, if it is wanted.
    pub fn new(
        program: &Program,
        reading: Reading,
        keep: impl Fn(u64) -> Option<Key> + Sync,
    ) -> Self {
        let (image, pointers) = (&program.image, program.pointers());
        let share = functions_per_task(&program.functions);
        let chunks = program.functions.par_chunks(share).enumerate();
        // Collecting or growing would hold them twice. Room that stays unused takes no memory.
        let code: usize = image.code.iter().map(|region| region.bytes.len()).sum();
        let all = Mutex::new(Vec::with_capacity(code / 32));
        chunks.for_each(|(chunk, extents)| {
            let mut found = Vec::new();
            let mut note = |at: usize, Reference { target, how }| {
                let function = (chunk * share + at) as u32;
                let mention = |address, how| {
                    Some(Mention {
                        address: keep(address)?,
                        function,
                        how,
                    })
                };
                // Code that uses a stored pointer, as in the GOT, mentions its target too.
                let stored = |how| mention(pointers.at(target)?, how);
                let (own, further) = match how {
                    Use::Label if !image.is_fixed_address(target) => return,
                    Use::Jump | Use::Call if extents[at].contains(&target) => return,
                    Use::Label => (Use::Address, None),
                    Use::Through => (how, stored(Use::Call)),
                    Use::Load => (how, stored(Use::Address)),
                    _ => (how, None),
                };
                found.extend(mention(target, own).into_iter().chain(further));
            };
            let baseline = &program.baseline[chunk * share..];
            let is_skimmed = |at: usize| reading == Reading::Quick && baseline[at].is_some();
            if reading == Reading::Quick {
                skim(image, extents, |at, reference| {
                    if is_skimmed(at) {
                        note(at, reference);
                    }
                });
            }
            for at in (0..extents.len()).filter(|&at| !is_skimmed(at)) {
                program.decode(&extents[at], |instruction, _| {
                    let [operand, immediate] = addresses_in(image, instruction);
                    if let Some(target) = operand
                        && let Some(how) = Use::of(instruction)
                    {
                        note(at, Reference { target, how });
                    }
                    if let Some(target) = immediate {
                        note(at, Reference::new(target, Use::Label));
                    }
                });
            }
            found.sort_unstable();
            found.dedup();
            all.lock().expect("appending does not panic").extend(found);
        });
        let mut all = all.into_inner().expect("appending does not panic");
        all.par_sort_unstable();
        Mentions(all)
    }

    pub fn within(&self, range: Range<u64>) -> &[Mention<Key>] {
        between(&self.0, &range, |mention| { mention.address }.into())
    }

    pub fn of(&self, address: u64) -> &[Mention<Key>] {
        self.within(address..address.saturating_add(1))
    }
}

/// The address in its memory operand or branch target, and the one in its immediate operand.
#[inline]
pub(crate) fn addresses_in(image: &Image, instruction: &Instruction) -> [Option<u64>; 2] {
    let fixed = |number| Some(number).filter(|&number| image.is_fixed_address(number));
    let operand = match instruction.memory_base() {
        Register::RIP => Some(instruction.memory_displacement64()),
        _ if instruction.op0_kind() == OpKind::NearBranch64 => Some(instruction.near_branch64()),
        _ => fixed(instruction.memory_displacement64()),
    };
    let immediate = (image.fixed_span.as_ref()).and_then(|_| instruction.try_immediate(1).ok());
    [operand, immediate.and_then(fixed)]
}
