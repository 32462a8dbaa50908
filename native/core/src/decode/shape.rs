//! What the first bytes of a baseline instruction say about the whole.
//!
//! Its length mostly follows from its opcode and the byte after it. The decoder is asked once for
//! each such pair, and a table remembers the answer.

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};

use iced_x86::{EncodingKind, Instruction, OpKind, Register};

use super::operand::{Reference, Use, Use::*};

/// By an SSE prefix, REX.W, the 0F escape, the opcode and the byte after it. Zero where unknown.
static SHAPES: [AtomicU8; KEYS] = [const { AtomicU8::new(0) }; KEYS];
const KEYS: usize = 1 << 20;
const ESCAPED: usize = 1 << 16;

// The kinds of byte that can come before an opcode. 0 is any other, and 4 to 6 are SSE prefixes.
const ESCAPE: usize = 1;
const REX: usize = 2;
const REX_W: usize = 3;

static KINDS: [u8; 256] = {
    let mut kinds = [0; 256];
    let mut rex = 0x40;
    while rex < 0x50 {
        kinds[rex] = if rex < 0x48 { REX } else { REX_W } as u8;
        rex += 1;
    }
    (kinds[0x0f], kinds[0x66], kinds[0xf2], kinds[0xf3]) = (ESCAPE as u8, 4, 5, 6);
    kinds
};

/// By the kinds of the first three bytes: the top of the key, in place, and in the lowest two bits
/// how many bytes precede the opcode.
static LEADS: [u32; 512] = {
    let mut leads = [0; 512];
    let mut index = 0;
    while index < leads.len() {
        let kinds = [index % 8, index / 8 % 8, index / 64];
        let prefix = kinds[0].saturating_sub(REX_W);
        let mut lead = (prefix != 0) as usize;
        let is_64_bit = kinds[lead] == REX_W;
        lead += (is_64_bit || kinds[lead] == REX) as usize;
        let escaped = (kinds[lead] == ESCAPE) as usize;
        let top = prefix << 2 | (is_64_bit as usize) << 1 | escaped;
        leads[index] = (top << 16 | (lead + escaped)) as u32;
        index += 1;
    }
    leads
};

#[derive(Clone, Copy, Default)]
pub(super) struct Shape(u8);

/// The length from the opcode on, less any displacement that the SIB byte asks for.
const LENGTH: u8 = 0x0f;
const SIB_DECIDES: u8 = 0x10;
/// 1 + the index in `USES` of the reference in its last four bytes, or 0.
const USE_SHIFT: u8 = 5;
const USES: [Use; 7] = [Load, Store, Through, Label, Address, Jump, Call];

impl Shape {
    pub fn has_reference(self) -> bool {
        self.0 >> USE_SHIFT != 0
    }

    /// The reference of an instruction that ends with `field`, at the address `end`.
    pub fn reference(self, field: [u8; 4], end: u64) -> Reference {
        let how = USES[usize::from(self.0 >> USE_SHIFT) - 1];
        let base = if how == Label { 0 } else { end };
        let distance = i32::from_le_bytes(field).into();
        Reference::new(base.wrapping_add_signed(distance), how)
    }
}

/// The first bytes of an instruction.
pub(super) struct Head {
    /// How many bytes of prefix and escape come before the opcode.
    lead: usize,
    /// The byte after the two in the key.
    sib: u8,
    key: usize,
}

impl Head {
    /// This has no branches, because the CPU cannot predict which kind of instruction comes next.
    pub fn new(bytes: &[u8; 8]) -> Self {
        let kind = |at: usize| usize::from(KINDS[usize::from(bytes[at])]);
        let entry = LEADS[(kind(0) + 8 * (kind(1) + 8 * kind(2))) % LEADS.len()] as usize;
        let lead = entry % 4;
        // With the opcode on top, the entries of one opcode share cache lines.
        let pair = u16::from_be_bytes([bytes[lead], bytes[lead + 1]]);
        Head {
            lead,
            sib: bytes[lead + 2],
            key: entry & (KEYS - ESCAPED) | usize::from(pair),
        }
    }

    pub fn shape(&self) -> Option<Shape> {
        let shape = SHAPES[self.key % KEYS].load(Relaxed);
        (shape != 0).then_some(Shape(shape))
    }

    pub fn length(&self, Shape(shape): Shape) -> usize {
        // A SIB byte with no base has four bytes of displacement. This part need not wait for the table.
        let if_no_base = SIB_DECIDES * u8::from(self.sib & 7 == 5);
        self.lead + usize::from((shape & LENGTH) + (shape & if_no_base) / (SIB_DECIDES / 4))
    }

    /// Remember the shape of a baseline instruction, if all others with this key must share it.
    pub fn learn(&self, instruction: &Instruction) -> Option<Shape> {
        let [modrm, opcode, ..] = self.key.to_le_bytes();
        let is_escaped = self.key & ESCAPED != 0;
        let is_ambiguous = match (is_escaped, opcode) {
            // With a REX prefix, as in `add [r8], al`, this has the key of two zeros. Those must
            // always reach the decoder, or code that has been wiped out would pass for baseline.
            (false, 0) => modrm == 0,
            // Further prefixes.
            (false, 0x26 | 0x2e | 0x36 | 0x3e | 0x40..=0x4f | 0x64..=0x67 | 0xf0..=0xf3) => true,
            // Longer opcodes, and registers that a REX prefix can make invalid.
            (true, 0x0f | 0x38 | 0x3a | 0x20..=0x23) => true,
            _ => false,
        };
        if is_ambiguous || instruction.encoding() != EncodingKind::Legacy {
            return None;
        }
        let has_memory = instruction.op_kinds().any(|kind| kind == OpKind::Memory);
        let is_moffs = !is_escaped && matches!(opcode, 0xa0..=0xa3 | 0xd7);
        let has_sib = has_memory && !is_moffs && modrm & 0xc7 == 0x04;
        let flags = if has_sib { SIB_DECIDES } else { 0 };
        let length = instruction.len() - self.length(Shape(flags));
        let how = match Reference::made_by(instruction) {
            // Too short to hold four bytes of displacement: a short jump, which stays nearby.
            Some(_) if length < 5 => None,
            // An immediate follows the displacement, and hides it.
            Some(_) if instruction.memory_base() == Register::RIP && length > 6 => None,
            found => found.and_then(|made| USES.iter().position(|&how| how == made.how)),
        };
        let how = how.map_or(0, |index| 1 + index as u8);
        let shape = how << USE_SHIFT | flags | length as u8;
        SHAPES[self.key].store(shape, Relaxed);
        Some(Shape(shape))
    }
}
