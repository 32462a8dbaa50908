//! A hash of a function's instructions that does not change when the function moves.
//!
//! Allow files store it, so it is defined on the bytes alone and must never change: 64-bit FNV-1a
//! over each instruction but `nop`, `int3`, APX and AVX10.2, with every field that holds an
//! address set to zero.

use iced_x86::{Decoder, Instruction, Mnemonic, OpKind};

use crate::formats::Image;

#[derive(Clone, Copy, Debug)]
pub struct Fingerprint(u64);

impl Default for Fingerprint {
    fn default() -> Self {
        Fingerprint(0xcbf2_9ce4_8422_2325)
    }
}

impl Fingerprint {
    /// Add the instruction that the decoder has just read from `bytes`.
    pub(crate) fn add(
        &mut self,
        image: &Image,
        bytes: &[u8],
        instruction: &Instruction,
        decoder: &Decoder,
    ) {
        let is_padding = matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3);
        if is_padding || super::newer::is_stand_in(instruction) {
            return;
        }
        let is_branch = instruction.op0_kind() == OpKind::NearBranch64;
        let is_relative = instruction.is_ip_rel_memory_operand();
        if !(is_branch || is_relative || image.is_position_dependent()) {
            return self.hash(bytes);
        }
        let mut copy = [0; 15];
        let copy = &mut copy[..bytes.len()];
        copy.copy_from_slice(bytes);
        let at = decoder.get_constant_offsets(instruction);
        let displacement = (at.displacement_offset(), at.displacement_size());
        let immediate = (at.immediate_offset(), at.immediate_size());
        for ((offset, size), is_address) in [(displacement, is_relative), (immediate, is_branch)] {
            let field = &mut copy[offset..offset + size];
            if is_address || is_absolute_address(image, field) {
                field.fill(0);
            }
        }
        self.hash(copy);
    }

    fn hash(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            self.0 = (self.0 ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3);
        }
    }

    pub fn to_hex(self) -> String {
        format!("{:016x}", self.0)
    }
}

fn is_absolute_address(image: &Image, field: &[u8]) -> bool {
    match *field {
        [a, b, c, d] => image.is_fixed_address(i32::from_le_bytes([a, b, c, d]) as u64),
        _ => (field.try_into()).is_ok_and(|word| image.is_fixed_address(u64::from_le_bytes(word))),
    }
}
